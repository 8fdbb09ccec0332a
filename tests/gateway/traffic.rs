//! Traffic that must arrive whole, and the counters that it must move.

use tightwire_testbed::network::{Family, Host};
use tightwire_testbed::traffic::{Stream, Tally, transfer};
use tightwire_testbed::{Finished, Gateway, Packets, Status, wait_for};

use crate::rig::Network;

/// The window is a third of what wireguard-go's socket holds. The longest payload fills the
/// tunnel's MTU over IPv6.
pub const STREAM: Stream = Stream {
    flows: 32,
    window: 32,
    lengths: 8..=1372,
};
const DATAGRAMS: u64 = 3000;
const TCP_BYTES: u64 = 4 << 20;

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
    // Ping reports these, but still succeeds.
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
