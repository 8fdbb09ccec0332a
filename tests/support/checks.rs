//! Checks that traffic arrives whole, and that the counters show it on the expected path.

use std::thread;
use std::time::Duration;

use crate::network::{Family, Host};
use crate::rig::{Network, Setup, wait_for_status};
use crate::traffic::{Stream, Tally, transfer};
use crate::{Finished, Gateway, Packets, Status, wait_for};

/// The window is a third of what wireguard-go's socket holds. The longest payload fills the
/// tunnel's MTU over IPv6.
pub const STREAM: Stream = Stream {
    flows: 32,
    window: 32,
    lengths: 8..=1372,
};
/// A veth with its default offloads does not keep order itself.
pub const ONE_AT_A_TIME: Stream = Stream {
    window: 1,
    ..STREAM
};
pub const DATAGRAMS: u64 = 3000;
const TCP_BYTES: u64 = 4 << 20;

/// The payload that makes a datagram or a ping an IP packet of `size` bytes.
pub fn payload_for(size: usize, family: Family) -> usize {
    size - family.pick(28, 48)
}

/// Sends one echo request.
pub fn ping(from: &Host, to: &Host, options: &[&str]) -> Finished {
    let (source, destination) = (from.address.to_string(), to.address.to_string());
    let fixed = ["-n", "-c", "1", "-W", "10", "-I", &source, &destination];
    from.namespace
        .run("ping", options.iter().chain(&fixed))
        .unwrap()
}

pub fn assert_ping(from: &Host, to: &Host, options: &[&str]) {
    let output = ping(from, to, options).success().unwrap();
    // Ping reports these faults, but still exits with success.
    for fault in ["wrong data", "truncated", "BAD CHECKSUM", "DUP!"] {
        assert!(!output.contains(fault), "{output}");
    }
}

pub fn assert_stream(stream: &Stream, from: &Host, to: &Host) {
    let tally = stream.run(from, to, |sent| sent < DATAGRAMS).unwrap();
    let intact = Tally {
        delivered: DATAGRAMS,
        lost: 0,
        reordered: 0,
    };
    assert_eq!(tally, intact, "from {} to {}", from.address, to.address);
}

/// A [`STREAM`] from each host to the other.
pub fn assert_streams(first: &Host, second: &Host) {
    assert_stream(&STREAM, first, second);
    assert_stream(&STREAM, second, first);
}

/// Ping, UDP and TCP, from each host to the other, with every payload compared.
pub fn exchange(first: &Host, second: &Host) {
    exchange_with(&STREAM, first, second);
}

pub fn exchange_with(stream: &Stream, first: &Host, second: &Host) {
    let both_ways = [(first, second), (second, first)];
    for (from, to) in both_ways {
        assert_ping(from, to, &["-s", "1000", "-p", "c0ffee"]);
        assert_stream(stream, from, to);
    }
    // TCP comes last: it fills queues, and what it leaves in them could crowd out a datagram.
    for (from, to) in both_ways {
        assert_eq!(
            transfer(from, to, |sent| sent < TCP_BYTES).unwrap(),
            TCP_BYTES
        );
    }
}

/// How the counters moved during `traffic`, which must include an [`exchange`].
pub fn counted(status: impl Fn() -> Status, traffic: impl FnOnce()) -> Packets {
    let before = status();
    traffic();
    let after = wait_for("the counters to show the traffic", || {
        let after = status();
        let Packets { fast, kernel } = after.packets.since(before.packets);
        let least = (fast.encrypted + kernel.encrypted).min(fast.decrypted + kernel.decrypted);
        Ok((least >= DATAGRAMS).then_some(after))
    })
    .unwrap();
    let drops = after.drops_since(&before);
    for cause in [
        "replay",
        "bad_tag",
        "source_not_allowed",
        "truncated",
        "malformed_inner",
    ] {
        assert!(
            !drops.contains_key(cause),
            "genuine packets were refused: {drops:?}"
        );
    }
    after.packets.since(before.packets)
}

/// An [`exchange`] between the network's hosts takes the fast path.
#[track_caller]
pub fn assert_fast_exchange(network: &Network, gateway: &Gateway, inner: Family) {
    let (near, far) = network.hosts(inner);
    let status = || gateway.status().unwrap();
    assert_fast(counted(status, || exchange(&near, &far)));
}

/// A [`STREAM`] each way between the network's hosts takes the setup's path.
#[track_caller]
pub fn assert_streams_on_path(network: &Network, gateway: &Gateway, inner: Family) {
    let (near, far) = network.hosts(inner);
    let status = || gateway.status().unwrap();
    assert_path(
        network.setup,
        counted(status, || assert_streams(&near, &far)),
    );
}

/// A [`STREAM`] each way, in each family, takes the kernel path.
#[track_caller]
pub fn assert_kernel_streams(network: &Network, gateway: &Gateway) {
    network.establish();
    for (near, far) in Family::BOTH.map(|family| network.hosts(family)) {
        let status = || gateway.status().unwrap();
        assert_kernel(counted(status, || assert_streams(&near, &far)));
    }
}

/// `traffic` sends at least `packets` through the tunnel, and every one takes the setup's path.
#[track_caller]
pub fn assert_all_on_path(setup: Setup, gateway: &Gateway, packets: u64, traffic: impl FnOnce()) {
    let before = gateway.status().unwrap().packets;
    traffic();
    let after = wait_for_status(gateway, "every packet to be counted", |status| {
        let moved = status.packets.since(before);
        moved.fast.total() + moved.kernel.total() >= packets
    });
    let moved = after.packets.since(before);
    match setup.dataplane.ports {
        [] => assert_kernel(moved),
        _ => assert_eq!(moved.kernel.total(), 0, "{moved:?}"),
    }
}

/// The packets took the fast path if the setup has ports, and else the kernel's.
#[track_caller]
pub fn assert_path(setup: Setup, moved: Packets) {
    match setup.dataplane.ports {
        [] => assert_kernel(moved),
        _ => assert_fast(moved),
    }
}

/// More than 99% of the packets in each direction took the fast path.
#[track_caller]
pub fn assert_fast(moved: Packets) {
    let Packets { fast, kernel } = moved;
    assert!(fast.encrypted > 99 * kernel.encrypted, "{moved:?}");
    assert!(fast.decrypted > 99 * kernel.decrypted, "{moved:?}");
}

/// Every packet took the kernel path.
#[track_caller]
pub fn assert_kernel(moved: Packets) {
    assert_eq!(moved.fast.total(), 0, "{moved:?}");
}

/// Calls `repeated` every millisecond while `event` runs.
pub fn during<T: Send>(repeated: impl Fn(), event: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let event = scope.spawn(event);
        while !event.is_finished() {
            repeated();
            thread::sleep(Duration::from_millis(1));
        }
        event.join().unwrap()
    })
}
