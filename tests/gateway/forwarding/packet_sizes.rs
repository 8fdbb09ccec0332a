//! Packets of every size: padding, the tunnel's MTU, the path's MTU and fragments.

use tightwire_tests::checks::{
    DATAGRAMS, STREAM, assert_all_on_path, assert_ping, assert_stream, assert_streams_on_path,
    payload_for, ping,
};
use tightwire_tests::icmp::assert_too_big;
use tightwire_tests::network::{Family, Site, WAN};
use tightwire_tests::overload::get_through_with;
use tightwire_tests::rig::{DATA, Network, Setup, ip, message_type};
use tightwire_tests::traffic::{IpPacket, Pipe, Stream, Tap, pattern};
use tightwire_tests::{Relay, TIMEOUT, Tunnel, wait_for, wait_until};

/// A data message's header and tag, and so also the length of a keepalive.
const OVERHEAD: usize = 32;
/// Ethernet's shortest payload. An emulated NIC pads to it.
const SHORTEST_ON_THE_WIRE: usize = 46;

/// Sends a packet of `size` bytes to the near host, where `lan` must see it without padding.
fn assert_arrives_trimmed(pipe: &Pipe, lan: &Tap, size: usize, family: Family) {
    pipe.carry(pattern(size as u64, payload_for(size, family)))
        .unwrap();
    let host = pipe.sink.local_addr().unwrap().ip();
    let is_it =
        |packet: &IpPacket| packet.destination() == host && packet.protocol() == IpPacket::UDP;
    let arrived = lan.first(is_it).unwrap();
    assert_eq!(arrived.length(), size);
    assert!(
        arrived.0.len() <= size.max(SHORTEST_ON_THE_WIRE),
        "{arrived:?}"
    );
}

/// The length of the next data message from `site` that is no keepalive.
fn sealed_length(wan: &Tap, site: &Site, outer: Family) -> usize {
    let sealed = wan.find(|frame| {
        let is_data = message_type(frame) == Some(DATA) && frame.payload.len() > OVERHEAD;
        frame.source.ip() == site.outside(outer).address && is_data
    });
    sealed.unwrap().payload.len()
}

fn set_far_tunnel_mtu(network: &Network, mtu: usize) {
    let device = network.far.gateway.link(network.theirs.name.as_str());
    device.unwrap().set_mtu(mtu as u32).unwrap();
}

#[test]
fn every_size_up_to_the_mtu_arrives_and_is_padded() {
    for setup in Setup::PATHS_AND_FAMILIES {
        let (network, gateway) = setup.connect();
        let (wan, lan) = (network.wan_tap(), network.lan_tap());
        for inner in Family::BOTH {
            let (outbound, inbound) = (network.outbound(inner), network.inbound(inner));
            let sizes = inner.pick(28, 48)..=Tunnel::MTU;
            assert_all_on_path(setup, &gateway, 2 * sizes.clone().count() as u64, || {
                for size in sizes {
                    let padded = OVERHEAD + size.next_multiple_of(16).min(Tunnel::MTU);
                    let assert_padded_by = |site| {
                        let length = sealed_length(&wan, site, setup.outer);
                        assert_eq!(length, padded, "for {size} bytes");
                    };
                    outbound
                        .carry(pattern(size as u64, payload_for(size, inner)))
                        .unwrap();
                    assert_padded_by(&network.near);
                    assert_arrives_trimmed(&inbound, &lan, size, inner);
                    assert_padded_by(&network.far);
                }
            });
        }
    }
}

/// Stock WireGuard never pads beyond its MTU, so it leaves a packet of just that size as it is.
#[test]
fn packets_without_padding_are_accepted() {
    for setup in Setup::BOTH_PATHS {
        let (network, gateway) = setup.connect();
        let (wan, lan) = (network.wan_tap(), network.lan_tap());
        // With an MTU below 1280, the far side's device loses IPv6 permanently.
        for (inner, sizes) in [(Family::V6, 1281..1296), (Family::V4, 81..96)] {
            let pipe = network.inbound(inner);
            assert_all_on_path(setup, &gateway, sizes.len() as u64, || {
                for size in sizes {
                    set_far_tunnel_mtu(&network, size);
                    wait_until("the far side to notice its MTU", || {
                        assert_arrives_trimmed(&pipe, &lan, size, inner);
                        let length = sealed_length(&wan, &network.far, setup.outer);
                        length == OVERHEAD + size
                    });
                }
            });
        }
    }
}

#[test]
fn packet_of_the_mtu_passes_and_a_longer_one_brings_too_big() {
    // The second LAN needs large frames.
    for (lan_mtu, size) in [(1500, Tunnel::MTU + 1), (3000, 3000)] {
        let network = Setup::FAST.network();
        network.set_lan_mtu(lan_mtu);
        let gateway = network.start();
        network.warm_up(&gateway);
        for family in Family::BOTH {
            let (near, far) = network.hosts(family);
            let length = payload_for(Tunnel::MTU, family).to_string();
            assert_all_on_path(network.setup, &gateway, 2, || {
                assert_ping(&near, &far, &["-M", "do", "-s", &length]);
            });
            assert_too_big(&network, family, size);
        }
    }
}

#[test]
fn fragmented_pings_are_answered() {
    for setup in Setup::BOTH_PATHS {
        let (network, gateway) = setup.connect();
        let before = gateway.status().unwrap();
        for family in Family::BOTH {
            let (near, far) = network.hosts(family);
            let both_ways = [(&near, &far), (&far, &near)];
            // Each host first learns the path's MTU, from a ping that is refused.
            for (from, to) in both_ways {
                assert!(!ping(from, to, &["-M", "do", "-s", "1440"]).status.success());
            }
            // Two requests and two replies, of three fragments each.
            assert_all_on_path(setup, &gateway, 12, || {
                for (from, to) in both_ways {
                    assert_ping(from, to, &["-s", "4000", "-p", "c0ffee"]);
                }
            });
        }
        assert_eq!(gateway.status().unwrap().drops_since(&before), [].into());
    }
}

#[test]
fn outer_fragments_reach_linux_and_are_decrypted_in_either_order() {
    for outer in Family::BOTH {
        let (network, gateway) = Setup::FAST.over(outer).connect();
        set_far_tunnel_mtu(&network, 1500);
        let relay = Relay::new(&network);
        // A capture on the gateway's own port sees only what XDP has passed.
        let linux = Tap::open(&network.near.gateway.link(WAN).unwrap()).unwrap();
        let before = gateway.status().unwrap();
        for inner in Family::BOTH {
            let pipe = network.inbound(inner);
            for is_reversed in [false, true] {
                let payload = pattern(is_reversed.into(), payload_for(1500, inner));
                pipe.send(payload).unwrap();
                let mut fragments = relay.take(2);
                if is_reversed {
                    fragments.reverse();
                }
                fragments.iter().for_each(|fragment| relay.pass(fragment));
                let passed = linux.gather(2, |packet| packet.is_fragment().then_some(packet));
                assert_eq!(passed.unwrap(), fragments);
                assert_eq!(pipe.receive(TIMEOUT).unwrap().as_deref(), Some(payload));
            }
        }
        assert_eq!(gateway.status().unwrap().drops_since(&before), [].into());
    }
}

/// Sets the MTU of the link between the router and the far gateway.
fn set_far_wan_mtu(network: &Network, mtu: u32) {
    let ends = [
        network.router.link(&network.far),
        network.far.gateway.link(WAN),
    ];
    ends.into_iter()
        .for_each(|end| end.unwrap().set_mtu(mtu).unwrap());
}

fn full_sized(family: Family) -> Stream {
    let length = payload_for(Tunnel::MTU, family);
    Stream {
        lengths: length..=length,
        // Each datagram becomes two fragments.
        window: STREAM.window / 2,
        ..STREAM
    }
}

#[test]
fn routers_may_fragment_outer_ipv4_on_a_narrow_path() {
    for setup in Setup::BOTH_PATHS {
        let (network, gateway) = setup.connect();
        set_far_wan_mtu(&network, 1400);
        let (wan, ours) = (network.wan_tap(), network.near.outside(Family::V4).address);
        for inner in Family::BOTH {
            let (near, far) = network.hosts(inner);
            assert_all_on_path(setup, &gateway, DATAGRAMS, || {
                assert_stream(&full_sized(inner), &near, &far);
            });
            let flag =
                |packet: IpPacket| (packet.source() == ours).then(|| packet.has_dont_fragment());
            assert!(
                !wan.gather(DATAGRAMS as usize, flag)
                    .unwrap()
                    .contains(&true)
            );
        }
    }
}

#[test]
fn outer_ipv6_is_fragmented_while_the_path_is_narrow() {
    for setup in [
        Setup::FAST,
        Setup::FAST.with_options(&["fwmark = 81"]),
        Setup::KERNEL,
    ] {
        let (network, gateway) = setup.over(Family::V6).connect();
        set_far_wan_mtu(&network, 1400);
        let (near, far) = network.hosts(Family::V4);
        let full = pattern(0, payload_for(Tunnel::MTU, Family::V4));
        let forget_path_mtu = || ip(&network.near.gateway, "-6 route flush cache");
        // The second round simulates the expiry of the learnt path MTU.
        for _ in 0..2 {
            forget_path_mtu();
            let pipe = network.outbound(Family::V4);
            get_through_with(&pipe, full);
            assert_stream(&full_sized(Family::V4), &near, &far);
        }
        // Packets that fit keep their path.
        let short = network.outbound(Family::V4);
        assert_all_on_path(setup, &gateway, 1, || short.carry(b"short").unwrap());

        set_far_wan_mtu(&network, 1500);
        forget_path_mtu();
        let (wan, pipe) = (network.wan_tap(), network.outbound(Family::V4));
        let sent_fast = || gateway.status().unwrap().packets.fast.encrypted;
        let before = sent_fast();
        wait_for("whole packets to be back on their path", || {
            pipe.carry(full)?;
            let is_whole = !wan.first(|packet| packet.length() > 1280)?.is_fragment();
            let is_back = setup.dataplane.ports.is_empty() || sent_fast() > before;
            Ok((is_whole && is_back).then_some(()))
        })
        .unwrap();
        assert_streams_on_path(&network, &gateway, Family::V4);
    }
}
