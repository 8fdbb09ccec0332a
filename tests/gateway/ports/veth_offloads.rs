//! The path that `xdp = "auto"` chooses for a veth.

use tightwire_tests::checks::{ONE_AT_A_TIME, assert_fast_exchange, exchange_with};
use tightwire_tests::network::{Family, LAN, Nic, Veth, WAN};
use tightwire_tests::overload::{assert_recovers, while_stopped};
use tightwire_tests::rig::{Network, Setup, run, wait_for_port, wait_for_status};
use tightwire_tests::traffic::{IpPacket, Tap, pattern};
use tightwire_tests::{Dataplane, Gateway, TIMEOUT, kernel_is_at_least};

const BY_GSO: &str = "leave by GSO";

#[test]
fn a_veth_is_left_to_linux_for_as_long_as_it_has_offloads() {
    let network = Setup::FAST.on(Nic::Veth(Veth::DEFAULT)).network();
    let gateway = network.start();
    let ports = [LAN, WAN].map(|name| network.near.gateway.link(name).unwrap());
    let assert_left = || {
        for link in &ports {
            let port = wait_for_port(&gateway, link.name(), |port| port.kernel_path_chosen);
            assert_eq!(port.path, "kernel");
            assert!(port.reason().contains("xdp = \"copy\""), "{port:?}");
            assert!(!link.has_xdp_program().unwrap());
        }
        network.establish();
        let (near, far) = network.hosts(Family::V4);
        exchange_with(&ONE_AT_A_TIME, &near, &far);
    };
    let set_offloads = |are_on| {
        let features = ["tx-tcp-segmentation", "tx-udp-segmentation"].map(|it| (it, are_on));
        ports
            .iter()
            .for_each(|it| it.set_features(&features).unwrap());
    };
    assert_left();
    assert_eq!(gateway.status().unwrap().packets.fast.total(), 0);

    set_offloads(false);
    for name in [LAN, WAN] {
        let port = wait_for_port(&gateway, name, |port| port.path == "copy");
        assert!(!port.kernel_path_chosen);
    }
    network.warm_up(&gateway);
    set_offloads(true);
    assert_left();
}

/// Sends runs of equal datagrams in one burst, and checks that all take the fast path and arrive in
/// order. Returns how many were sent through Linux, since a capture on the port misses AF_XDP.
fn sent_by_linux(network: &Network, gateway: &mut Gateway) -> usize {
    const RUNS: [(usize, usize); 5] = [(900, 2), (1000, 20), (1100, 1), (1200, 20), (1300, 3)];
    let linux = Tap::open(&network.near.gateway.link(WAN).unwrap()).unwrap();
    let pipe = network.outbound(Family::V4);
    let lengths = RUNS
        .iter()
        .flat_map(|&(length, count)| [length].repeat(count));
    let payloads = Vec::from_iter((0..).zip(lengths).map(|(at, it)| pattern(at, it)));
    let before = gateway.status().unwrap().packets;
    while_stopped(gateway, |_| {
        payloads.iter().for_each(|it| pipe.send(it).unwrap());
    });
    for &payload in &payloads {
        assert_eq!(pipe.receive(TIMEOUT).unwrap().as_deref(), Some(payload));
    }
    wait_for_status(gateway, "the fast path's count", |status| {
        status.packets.since(before).fast.encrypted == payloads.len() as u64
    });
    let frames = linux.drain().unwrap();
    frames.iter().filter(|frame| frame.len() > 900).count()
}

#[test]
fn runs_leave_a_veth_without_offloads_by_gso_in_order_with_single_frames() {
    let has_udp_gso = kernel_is_at_least(6, 2, 0);
    for outer in Family::BOTH {
        let (network, mut gateway) = Setup::ON_VETH.over(outer).connect();
        let port = gateway.status().unwrap().port(WAN).unwrap().clone();
        assert!(port.reason().contains(BY_GSO), "{port:?}");
        let by_gso = if has_udp_gso { 40 } else { 0 };
        assert_eq!(sent_by_linux(&network, &mut gateway), by_gso);

        let linux = Tap::open(&network.near.gateway.link(LAN).unwrap()).unwrap();
        assert_fast_exchange(&network, &gateway, outer);
        linux.first(|it| it.protocol() == IpPacket::TCP).unwrap();
        assert_recovers(&network, &gateway);
    }
}

#[test]
fn nothing_leaves_by_gso_where_af_xdp_is_insisted_on_or_order_or_a_bypass_needs_it() {
    let with = |options| Dataplane {
        options,
        ..Dataplane::AUTO
    };
    let two_queues = Veth {
        queues: 2,
        ..Veth::WIRE
    };
    for (veth, dataplane) in [
        (Veth::WIRE, Dataplane::COPY),
        (Veth::WIRE, with(&["firewall = \"bypass\""])),
        (Veth::WIRE, with(&["bypass_prefixes = [\"10.0.0.0/8\"]"])),
        (Veth::DEFAULT, with(&["firewall = \"bypass\""])),
        (two_queues, Dataplane::AUTO),
    ] {
        let setup = Setup::FAST.on(Nic::Veth(veth)).with_dataplane(dataplane);
        let (network, mut gateway) = setup.connect();
        for port in gateway.status().unwrap().ports {
            assert!(!port.reason().contains(BY_GSO), "{port:?}");
        }
        assert_eq!(sent_by_linux(&network, &mut gateway), 0);
    }
}

#[test]
fn nothing_leaves_by_gso_through_a_qdisc() {
    let network = Setup::ON_VETH.network();
    run(&network.near.gateway, "tc qdisc add dev wan0 root pfifo");
    let mut gateway = network.start();
    network.warm_up(&gateway);
    assert_eq!(sent_by_linux(&network, &mut gateway), 0);
}
