//! Where a decrypted packet goes: another peer, one of several next hops, or past the firewall.

use std::collections::BTreeSet;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tightwire_dataplane::geometry::RX_RING;
use tightwire_dataplane::{Directions, Multipath, NextHop, SourceViolations, Target};
use tightwire_engine_rig::*;

#[test]
fn a_packet_for_a_tunnel_is_sealed_again_in_order() {
    for setup in Setup::default().all_worker_counts() {
        let mut rig = Rig::with_bare_peer(setup);
        let before = rig.counters(A);
        // The peer's hosts talk to each other through us.
        let mut sent = packets(B, RX_RING);
        for packet in &mut sent {
            packet.to.set_ip(host(B, TUNNEL, packet.family(), 11));
        }
        let seal = |packet: &Packet| rig.sealed_by_bare_peer(&packet.bytes());
        let datagrams: Vec<_> = sent.iter().map(seal).collect();
        rig.deliver(A, &datagrams);

        assert_eq!(rig.bare_peer().opened.len(), sent.len());
        for (text, sent) in rig.bare_peer().opened.iter().zip(&sent) {
            assert!(text.starts_with(&sent.after_hops(1).bytes()));
        }
        let after = rig.counters(A);
        let count = sent.len() as u64;
        let expected = Directions {
            encrypted: count,
            decrypted: count,
        };
        assert_eq!((after.fast, after.kernel), (expected, before.kernel));
    }
}

#[test]
fn flows_are_spread_by_weight_and_each_keeps_its_member() {
    for family in Family::BOTH {
        let mut rig = Rig::connected(Setup::default());
        let flow = |port| {
            let mut packet = small(A, family);
            packet.from.set_port(port);
            packet
        };
        let sent: Vec<_> = (1000..2000).map(flow).collect();
        let mut through_first = |by_ports| {
            let first = Target::NextHop(rig.sites[B].hop(family, 1500));
            let spread = Multipath::over([(3, first), (1, Target::Kernel)], by_ports);
            let route = (sent[0].to.ip().into(), spread);
            rig.sites[B].route(1500, |routing| routing.routes.push(route));
            rig.send(A, &sent);
            let arrived = rig.sites[B].take_lan();
            assert_eq!(arrived.len() + rig.sites[B].take_tun().len(), sent.len());
            BTreeSet::from_iter(arrived.iter().map(|packet| packet.from.port()))
        };
        let flows = through_first(true);
        assert!((700..800).contains(&flows.len()), "{}", flows.len());
        assert_eq!(through_first(true), flows);
        assert_eq!(through_first(false).len() % sent.len(), 0);
    }
}

#[test]
fn a_source_with_a_rule_of_its_own_is_left_to_linux() {
    let mut rig = Rig::connected(Setup::default());
    for sent in Family::BOTH.map(|family| small(A, family)) {
        let other = host(A, TUNNEL, sent.family(), 11);
        rig.sites[B].route(1500, |routing| routing.policy_sources.push(other.into()));
        rig.assert_carries(A, std::slice::from_ref(&sent));
        rig.sites[B].route(1500, |it| it.policy_sources.push(sent.from.ip().into()));
        rig.assert_handed_to_linux(&sent);
    }
}

#[test]
fn only_packets_between_bypass_prefixes_skip_the_firewall() {
    let mut rig = Rig::connected(Setup::default());
    for sent in Family::BOTH.map(|family| small(A, family)) {
        let [from, to] = [sent.from, sent.to].map(|end| end.ip().into());
        for is_on_the_hop in [false, true] {
            for bypass in [vec![], vec![from], vec![to], vec![from, to]] {
                let hop = NextHop {
                    is_filtered: is_on_the_hop,
                    ..rig.sites[B].hop(sent.family(), 1500)
                };
                rig.sites[B].route(1500, |routing| {
                    routing.forwarding.is_filtered = !is_on_the_hop;
                    routing.routes.push((to, Target::NextHop(hop)));
                    routing.bypass.clone_from(&bypass);
                });
                match bypass.len() {
                    2 => rig.assert_carries(A, std::slice::from_ref(&sent)),
                    _ => rig.assert_handed_to_linux(&sent),
                }
            }
        }
    }
}

#[test]
fn a_filtered_path_to_the_peer_serves_only_packets_between_bypass_prefixes() {
    let mut rig = Rig::connected(Setup {
        wan_is_filtered: true,
        ..Setup::default()
    });
    let sent = small(A, Family::V6);
    for (ends, fast) in [(&[sent.from][..], 0), (&[sent.from, sent.to], 1)] {
        let prefixes = ends.iter().map(|end| end.ip().into());
        rig.sites[A].route(1500, |routing| routing.bypass = prefixes.collect());
        rig.assert_carries(A, std::slice::from_ref(&sent));
        assert_eq!(rig.counters(A).fast.encrypted, fast);
    }
}

#[test]
fn an_exchange_of_nics_finishes_the_lanes_packets_and_leaves_later_ones_to_linux() {
    for setup in Setup::default().all_designs() {
        let mut rig = Rig::connected(setup);
        let sent = packets(A, 40);
        for packet in &sent {
            rig.sites[A].arrive_on_lan(TUNNEL, &packet.bytes());
        }
        rig.sites[A].handle.exchange_nics();
        rig.sites[A].poll_until_idle(rig.now);
        rig.settle();
        rig.assert_arrived(B, &sent, 2);

        rig.sites[A].arrive_on_tun(&sent[0].bytes());
        rig.sites[A].poll_until_idle(rig.now);
        let by_socket = (0..setup.threads.lanes).map(|lane| rig.sites[A].queue(lane).udp.len());
        assert_eq!(by_socket.sum::<usize>(), 1);
    }
}

#[test]
fn a_packet_gets_the_same_verdict_in_a_batch_as_alone() {
    let mut random = StdRng::seed_from_u64(1);
    let mut rig = Rig::with_bare_peer(Setup::default());
    let narrow = Target::NextHop(rig.sites[A].hop(Family::V4, 100));
    let [here, there] = [A, B].map(|side| move |number| host(side, TUNNEL, Family::V4, number));
    rig.sites[A].route(1500, |routing| {
        routing.routes.push((here(11).into(), Target::Local));
        routing.routes.push((here(13).into(), narrow));
        routing.routes.push((there(126).into(), Target::Local));
        routing.policy_sources.push(there(124).into());
    });
    let mut texts = vec![packet(B, TUNNEL, Family::V4, 100, 0)];
    for number in 0..600 {
        let mut next = texts[number].clone();
        match random.random_range(0..8) {
            0 => next.from.set_ip(there(random.random_range(122..130))),
            1 => next.to.set_ip(here(random.random_range(9..15))),
            2 => next.ttl = [1, 64, 64][number % 3],
            3 => next.payload.resize(72 + number % 2, 0),
            _ => {}
        }
        texts.push(next);
    }
    let [alone, together] = [1, texts.len()].map(|batch| {
        for texts in texts.chunks(batch) {
            let seal = |text: &Packet| rig.sealed_by_bare_peer(&text.bytes());
            let datagrams: Vec<_> = texts.iter().map(seal).collect();
            rig.deliver(A, &datagrams);
        }
        (rig.sites[A].take_lan(), rig.sites[A].take_tun())
    });
    assert_eq!(alone, together);
    let (fast, by_linux) = (alone.0.len(), alone.1.len());
    assert!(fast > 50 && by_linux > 50 && fast + by_linux < 550);
}

#[test]
fn a_peers_foreign_sources_are_counted_and_the_last_is_kept() {
    let mut rig = Rig::with_bare_peer(Setup::default());
    for (family, packets) in Family::BOTH.into_iter().zip(1..) {
        let mut foreign = small(B, family);
        foreign.from.set_ip(host(B, TUNNEL, family, 200));
        let datagram = rig.sealed_by_bare_peer(&foreign.bytes());
        rig.deliver(A, &[datagram]);
        let expected = SourceViolations {
            packets,
            last_at: rig.now,
            last_source: foreign.from.ip(),
        };
        let source_violations = rig.sites[A].status(rig.now).source_violations.remove(0);
        assert_eq!(Vec::from_iter(source_violations), [(PEER, expected)]);
    }
}
