//! The drivers' limits on MTU, queues and zero-copy.

use tightwire_testbed::network::{Family, LAN, Nic, WAN};
use tightwire_testbed::{Gateway, wait_for};

use crate::guest;
use crate::icmp::assert_too_big;
use crate::rig::{Network, Setup, wait_for_port};
use crate::traffic::{assert_fast_exchange, assert_ping, exchange};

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
    for mtu in [1766, 1767, 3046] {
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

#[test]
fn a_jumbo_mtu_takes_the_kernel_path_and_names_the_limit() {
    guest();
    let network = Setup::FAST.network();
    network.set_lan_mtu(9000);
    let gateway = network.start();
    assert_path(&gateway, LAN, "kernel", "it needs an MTU up to 3");
    assert_path(&gateway, WAN, Nic::USUAL.best_path(), "");
    network.greet();
    assert_host_takes_full_frames(&network, 9000);
    for family in Family::BOTH {
        assert_too_big(&network, family, 8000);
    }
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
    if guest().zero_copy {
        let has_begun = || {
            Ok(gateway
                .process()
                .log()
                .contains("being bound")
                .then_some(()))
        };
        wait_for("the NICs to be bound anew", has_begun).unwrap();
    }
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
    let (network, gateway) = setup.connect();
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
