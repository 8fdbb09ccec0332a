//! When keypairs are replaced, and that no packet is lost meanwhile.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tightwire_protocol::Refusal;
use tightwire_protocol::data::Header;

use crate::sim::Kind::{Data, Initiation, Keepalive, Response};
use crate::sim::*;

fn receivers(sim: &Sim, side: usize) -> Vec<u32> {
    let receiver = |sent: &Sent| Header::parse(&sent.bytes).unwrap().receiver;
    sim.sent(side, Data).iter().map(receiver).collect()
}

/// Sends one packet, and returns it instead of delivering it.
fn hold_back(sim: &mut Sim, side: usize) -> Vec<u8> {
    sim.lose(|_| true);
    sim.send(side);
    sim.heal();
    sim.wire.pop().unwrap().bytes
}

#[test]
fn only_the_initiator_rekeys_and_when_it_sends_after_120_s() {
    let mut sim = Sim::connected();
    sim.stream_until(&[A, B], 10, 300_000);
    sim.run_until(301_000);
    assert_eq!(sim.times(A, Initiation), [120_020, 240_040]);
    assert_eq!(sim.times(B, Initiation), [0; 0]);
    assert_eq!([A, B].map(|side| sim.nodes[side].staged), [1, 0]);
    assert!(sim.nodes[A].events < 10, "events must not follow packets");
    sim.assert_nothing_lost();
}

#[test]
fn an_initiator_that_receives_after_165_s_rekeys() {
    let mut sim = Sim::connected();
    for millis in [165_009, 165_010] {
        sim.run_until(millis);
        sim.send(B);
    }
    sim.run_until(166_000);
    assert_eq!(sim.times(A, Initiation), [165_020]);
}

#[test]
fn one_way_traffic_never_waits_for_a_key() {
    for side in [A, B] {
        let mut sim = Sim::connected();
        sim.stream_until(&[side], 250, 1_000_000);
        assert_eq!([A, B].map(|side| sim.nodes[side].staged), [1, 0]);
        assert_within(sim.counter(A, "completed"), 8..=9);
        sim.assert_nothing_lost();
    }
}

#[test]
fn an_idle_tunnel_does_not_rekey_and_either_side_revives_it() {
    for side in [A, B] {
        let mut sim = Sim::connected();
        sim.run_until(400_000);
        assert!(sim.wire.is_empty());
        sim.send(side);
        sim.run_until(400_030);
        sim.assert_nothing_lost();
    }
}

#[test]
fn a_responder_sends_with_the_new_pair_only_once_it_is_confirmed() {
    let mut sim = Sim::connected();
    sim.send(B);
    sim.run_until(130_000);
    sim.lose(|sent| sent.kind == Keepalive);
    sim.send(A);
    for (millis, side) in [(131_000, B), (132_000, A), (133_000, B)] {
        sim.run_until(millis);
        sim.send(side);
    }
    sim.run_until(134_000);
    let [old, unconfirmed, confirmed] = receivers(&sim, B)[..] else {
        panic!("expected three packets");
    };
    assert_eq!(unconfirmed, old);
    assert_ne!(confirmed, old);
    sim.assert_nothing_lost();
}

#[test]
fn confirmation_releases_the_responders_packets_without_another_handshake() {
    let mut sim = Sim::new();
    sim.send(A);
    sim.run_until(15);
    sim.send(B);
    sim.run_until(60_000);
    assert_eq!(sim.times(B, Data), [30]);
    assert_eq!(sim.times(B, Initiation), [0; 0]);
}

#[test]
fn a_responder_whose_pair_stays_unconfirmed_initiates_after_5_s() {
    let mut sim = Sim::new();
    sim.lose(|sent| sent.side == A && sent.kind == Data);
    sim.send(A);
    sim.run_until(1_000);
    sim.send(B);
    sim.run_until(6_000);
    assert_within(sim.times(B, Initiation)[0], 5_010..=5_343);
    assert_eq!(sim.nodes[A].delivered, [0]);
}

#[test]
fn the_previous_pair_still_receives_until_the_next_handshake() {
    let mut sim = Sim::connected();
    let (first, second) = (hold_back(&mut sim, A), hold_back(&mut sim, A));
    // The missing answer triggers a new handshake.
    sim.run_until(50_000);
    assert_eq!(sim.counter(B, "completed"), 2);
    sim.inject(B, addr(A), &first);
    assert_eq!(sim.nodes[B].delivered, [0, 1]);

    sim.send(A);
    sim.run_until(71_000);
    sim.lose(|sent| sent.side == B);
    sim.send(A);
    sim.run_until(87_000);
    assert_eq!(sim.times(B, Response).len(), 2);
    sim.inject(B, addr(A), &second);
    assert_eq!(sim.nodes[B].refusals, [Refusal::UnknownIndex]);
}

#[test]
fn a_pair_is_refused_in_both_directions_after_180_s() {
    let mut sim = Sim::connected();
    sim.run_until(110_000);
    let late = [A, A, B, B].map(|side| hold_back(&mut sim, side));
    sim.lose(|_| true);
    // B's keypair dates from 10 ms, and A's from 20 ms.
    for (millis, side, message) in [
        (180_009, B, &late[0]),
        (180_010, B, &late[1]),
        (180_019, A, &late[2]),
        (180_020, A, &late[3]),
    ] {
        sim.run_until(millis);
        sim.inject(side, addr(1 - side), message);
        sim.send(side);
    }
    assert_eq!(sim.nodes[B].delivered, [0, 1]);
    assert_eq!(sim.nodes[A].delivered, [0]);
    assert!(sim.nodes.iter().all(|n| n.refusals == [Refusal::Expired]));
    assert_eq!(sim.times(B, Data), [180_009]);
}

#[test]
fn an_initiator_stops_sending_before_its_packets_could_arrive_expired() {
    let mut sim = Sim::connected();
    sim.latency = ms(400);
    sim.lose(|sent| sent.kind == Initiation);
    sim.stream_until(&[A], 100, 182_000);
    assert_eq!(sim.times(A, Data).last(), Some(&170_000));
    assert_eq!(sim.nodes[B].refusals, []);
}

#[test]
fn replayed_data_is_refused() {
    let mut sim = Sim::connected();
    let message = hold_back(&mut sim, A);
    sim.inject(B, addr(A), &message);
    sim.inject(B, addr(A), &message);
    assert_eq!(sim.nodes[B].delivered, [0, 1]);
    assert_eq!(sim.nodes[B].refusals, [Refusal::Replay]);
}

#[test]
fn a_request_that_crosses_the_response_starts_no_second_handshake() {
    let mut sim = Sim::new();
    sim.nodes[A].channel_delay = ms(40);
    sim.latency = ms(480);
    // The second request for a handshake leaves at 1 s, and arrives just after the response.
    sim.stream_until(&[A], 10, 20_000);
    assert_eq!(sim.times(A, Initiation), [80]);
}

/// Both sides start at about the same time, and then both rekey at about the same time.
#[test]
fn crossing_handshakes_neither_stall_nor_lose_a_packet() {
    let mut rng = StdRng::seed_from_u64(1);
    let mut crossed_rekeys = 0;
    for seed in 0..150 {
        let mut sim = Sim::with(seed, |_, _| {});
        let latency = rng.random_range(1..40);
        sim.latency = ms(latency);
        for node in &mut sim.nodes {
            node.channel_delay = ms(rng.random_range(0..20));
        }
        sim.send(A);
        sim.run_until(rng.random_range(0..=latency));
        sim.send(B);
        sim.run_until(300);
        sim.assert_nothing_lost();

        for round in 1..=4 {
            let rekey = round * 120_400;
            sim.stream_until(&[A, B], 4_000, rekey - 5_000);
            // One side may get ahead, and then rekeys alone.
            sim.run_until(rekey);
            let (first, lead) = (rng.random_range(A..=B), rng.random_range(0..2 * latency));
            sim.wire.clear();
            sim.stream_until(&[first], 2, rekey + lead);
            sim.stream_until(&[A, B], 2, rekey + 300);
            let initiated = [A, B].map(|side| sim.times(side, Initiation).len());
            assert!(
                matches!(initiated, [0, 1] | [1, 0] | [1, 1]),
                "{initiated:?}"
            );
            crossed_rekeys += usize::from(initiated == [1, 1]);
        }
        sim.run_until(sim.millis() + 1_000);
        sim.assert_nothing_lost();
        assert_eq!([A, B].map(|side| sim.nodes[side].staged), [1, 1]);

        sim.run_until(2_000_000);
        assert!(sim.nodes.iter().all(|node| node.indices.is_empty()));
    }
    assert!(crossed_rekeys > 100, "only {crossed_rekeys} rekeys crossed");
}

#[test]
fn lost_handshake_messages_cost_no_packet() {
    for seed in 0..10 {
        let mut sim = Sim::connected();
        let mut rng = StdRng::seed_from_u64(seed);
        sim.nodes[A].channel_delay = ms(rng.random_range(0..50));
        sim.nodes[B].channel_delay = ms(rng.random_range(0..50));
        sim.lose(move |sent| sent.kind != Data && rng.random_bool(0.2));
        sim.stream_until(&[A, B], 200, 700_000);
        assert_eq!([A, B].map(|side| sim.nodes[side].staged), [1, 0]);
        sim.assert_nothing_lost();
    }
}
