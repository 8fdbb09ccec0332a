//! The drivers' limits on MTU, queues and zero-copy.

use std::time::Duration;

use tightwire_testbed::network::{Family, LAN, Nic, WAN};
use tightwire_testbed::traffic::pattern;
use tightwire_testbed::{Gateway, wait_for};

use crate::guest;
use crate::icmp::assert_too_big;
use crate::pressure::{assert_recovers, socket_counter};
use crate::rig::{Network, Setup, run, wait_for_port, wait_for_status};
use crate::traffic::{assert_fast_exchange, assert_ping, exchange};
use crate::wide::{
    JUMBO, JUMBO_TUNNEL, assert_long_streams, has_multi_buffer, wait_for_fast_packets, widen,
};

fn assert_host_takes_full_frames(network: &Network, mtu: u32) {
    let (host, gateway) = (
        network.near.host(Family::V4),
        network.near.outside(Family::V4),
    );
    let payload = (mtu - 28).to_string();
    assert_ping(
        &host,
        &gateway,
        &["-M", "do", "-s", &payload, "-p", "c0ffee"],
    );
}

fn assert_path(gateway: &Gateway, name: &str, path: &str, reason: &str) {
    let status = gateway.status().unwrap();
    let port = status.port(name).unwrap();
    assert_eq!(port.path, path, "{port:?}");
    assert!(port.reason().contains(reason), "{port:?}");
}

#[test]
fn every_mtu_that_xdp_allows_keeps_the_best_path() {
    guest();
    // Either side of what a small frame holds, and igb's limit.
    for mtu in [1743, 1744, 3046] {
        let network = Setup::FAST.network();
        network.set_lan_mtu(mtu);
        let gateway = network.start();
        network.setup.assert_paths(&gateway);
        network.warm_up(&gateway);
        assert_host_takes_full_frames(&network, mtu);
        for family in Family::BOTH {
            assert_too_big(&network, family, mtu as usize);
        }
    }
}

/// virtio-net has multi-buffer XDP, but not in zero-copy mode, and with `rx-gro-hw` on the kernel
/// path is preferred to copy mode. igb has no multi-buffer XDP.
#[test]
fn a_jumbo_mtu_steps_down_and_names_the_limit() {
    guest();
    let network = Setup::FAST.network();
    network.set_lan_mtu(JUMBO);
    let gateway = network.start();
    let is_igb = run(&network.near.gateway, &format!("ethtool -i {LAN}")).contains("driver: igb");
    let (path, reason) = match (has_multi_buffer(), is_igb, guest().zero_copy) {
        (false, ..) => ("kernel", "Linux before 6.6"),
        (_, true, _) => (
            "kernel",
            "no multi-buffer XDP, so it needs an MTU up to 3046",
        ),
        (.., true) => (
            "kernel",
            "no multi-buffer zero-copy, so that needs an MTU up to 3506",
        ),
        _ => ("copy", "zero-copy"),
    };
    assert_path(&gateway, LAN, path, reason);
    assert_path(&gateway, WAN, Nic::USUAL.best_path(), "");
    network.greet();
    assert_host_takes_full_frames(&network, JUMBO);
    for family in Family::BOTH {
        assert_too_big(&network, family, 8000);
    }
    network.set_lan_mtu(1500);
    wait_for_port(&gateway, LAN, |port| port.path == Nic::USUAL.best_path());
    assert_recovers(&network, &gateway);
}

#[test]
fn virtio_carries_jumbo_frames_and_a_full_transmit_ring_refuses_them_whole() {
    let setup = Setup {
        lan: Some(Nic::Virtio),
        wan: Nic::Slow,
        ..Setup::FAST
    };
    let network = setup.network();
    widen(&network);
    let gateway = network.start();
    if !has_multi_buffer() {
        return assert_path(&gateway, WAN, "kernel", "Linux before 6.6");
    }
    wait_for_fast_packets(&network, &gateway, JUMBO_TUNNEL);

    let pipe = network.outbound(Family::V4);
    let full = wait_for("the transmit ring to fill", || {
        (0..64).try_for_each(|_| pipe.send(pattern(0, 8800)))?;
        let status = gateway.status()?;
        Ok((status.drops.get("tx_ring_full") > Some(&0)).then_some(status))
    });
    // Frames are counted, and not their pieces.
    assert!(full.unwrap().frames.sending <= 1024 / 3 + 2);
    while let Some(arrived) = pipe.receive(Duration::from_secs(1)).unwrap() {
        assert!(arrived == pattern(0, 8800));
    }
    let idle = wait_for_status(&gateway, "the frames to come home", |status| {
        (status.frames.processing, status.frames.sending) == (0, 0)
    });
    let frames = idle.frames;
    assert_eq!(
        frames.free + frames.receiving + frames.with_drivers,
        frames.total
    );
    assert_eq!(socket_counter(&gateway, |it| Some(it.tx_invalid_descs)), 0);
}

#[test]
fn virtio_leaves_zero_copy_when_its_mtu_grows_to_a_jumbo_one() {
    let setup = Setup {
        lan: Some(Nic::Virtio),
        wan: Nic::CopyOnly,
        ..Setup::FAST.with_options(&["mtu = 8920"])
    };
    let (network, gateway) = setup.connect();
    // An older virtio-net takes the MTU, although the program is not for it.
    widen(&network);
    if !has_multi_buffer() {
        wait_for_port(&gateway, LAN, |port| {
            port.reason().contains("Linux before 6.6")
        });
        return assert_host_takes_full_frames(&network, JUMBO);
    }
    wait_for_fast_packets(&network, &gateway, JUMBO_TUNNEL);
    let (near, far) = network.hosts(Family::V6);
    assert_long_streams(setup, &gateway, &near, &far);
}

#[test]
fn an_mtu_that_outgrows_the_frames_gets_larger_ones() {
    // igb would refuse the change.
    let (network, mut gateway) = Setup {
        lan: Some(Nic::Virtio),
        wan: Nic::CopyOnly,
        ..Setup::FAST
    }
    .connect();
    network.set_lan_mtu(3000);
    let has_begun = || {
        Ok(gateway
            .process()
            .log()
            .contains("being bound")
            .then_some(()))
    };
    wait_for("the NICs to be bound anew", has_begun).unwrap();
    wait_for_port(&gateway, LAN, |port| port.path == Nic::Virtio.best_path());
    network.setup.assert_paths(&gateway);
    assert_host_takes_full_frames(&network, 3000);
}

/// virtio-net adds a queue for each CPU when a program is attached.
#[test]
fn queues_that_come_with_the_program_are_served() {
    guest();
    let network = Setup::FAST.on(Nic::Usual { queues: 4 }).network();
    let lan = network.near.gateway.link(LAN).unwrap();
    lan.set_channels(2).unwrap();
    // The added queues rule out zero-copy, and with this offload the port would be left to Linux.
    lan.set_features(&[("rx-gro-hw", false)]).unwrap();
    lan.wait_until_usable().unwrap();
    let mut gateway = network.start();
    // After zero-copy on such queues, this would crash the kernel.
    gateway.terminate().unwrap();
    gateway.restart().unwrap();
    network.warm_up(&gateway);
    assert_fast_exchange(&network, &gateway, Family::V4);

    let status = gateway.status().unwrap();
    if lan.channels().unwrap() > 2 {
        assert_eq!(status.port(LAN).unwrap().path, "copy");
    }
    let received = &status.port(LAN).unwrap().rx_packets;
    assert_eq!(received.len(), lan.channels().unwrap() as usize);
    assert!(received.iter().all(|&packets| packets > 0), "{received:?}");
}

/// As another guest of the same hypervisor would, it sends super-packets and unfinished checksums.
#[test]
fn virtio_takes_traffic_from_a_neighbour_with_offloads() {
    let setup = Setup {
        lan: Some(Nic::Virtio),
        ..Setup::FAST
    };
    let network = setup.network();
    let (lan, merges) = (network.near.gateway.link(LAN).unwrap(), guest().zero_copy);
    lan.set_features(&[("rx-gro-hw", merges)]).unwrap();
    let gateway = network.start();
    setup.assert_paths(&gateway);
    network.warm_up(&gateway);
    assert_fast_exchange(&network, &gateway, Family::V4);
    exchange(
        &network.near.host(Family::V6),
        &network.near.outside(Family::V6),
    );
}

fn assert_copies_because(network: &Network, flaw: &str) {
    let gateway = network.start();
    // A driver that has no zero-copy at all may say that first.
    let reason = if guest().zero_copy { flaw } else { "zero-copy" };
    assert_path(&gateway, LAN, "copy", reason);
    network.warm_up(&gateway);
}

#[test]
fn virtio_without_indirect_descriptors_copies() {
    let setup = Setup {
        lan: Some(Nic::NoIndirect),
        ..Setup::FAST
    };
    assert_copies_because(&setup.network(), "indirect descriptors");
}

#[test]
fn virtio_without_transmit_napi_copies() {
    /// The NIC outlives the test.
    struct NapiOff<'a>(&'a Network);
    impl Drop for NapiOff<'_> {
        fn drop(&mut self) {
            set_tx_frames(self.0, "1");
        }
    }
    fn set_tx_frames(network: &Network, frames: &str) {
        let namespace = &network.near.gateway;
        network.set_lan("down");
        let change = namespace.run("ethtool", ["-C", LAN, "tx-frames", frames]);
        change.unwrap().success().unwrap();
        network.set_lan("up");
    }

    let setup = Setup {
        lan: Some(Nic::Virtio),
        ..Setup::FAST
    };
    let network = setup.network();
    set_tx_frames(&network, "0");
    let _off = NapiOff(&network);
    assert_copies_because(&network, "tx-frames 1");
}
