//! Rekeying, timers, roaming, and several tunnels in one lane.

use std::net::SocketAddr;
use std::time::Duration;

use tightwire_dataplane::{BATCH, Directions, DropReason, PeerRef, TunnelId, Update};
use tightwire_engine_rig::*;
use tightwire_protocol::{Action, Endpoint};

const SECOND: TunnelId = TunnelId(1);

fn handshakes(rig: &Rig, side: usize) -> u64 {
    let mut totals = rig.sites[side].tunnels[0].counters().totals();
    totals.find(|&(name, _)| name == "completed").unwrap().1
}

#[test]
fn rekeying_loses_nothing_even_of_what_is_on_the_wire() {
    for setup in Setup::default().all_worker_counts() {
        let mut rig = Rig::connected(setup);
        let bursts = [A, B].map(|side| packets(side, 70));
        for _ in 0..100 {
            rig.wait(Duration::from_secs(4));
            // These are sealed before any handshake of this round, and arrive after it.
            let late = rig.seal(B, &bursts[B]);
            rig.assert_carries(A, &bursts[A]);
            rig.deliver(A, &late);
            rig.assert_arrived(A, &bursts[B], 2);
        }
        for side in [A, B] {
            assert_eq!(handshakes(&rig, side), 4);
            assert_eq!(rig.counters(side).fast.encrypted, 7000);
            assert_eq!(rig.drops(side), []);
        }
    }
}

#[test]
fn keepalives_answer_one_way_traffic_and_are_not_packets() {
    let mut rig = Rig::connected(Setup::default());
    let received = |rig: &Rig| rig.sites[A].tunnels[0].peer_status(PEER).unwrap().rx_bytes;
    let before = received(&rig);
    rig.wait(Duration::from_secs(60));
    assert_eq!(received(&rig), before + 32);
    assert_eq!(handshakes(&rig, A), 1);
    let [a, b] = [A, B].map(|side| rig.counters(side));
    assert_eq!(
        [
            a.fast.decrypted,
            a.kernel.decrypted,
            b.fast.encrypted,
            b.kernel.encrypted
        ],
        [0; 4]
    );
    assert!(rig.sites[A].take_tun().is_empty());
}

#[test]
fn traffic_resumes_after_all_keys_were_erased() {
    let mut rig = Rig::connected(Setup::default());
    let old = rig.seal(A, &packets(A, 1));
    rig.wait(Duration::from_secs(541));
    rig.deliver(B, &old);
    assert_eq!(rig.drops(B), [(DropReason::UnknownIndex, 1)]);
    rig.assert_carries(B, &packets(B, 5));
}

#[test]
fn replies_follow_a_roaming_peer_first_by_socket_and_then_by_port() {
    for (outer, elsewhere) in [
        (Family::V4, "198.51.100.7:9"),
        (Family::V6, "[2001:db8:7::7]:9"),
    ] {
        let mut rig = Rig::connected(Setup {
            outer,
            ..Setup::default()
        });
        let elsewhere: SocketAddr = elsewhere.parse().unwrap();
        let mut moved = rig.seal(A, &packets(A, 1)).remove(0);
        moved.from = elsewhere;
        let (site, now) = (&mut rig.sites[B], rig.now);
        let home = site.endpoint();
        site.arrive_on_wan(now, &moved);
        site.poll_until_idle(now);

        // A path to the old endpoint may be on its way, and the control thread has yet to run.
        let outdated = site.path(TUNNEL, home);
        site.handle.set_path(PeerRef::new(TUNNEL, PEER), *outdated);
        site.arrive_on_lan(TUNNEL, &small(B, Family::V4).bytes());
        site.poll_until_idle(now);
        let roamed = Endpoint::new(elsewhere, Some(site.address));
        assert_eq!(site.ports().udp[0].1, roamed);
        assert_eq!(site.work(now).len(), 1);

        assert_eq!(rig.seal(B, &packets(B, 1))[0].to, elsewhere);
        assert_eq!(rig.counters(B).fast.encrypted, 1);
    }
}

#[test]
fn neither_a_replay_nor_a_forgery_moves_the_endpoint() {
    let mut rig = Rig::connected(Setup::default());
    let mut datagrams = rig.seal(A, &packets(A, 2));
    rig.deliver(B, &datagrams[..1]);
    datagrams[1].payload[20] ^= 1;
    for datagram in &mut datagrams {
        datagram.from.set_port(9);
    }
    rig.deliver(B, &datagrams);
    assert_eq!(
        rig.drops(B),
        [(DropReason::BadTag, 1), (DropReason::Replay, 1)]
    );
    rig.assert_carries(B, &packets(B, 1));
}

fn two_tunnels(setup: Setup) -> Rig {
    Rig::connected(Setup {
        tunnels: 2,
        ..setup
    })
}

/// Packets for both tunnels in turn arrive at A.
fn interleave(rig: &mut Rig, count: usize) -> Vec<Packet> {
    let send = |number: usize| {
        let tunnel = TunnelId(number as u16 % 2);
        let packet = packet(A, tunnel, Family::V4, 200, number);
        rig.sites[A].arrive_on_lan(tunnel, &packet.bytes());
        packet
    };
    (0..count).map(send).collect()
}

#[test]
fn two_tunnels_share_ports_but_neither_keys_nor_counters() {
    let mut rig = two_tunnels(Setup::default().all_worker_counts()[1]);
    let sent = interleave(&mut rig, 301);
    rig.settle();
    rig.assert_arrived(B, &sent, 2);

    let mut astray = rig.seal(A, &packets(A, 1));
    astray[0].to = rig.sites[B].socket(SECOND);
    rig.deliver(B, &astray);
    let tunnels = rig.sites[B].status(rig.now).tunnels;
    let seen = |id: usize| {
        (
            tunnels[id].fast.decrypted,
            tunnels[id].drops(DropReason::UnknownIndex),
        )
    };
    assert_eq!([seen(0), seen(1)], [(152, 0), (151, 1)]);
}

#[test]
fn removing_a_tunnel_under_load_spares_the_other() {
    for setup in Setup::default().all_designs() {
        for side in [A, B] {
            let mut rig = two_tunnels(setup);
            let sent = interleave(&mut rig, 1000);
            if side == B {
                for datagram in rig.sites[A].work(rig.now) {
                    rig.sites[B].arrive_on_wan(rig.now, &datagram);
                }
            }
            (0..3).for_each(|_| _ = rig.sites[side].poll(rig.now));
            rig.sites[side].handle.send(Update::RemoveTunnel(SECOND));
            // The removed tunnel's timers go on, and so do its commands.
            rig.wait(Duration::from_secs(20));

            let kept = |packet: &Packet| packet.to == sent[0].to;
            let (first, second): (Vec<_>, Vec<_>) =
                rig.sites[B].take_lan().into_iter().partition(kept);
            let expected = sent.iter().step_by(2).map(|packet| packet.after_hops(2));
            assert!(first.into_iter().eq(expected));
            assert!(second.len() <= 3 * BATCH);
            let removed = &rig.sites[side].status(rig.now).tunnels[1];
            assert_eq!(removed.kernel, Directions::default());
            rig.assert_carries(B, &packets(B, 5));
        }
    }
}

#[test]
fn the_keepalive_for_a_new_source_leaves_before_a_packet_brings_the_old_one_back() {
    let mut rig = Rig::connected(Setup::default());
    let to_old_source = rig.seal(A, &packets(A, 1)).remove(0);
    let (site, now) = (&mut rig.sites[B], rig.now);
    let without_source = site.endpoint().without_local();
    site.tunnels[0].forget_source(PEER);
    // No path follows, so the socket shows which source the lane has chosen.
    while let Some(action) = site.tunnels[0].poll_action() {
        if let Action::Command { peer, command } = action {
            site.handle.command(PeerRef::new(TUNNEL, peer), command);
        }
    }
    site.arrive_on_wan(now, &to_old_source);
    site.poll_until_idle(now);
    let endpoints = Vec::from_iter(site.ports().udp.iter().map(|it| it.1));
    assert_eq!(endpoints, [without_source]);
}
