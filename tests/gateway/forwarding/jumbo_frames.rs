//! Jumbo frames, which AF_XDP receives and sends in several buffers.
//!
//! Before Linux 6.6.11 the same traffic must take the kernel path.

use tightwire_tests::checks::{assert_all_on_path, assert_ping, payload_for, ping};
use tightwire_tests::icmp::assert_too_big;
use tightwire_tests::jumbo::{
    JUMBO, JUMBO_TUNNEL, assert_long_streams, enable_jumbo, enable_jumbo_at, has_multi_buffer,
    set_mtus, wait_for_fast_packets,
};
use tightwire_tests::network::{Family, LAN, Nic, WAN};
use tightwire_tests::overload::{BURST, assert_recovers, burst, while_stopped};
use tightwire_tests::rig::{Network, Setup, ip, wait_for_port, wait_for_status};
use tightwire_tests::traffic::{Pipe, pattern, transfer};
use tightwire_tests::{Dataplane, Gateway, TIMEOUT, wait_for, wait_until};

/// The path that packets take between jumbo ports.
fn path() -> Setup {
    if has_multi_buffer() {
        Setup::FAST
    } else {
        Setup::KERNEL
    }
}

/// Veths without offloads, in copy mode where the kernel allows it.
fn wires() -> Setup {
    let dataplane = match has_multi_buffer() {
        true => Dataplane::COPY,
        false => Dataplane::AUTO,
    };
    Setup::ON_VETH.with_dataplane(dataplane)
}

/// Waits until traffic takes the path that it will stay on.
fn settle(network: &Network, gateway: &Gateway) {
    match has_multi_buffer() {
        true => network.warm_up(gateway),
        false => network.establish(),
    }
}

fn connect(setup: Setup) -> (Network, Gateway) {
    let network = setup.network();
    enable_jumbo(&network);
    let gateway = network.start();
    settle(&network, &gateway);
    (network, gateway)
}

fn assert_frames_return(network: &Network, gateway: &Gateway) {
    if has_multi_buffer() {
        assert_recovers(network, gateway);
    }
}

fn frame_bytes(gateway: &Gateway) -> usize {
    let pools = gateway.status().unwrap().frame_pools;
    pools.iter().map(|pool| pool.bytes).sum()
}

#[test]
fn sizes_around_each_buffer_boundary_arrive() {
    for outer in Family::BOTH {
        let (network, gateway) = connect(wires().over(outer));
        // Buffers end after 3840 and 7680 bytes on receive, and near 3900 and 8000 on transmit.
        let sizes = (3700..3930).chain(7560..7700).chain(7860..8020);
        let sizes = Vec::from_iter(sizes.chain(JUMBO_TUNNEL - 20..=JUMBO_TUNNEL));
        for inner in Family::BOTH {
            let pipes = [network.outbound(inner), network.inbound(inner)];
            assert_all_on_path(path(), &gateway, 2 * sizes.len() as u64, || {
                for &size in &sizes {
                    let payload = pattern(size as u64, payload_for(size, inner));
                    pipes.iter().for_each(|pipe| pipe.carry(payload).unwrap());
                }
            });
            // The host's own packet is sealed into a jumbo frame too.
            let length = payload_for(JUMBO_TUNNEL, inner).to_string();
            let (ours, far) = (network.near.inside(inner), network.far.host(inner));
            assert_ping(&ours, &far, &["-M", "do", "-s", &length, "-p", "c0ffee"]);
        }
        assert_frames_return(&network, &gateway);
    }
}

/// Eighteen queues make two groups, so that packets also change UMEMs.
#[test]
fn every_threading_design_carries_jumbo_frames() {
    let designs = [
        ("single", 1),
        ("pipeline", 2),
        ("inline", 9),
        ("rss", 2),
        ("auto", 2),
    ];
    for (threading, queues) in designs {
        let nic = Nic::veth(queues);
        let mut setup = wires().on(nic).with_threading(threading);
        setup.dataplane.options = if queues > 1 { &["lanes = 2"] } else { &[] };
        let (network, gateway) = connect(setup);
        let (near, far) = network.hosts(Family::V4);
        assert_long_streams(path(), &gateway, &near, &far);
        for (from, to) in [(&near, &far), (&far, &near)] {
            transfer(from, to, |sent| sent < 2 << 20).unwrap();
        }
        assert_frames_return(&network, &gateway);
    }
}

/// Under `xdp = "auto"`, runs of jumbo frames leave a veth as GSO packets.
#[test]
fn tcp_crosses_on_the_path_that_is_chosen() {
    let (network, gateway) = connect(Setup::ON_VETH);
    for family in Family::BOTH {
        let (near, far) = network.hosts(family);
        let before = gateway.status().unwrap();
        for (from, to) in [(&near, &far), (&far, &near)] {
            transfer(from, to, |sent| sent < 2 << 20).unwrap();
        }
        let moved = gateway.status().unwrap().packets.since(before.packets);
        let (taken, other) = match has_multi_buffer() {
            true => (moved.fast, moved.kernel),
            false => (moved.kernel, moved.fast),
        };
        let fewest = (2 << 20) / JUMBO_TUNNEL as u64;
        assert!(taken.encrypted.min(taken.decrypted) >= fewest, "{moved:?}");
        assert_eq!(other.total(), 0);
    }
    assert_frames_return(&network, &gateway);
}

#[test]
fn a_hub_relays_jumbo_frames() {
    let mut network = wires().with_options(&["mtu = 8920"]).network();
    enable_jumbo(&network);
    let (gateway, other, _stock) = network.start_hub();
    enable_jumbo_at(&network, &other);
    for family in Family::BOTH {
        let (from, to) = (network.far.host(family), other.host(family));
        let pipes = [Pipe::open(&from, &to), Pipe::open(&to, &from)].map(Result::unwrap);
        // The hub learns of the wider route with a delay.
        let status = || gateway.status().unwrap().packets;
        wait_for("long packets to be on their path", || {
            let before = status().kernel.total();
            pipes
                .iter()
                .try_for_each(|pipe| pipe.carry(pattern(0, 8000)))?;
            Ok((!has_multi_buffer() || status().kernel.total() == before).then_some(()))
        })
        .unwrap();
        assert_long_streams(path(), &gateway, &from, &to);
    }
}

/// Some packets of a burst span two batches, and an overflow must drop only whole packets.
#[test]
fn a_burst_arrives_in_order_and_an_overflow_is_counted() {
    let (network, mut gateway) = connect(wires());
    let payload = |number: u64| pattern(number, [8000, 100, 5000, 8800][number as usize % 4]);
    let (inbound, wan) = (network.inbound(Family::V4), network.wan_tap());
    while_stopped(&mut gateway, |_| {
        for number in 0..200 {
            inbound.send(payload(number)).unwrap();
            let is_it = |frame: Vec<u8>| frame.len() > payload(number).len().min(2000);
            while !is_it(wan.read().unwrap().unwrap()) {}
        }
    });
    for number in 0..200 {
        let arrived = inbound.receive(TIMEOUT).unwrap();
        assert!(arrived.as_deref() == Some(payload(number)), "{number}");
    }
    if has_multi_buffer() {
        assert!(gateway.status().unwrap().packets.fast.decrypted >= 200);
        while_stopped(&mut gateway, |_| drop(burst(&network, payload(0))));
        // The receive ring has 1024 entries, and each packet takes three.
        let lost = BURST - 1024 / 3;
        wait_for_port(&gateway, LAN, |port| port.rx_overflows[0] >= lost);
        assert_recovers(&network, &gateway);
    }
}

#[test]
fn an_mtu_that_grows_and_shrinks_is_followed() {
    let (network, gateway) = wires().with_options(&["mtu = 8920"]).connect();
    let usual = frame_bytes(&gateway);
    if !has_multi_buffer() {
        let lan = network.near.gateway.link(LAN).unwrap();
        lan.set_mtu(JUMBO).unwrap();
        wait_for_port(&gateway, LAN, |port| port.reason().contains("before 6.6"));
        lan.set_mtu(1500).unwrap();
    } else {
        enable_jumbo(&network);
        wait_for_fast_packets(&network, &gateway, JUMBO_TUNNEL);
        let (near, far) = network.hosts(Family::V6);
        assert_long_streams(path(), &gateway, &near, &far);
        assert!(frame_bytes(&gateway) > usual);
        set_mtus(&network, &network.near, [1500, 1500]);
    }
    // Huge pages round the pool's size up.
    wait_until("the jumbo frames to go", || {
        frame_bytes(&gateway).abs_diff(usual) < 2 << 20
    });
    assert_recovers(&network, &gateway);
}

#[test]
fn a_jumbo_lan_before_a_narrow_wan_brings_too_big_and_is_never_half_attached() {
    let mut network = wires().network();
    network.set_lan_mtu(JUMBO);
    network.setup.dataplane = Dataplane::COPY;
    if !has_multi_buffer() {
        let refusal = network.refusal();
        assert!(
            refusal.contains(LAN) && refusal.contains("MTU up to 3506"),
            "{refusal}"
        );
        network.setup.dataplane = Dataplane::AUTO;
    }
    let gateway = network.start();
    let lan = network.near.gateway.link(LAN).unwrap();
    assert_eq!(lan.has_xdp_program().unwrap(), has_multi_buffer());
    let sockets = gateway.xdp_sockets().unwrap().len();
    assert_eq!(sockets, 1 + usize::from(has_multi_buffer()));
    let port = wait_for_port(&gateway, LAN, |_| true);
    assert_eq!(
        port.reason().contains("MTU up to 3506"),
        !has_multi_buffer(),
        "{port:?}"
    );
    settle(&network, &gateway);
    for family in Family::BOTH {
        assert_too_big(&network, family, 8000);
    }
    assert_frames_return(&network, &gateway);
}

#[test]
fn long_packets_leave_a_narrow_wan_in_fragments_if_the_tunnel_takes_them() {
    let network = wires().with_options(&["mtu = 8920"]).network();
    enable_jumbo(&network);
    set_mtus(&network, &network.near, [JUMBO, 1500]);
    let gateway = network.start();
    settle(&network, &gateway);
    let before = gateway.status().unwrap().packets;
    for family in Family::BOTH {
        let payload = pattern(0, payload_for(JUMBO_TUNNEL, family));
        network.outbound(family).carry(payload).unwrap();
    }
    wait_for_status(&gateway, "both to have taken the socket", |status| {
        status.packets.since(before).kernel.encrypted == 2
    });
    assert_frames_return(&network, &gateway);
}

#[test]
fn a_long_packet_for_a_narrow_lan_brings_too_big() {
    let network = wires().network();
    enable_jumbo(&network);
    network.set_lan_mtu(1500);
    let gateway = network.start();
    settle(&network, &gateway);
    let wan = wait_for_port(&gateway, WAN, |_| true);
    assert_eq!(wan.path == "copy", has_multi_buffer());
    for family in Family::BOTH {
        let (near, far) = network.hosts(family);
        let answer = ping(&far, &near, &["-M", "do", "-s", "8000"]).stdout;
        assert!(answer.replace(' ', "").contains("mtu=1500"), "{answer}");
    }
    assert_frames_return(&network, &gateway);
}

/// A tap device has no multi-buffer XDP, and takes any MTU while it has a program.
#[test]
fn a_driver_without_multi_buffer_is_left_to_linux_while_its_mtu_is_too_large() {
    const TAP: &str = "tap0";
    let mut network = Setup::ON_VETH.network();
    let namespace = &network.near.gateway;
    ip(namespace, "tuntap add tap0 mode tap");
    ip(namespace, "link set tap0 mtu 9000 up");
    // Linux may take a second to notice that the tap has no carrier.
    wait_until("the tap to settle", || {
        ip(namespace, "link show tap0").contains("state DOWN")
    });
    let tap = namespace.link(TAP).unwrap();
    network.setup.dataplane = Dataplane {
        ports: &[TAP],
        ..Dataplane::COPY
    };
    let names_limit = |text: &str| text.contains("no multi-buffer") && text.contains("up to 3506");
    let refusal = network.refusal();
    assert!(refusal.contains(TAP) && names_limit(&refusal), "{refusal}");

    tap.set_mtu(3506).unwrap();
    let gateway = network.start();
    for (mtu, sockets) in [(JUMBO, 0), (1500, 1)] {
        tap.set_mtu(mtu).unwrap();
        wait_for_port(&gateway, TAP, |port| match sockets {
            0 => port.path == "kernel" && names_limit(port.reason()),
            _ => port.path == "copy",
        });
        assert_eq!(tap.has_xdp_program().unwrap(), sockets > 0);
        assert_eq!(gateway.xdp_sockets().unwrap().len(), sockets);
    }
}
