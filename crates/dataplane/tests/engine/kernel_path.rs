//! Through the TUN device and the UDP socket, and each reason to fall back to them.

use tightwire_dataplane::geometry::RX_RING;
use tightwire_dataplane::{Directions, Target};
use tightwire_engine_rig::*;

fn route_host(rig: &Rig, address: std::net::IpAddr, target: Target) {
    rig.sites[B].route(1500, |routing| {
        routing.routes.push((address.into(), target))
    });
}

#[test]
fn without_ports_packets_go_from_tun_to_tun_unchanged_and_in_order() {
    for outer in Family::BOTH {
        let setup = Setup {
            outer,
            wan_mtu: None,
            ..Setup::default()
        };
        for setup in setup.all_worker_counts() {
            let mut rig = Rig::connected(setup);
            for side in [A, B] {
                // More than the kernel path has frames.
                let mut sent = packets(side, 1000);
                sent.push(packet(side, TUNNEL, Family::V6, 65_000, 0));
                let sent: Vec<_> = sent.iter().map(Packet::bytes).collect();
                sent.iter().for_each(|ip| rig.sites[side].arrive_on_tun(ip));
                rig.settle();
                assert!(rig.sites[1 - side].take_tun() == sent);
            }
            let counters = rig.counters(B);
            assert_eq!(counters.fast, Directions::default());
            assert_eq!(
                (counters.kernel.encrypted, counters.kernel.decrypted),
                (1001, 1002)
            );
        }
    }
}

#[test]
fn a_packet_from_the_tun_leaves_through_the_port_with_its_ttl() {
    let mut rig = Rig::connected(Setup::default());
    let sent = packets(B, 100);
    sent.iter()
        .for_each(|packet| rig.sites[B].arrive_on_tun(&packet.bytes()));
    rig.sites[B].poll_until_idle(rig.now);
    assert!(rig.sites[B].ports().udp.is_empty());
    rig.settle();
    rig.assert_arrived(A, &sent, 1);
    let counters = rig.counters(B);
    assert_eq!(
        (counters.fast.encrypted, counters.kernel.encrypted),
        (0, 100)
    );
}

#[test]
fn a_packet_too_big_for_the_path_takes_the_socket() {
    for (outer, longest) in [(Family::V4, 1216), (Family::V6, 1200)] {
        let mut rig = Rig::connected(Setup {
            outer,
            wan_mtu: Some(1280),
            ..Setup::default()
        });
        rig.assert_carries(A, &[packet(A, TUNNEL, Family::V4, longest, 0)]);
        rig.assert_handed_to_linux(&packet(A, TUNNEL, Family::V4, longest + 1, 0));
        assert_eq!(rig.counters(A).fast.encrypted, 1);
    }
}

#[test]
fn a_packet_too_big_for_its_hop_is_left_to_linux() {
    let mut rig = Rig::connected(Setup::default());
    rig.sites[B].route(1300, |_| {});
    for family in Family::BOTH {
        rig.assert_carries(A, &[packet(A, TUNNEL, family, 1300, 0)]);
        rig.assert_handed_to_linux(&packet(A, TUNNEL, family, 1301, 0));
    }
}

#[test]
fn a_packet_without_a_resolved_hop_is_left_to_linux() {
    let mut rig = Rig::connected(Setup::default());
    for sent in Family::BOTH.map(|family| small(A, family)) {
        for target in [
            Target::Kernel,
            Target::Local,
            Target::OnLink(Default::default()),
            Target::Unresolved(Default::default()),
        ] {
            route_host(&rig, sent.to.ip(), target);
            rig.assert_handed_to_linux(&sent);
        }
        rig.sites[B].route(1500, |routing| {
            routing
                .routes
                .retain(|(net, _)| !net.contains(&sent.to.ip()));
        });
        rig.assert_handed_to_linux(&sent);
    }
}

#[test]
fn a_packet_whose_ttl_runs_out_is_left_to_linux() {
    let mut rig = Rig::connected(Setup::default());
    for sent in Family::BOTH.map(|family| small(A, family)) {
        rig.assert_carries(A, &[sent.after_hops(61)]);
        rig.assert_handed_to_linux(&sent.after_hops(62));
    }
}

#[test]
fn each_family_is_forwarded_only_if_linux_would() {
    let mut rig = Rig::connected(Setup::default());
    let [v4, v6] = Family::BOTH.map(|family| small(A, family));
    rig.sites[B].route(1500, |routing| routing.forwarding.ipv4 = false);
    rig.assert_handed_to_linux(&v4);
    rig.assert_carries(A, std::slice::from_ref(&v6));
    rig.sites[B].route(1500, |routing| routing.forwarding.ipv6 = false);
    rig.assert_handed_to_linux(&v6);
    rig.assert_carries(A, &[v4]);
}

#[test]
fn the_reverse_path_filter_and_local_sources_are_left_to_linux() {
    let mut rig = Rig::connected(Setup::default());
    let sent = small(A, Family::V4);
    let hop = Target::NextHop(rig.sites[B].hop(Family::V4, 1500));
    for (rp_filter, way_back, forwarded) in [
        (true, hop.clone(), false),
        (true, Target::Kernel, false),
        (false, hop.clone(), true),
        (false, Target::Local, false),
    ] {
        rig.sites[B].route(1500, |routing: &mut Routing| {
            routing.forwarding.rp_filter = rp_filter;
            routing.routes.push((sent.from.ip().into(), way_back));
        });
        if forwarded {
            rig.assert_carries(A, std::slice::from_ref(&sent));
        } else {
            rig.assert_handed_to_linux(&sent);
        }
    }
}

#[test]
fn a_corrupt_inner_header_is_left_to_linux() {
    let mut rig = Rig::with_bare_peer(Setup::default());
    let mut corrupt = small(B, Family::V4).bytes();
    corrupt[10] ^= 1;
    let datagram = rig.sealed_by_bare_peer(&corrupt);
    rig.deliver(A, &[datagram]);
    assert_eq!(rig.sites[A].take_tun(), [corrupt]);
}

#[test]
fn linux_serves_while_the_other_umem_has_no_free_frame() {
    let setup = Setup {
        split_umems: true,
        ..Setup::default()
    };
    let mut rig = Rig::connected(setup);
    let taken = [(A, WAN), (B, LAN)].map(|(side, port)| {
        let umem = rig.sites[side].umem(port);
        rig.sites[side].exhaust(rig.now, umem)
    });
    rig.assert_handed_to_linux(&small(A, Family::V4));
    assert_eq!(rig.counters(A).fast.encrypted, 0);

    for (site, frames) in rig.sites.iter_mut().zip(taken) {
        site.give_back(frames);
    }
    rig.assert_carries(A, &packets(A, 10));
}

#[test]
fn busy_ports_do_not_starve_the_kernel_path() {
    let mut rig = Rig::connected(Setup::default());
    let site = &mut rig.sites[B];
    for packet in packets(B, RX_RING) {
        site.arrive_on_lan(TUNNEL, &packet.bytes());
    }
    site.arrive_on_tun(&packet(B, TUNNEL, Family::V4, 2000, 0).bytes());
    (0..3).for_each(|_| assert!(site.poll(rig.now)));
    assert_eq!(site.ports().udp.len(), 1);
}
