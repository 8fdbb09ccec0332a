//! Peers migrate while packets flow, and the lanes poll in any order.

use std::collections::HashMap;
use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tightwire_dataplane::{DropReason, Ingress, Lanes, PeerRef, Target, Threads, TunnelId, Update};
use tightwire_engine_rig::*;
use tightwire_protocol::{Command, Instant};

const LANES: usize = 4;
const TUNNELS: u16 = 3;
const STEPS: usize = 6000;

fn peer(tunnel: u16) -> PeerRef {
    let (tunnel, peer) = (TunnelId(tunnel), PEER);
    PeerRef { tunnel, peer }
}

fn rig(queues: usize, split_umems: bool) -> Rig {
    let setup = Setup {
        tunnels: TUNNELS,
        split_umems,
        ..Setup::default()
    };
    Rig::connected(setup.with(Threads::auto(LANES), queues))
}

/// Lets one thread or NIC take a step.
fn step(site: &mut Gateway, now: Instant, random: &mut StdRng) {
    let lane = random.random_range(0..LANES);
    match random.random_range(0..10) {
        0 => {
            let moves = (0..TUNNELS).map(|it| (peer(it), random.random_range(0..2 * LANES)));
            let moves: Vec<_> = moves.filter(|&(_, lane)| lane < LANES).collect();
            site.handle.move_peers(&moves);
        }
        1 => _ = site.control(now),
        2..4 => site.drain_queue(lane),
        _ => _ = site.lanes[lane].poll(now),
    }
}

/// A flow is a source port, and its packets begin with their numbers.
fn numbered(mut packet: Packet, flow: usize, number: u32) -> Packet {
    packet.from.set_port(flow as u16);
    packet.payload[..4].copy_from_slice(&number.to_le_bytes());
    packet
}

#[track_caller]
fn assert_whole_flows(arrived: &[Packet], sent: &HashMap<usize, u32>) {
    let mut seen = HashMap::new();
    for packet in arrived {
        let next: &mut u32 = seen.entry(usize::from(packet.from.port())).or_default();
        assert_eq!(packet.payload[..4], next.to_le_bytes(), "{}", packet.from);
        *next += 1;
    }
    assert_eq!(seen, *sent);
}

/// Sends flows from A, which moves its peers all the while, as B does. `route` gives the tunnel
/// and the packet for a flow. Returns each flow's length.
fn storm(
    rig: &mut Rig,
    queues: usize,
    seed: u64,
    route: impl Fn(usize) -> (TunnelId, Packet),
) -> HashMap<usize, u32> {
    let mut random = StdRng::seed_from_u64(seed);
    let (mut sent, mut counters) = (HashMap::new(), HashMap::new());
    let now = rig.now;
    // The second half lets the packets run out.
    for round in 0..2 * STEPS {
        if round < STEPS && random.random_ratio(1, 20) {
            let flow = random.random_range(1..13);
            let (tunnel, packet) = route(flow);
            for _ in 0..random.random_range(1..40) {
                let next = sent.entry(flow).or_default();
                let (bytes, ingress) = (
                    numbered(packet.clone(), flow, *next).bytes(),
                    Ingress::PortPlain { virtual_nic: false },
                );
                rig.sites[A].arrive_at(flow % queues, LAN, tunnel, ingress, &bytes);
                *next += 1;
            }
        }
        for side in [A, B] {
            step(&mut rig.sites[side], now, &mut random);
            for datagram in rig.sites[side].take_wan() {
                let last = counters.insert((side, datagram.to.port()), datagram.counter());
                assert!(last < Some(datagram.counter()), "seed {seed}");
                let (tunnel, ingress) = (
                    datagram.to.port() - FIRST_PORT,
                    Ingress::PortSealed { device: 0 },
                );
                let lane = usize::from(tunnel) % queues;
                rig.sites[1 - side].arrive_at(
                    lane,
                    WAN,
                    TunnelId(tunnel),
                    ingress,
                    &datagram.bytes(),
                );
            }
        }
    }
    for site in &mut rig.sites {
        assert!(site.handle.moves() > 50 && site.frames_in_flight() == 0);
        for counters in site.status(now).tunnels {
            assert!(
                DropReason::ALL
                    .iter()
                    .all(|&reason| counters.drops(reason) == 0),
                "{counters:?}"
            );
        }
    }
    sent
}

#[test]
fn no_packet_is_lost_or_overtaken() {
    for seed in 0..12 {
        let queues = [1, 2, LANES][seed as usize % 3];
        let mut rig = rig(queues, seed % 2 == 0);
        let sent = storm(&mut rig, queues, seed, |flow| {
            let tunnel = TunnelId(flow as u16 % TUNNELS);
            (tunnel, packet(A, tunnel, Family::V4, 60, 0))
        });
        assert_whole_flows(&rig.sites[B].take_lan(), &sent);
    }
}

#[test]
fn no_packet_that_a_hub_relays_to_a_peer_on_another_lane_is_lost_or_overtaken() {
    for seed in 0..6 {
        let queues = [1, 2, LANES][seed as usize % 3];
        let mut rig = rig(queues, false);
        // Both ends allow this address in both tunnels, so it can go out by one and return by the
        // other. B routes it into the second, and A to its host.
        let mut there_and_back = packet(A, TUNNEL, Family::V4, 60, 0);
        there_and_back.from.set_ip(ANYWHERE);
        there_and_back.to.set_ip(ANYWHERE);
        let (id, mtu) = (TunnelId(1), MTU as u16);
        let host = Target::NextHop(rig.sites[A].hop(Family::V4, 1500));
        for (side, target) in [(A, host), (B, Target::Tunnel { id, mtu })] {
            rig.sites[side].route(1500, |routing| {
                routing.forwarding.rp_filter = false;
                routing.routes.push((ANYWHERE.into(), target));
            });
        }
        let sent = storm(&mut rig, queues, seed, |_| (TUNNEL, there_and_back.clone()));
        assert_whole_flows(&rig.sites[A].take_lan(), &sent);
    }
}

#[test]
fn a_peer_takes_along_its_waiting_packets_and_gets_its_commands() {
    let mut rig = Rig::new(Setup::default().with(Threads::auto(2), 1));
    let staged = packets(A, 5);
    let initiation = rig.seal(A, &staged);
    rig.sites[B].arrive_on_wan(rig.now, &initiation[0]);
    let response = rig.sites[B].work(rig.now);
    assert!(rig.sites[A].handle.move_peers(&[(peer(0), 1)]));
    assert!(!rig.sites[A].handle.move_peers(&[(peer(0), 0)]));
    // The session is sent to the new lane before the old one has released the peer.
    rig.deliver(A, &response);
    rig.assert_arrived(B, &staged, 2);
    assert_eq!(rig.sites[A].handle.work()[1].packets, 0);
    rig.assert_carries(A, &packets(A, 7));
    assert_eq!(rig.sites[A].handle.work()[1].packets, 7);
}

#[test]
fn a_stalled_link_delays_a_move_only_briefly() {
    let mut rig = rig(LANES, false);
    let (site, sent) = (&mut rig.sites[A], packets(A, 2));
    site.arrive_on_lan(TUNNEL, &sent[0].bytes());
    site.poll_until_idle(rig.now);
    site.handle.move_peers(&[(peer(0), 3)]);
    site.arrive_on_lan(TUNNEL, &sent[1].bytes());
    for (millis, held) in [(0, 1), (9, 1), (10, 0)] {
        while site.poll(rig.now + Duration::from_millis(millis)) {}
        assert_eq!(site.frames_in_flight(), held);
    }
}

#[test]
fn removing_a_tunnel_or_exchanging_nics_waits_for_a_move() {
    let mut rig = rig(2, false);
    let site = &mut rig.sites[A];
    site.handle.move_peers(&[(peer(0), 2), (peer(1), 3)]);
    site.handle
        .command(PeerRef::new(TunnelId(1), PEER), Command::EraseKeys);
    site.handle.send(Update::RemoveTunnel(TunnelId(1)));
    site.handle.exchange_nics();
    rig.settle();
    rig.sites[A].arrive_on_tun(&packets(A, 1)[0].bytes());
    rig.settle();
    rig.assert_arrived(B, &packets(A, 1), 1);
    assert_eq!(rig.sites[A].handle.work()[2].packets, 1);
}

/// B's first lane has the queue, and the second one the peer. The third lane is slow, so that every
/// grace period that `disturb` begins is still under way when A's first packets arrive.
fn assert_new_session_loses_nothing(disturb: impl Fn(&mut Gateway, Instant)) {
    let setup = Setup {
        tunnels: TUNNELS,
        ..Setup::default()
    };
    let mut rig = Rig::new(setup.with(Threads::auto(3), 1));
    let (now, sent) = (rig.now, packets(A, 5));
    assert!(rig.sites[B].handle.move_peers(&[(peer(0), 1)]));
    rig.settle();
    let initiation = rig.seal(A, &sent);
    disturb(&mut rig.sites[B], now);
    rig.sites[B].arrive_on_wan(now, &initiation[0]);
    rig.sites[B].control(now);
    let response = rig.sites[B].take_wan();
    rig.sites[A].arrive_on_wan(now, &response[0]);
    for datagram in rig.sites[A].work(now) {
        rig.sites[B].arrive_on_wan(now, &datagram);
    }
    for lane in [0, 1].repeat(5) {
        rig.sites[B].lanes[lane].poll(now);
    }
    rig.settle();
    assert_eq!(rig.drops(B), []);
    let counters = rig.counters(B);
    assert_eq!(counters.fast.decrypted + counters.kernel.decrypted, 5);
}

fn remove_another_peer(site: &mut Gateway, now: Instant) {
    site.handle.remove_peer(peer(2), Vec::new());
    site.control(now);
}

#[test]
fn a_new_session_loses_nothing_while_one_peer_moves_and_another_is_removed() {
    for moving in [peer(1), peer(0)] {
        assert_new_session_loses_nothing(|site, now| {
            assert!(site.handle.move_peers(&[(moving, 2)]));
            remove_another_peer(site, now);
        });
        assert_new_session_loses_nothing(|site, now| {
            remove_another_peer(site, now);
            site.handle.move_peers(&[(moving, 2)]);
        });
    }
}

#[test]
fn a_new_session_loses_nothing_while_a_tunnel_is_removed_or_nics_are_exchanged() {
    assert_new_session_loses_nothing(|site, _| site.handle.exchange_nics());
    let changes: [fn(&Lanes); 2] = [
        |lanes| lanes.send(Update::RemoveTunnel(TunnelId(2))),
        Lanes::exchange_nics,
    ];
    for change in changes {
        assert_new_session_loses_nothing(|site, _| {
            assert!(site.handle.move_peers(&[(peer(1), 2)]));
            change(&site.handle);
        });
    }
}
