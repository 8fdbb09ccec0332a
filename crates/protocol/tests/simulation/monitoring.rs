//! What the operator is told: refusals, silence, loss and round-trip time.

use std::net::SocketAddr;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tightwire_protocol::HandshakeFault::{self, *};
use tightwire_protocol::limits::MAX_REFUSALS;
use tightwire_protocol::{MessageCounts, Notice, PeerHealth, PresharedKey, ProbeError, PublicKey};

use crate::sim::Kind::{Data, Initiation, Keepalive, Response};
use crate::sim::*;

fn notices(sim: &mut Sim, side: usize) -> Vec<Notice> {
    std::iter::from_fn(|| sim.nodes[side].tunnel.poll_notice()).collect()
}

fn refused(sim: &Sim, side: usize) -> Vec<(HandshakeFault, SocketAddr, Option<PublicKey>)> {
    let all = sim.nodes[side].tunnel.refused_handshakes(sim.now);
    all.map(|it| (it.fault, it.from, it.public_key)).collect()
}

fn health(sim: &Sim, side: usize) -> PeerHealth {
    sim.nodes[side].tunnel.peer_health(sim.now, PEER).unwrap()
}

fn round_trip_millis(sim: &Sim, side: usize) -> Option<u128> {
    Some(health(sim, side).round_trip?.time.as_millis())
}

fn with_different_preshared_keys() -> Sim {
    Sim::with(0, |of_b, _| {
        of_b.preshared_key = Some(PresharedKey::from_bytes([9; 32]));
    })
}

#[test]
fn a_refused_caller_is_announced_every_ten_minutes_and_forgotten_after_fifteen() {
    let mut sim = Sim::with(0, |_, of_a| of_a.public_key = public_key(5));
    let mut announced = 0;
    for minute in 1..=15 {
        sim.stream_until(&[A], 1000, minute * 60_000);
        announced += notices(&mut sim, B).len();
    }
    assert_eq!(announced, 2);
    assert_eq!(
        refused(&sim, B),
        [(UnknownKey, addr(A), Some(public_key(A)))]
    );
    sim.run_until(32 * 60_000);
    assert_eq!(refused(&sim, B), []);
}

#[test]
fn both_ends_notice_different_preshared_keys_until_they_agree() {
    let mut sim = with_different_preshared_keys();
    sim.stream_until(&[A], 1000, 9_000);
    assert_eq!(refused(&sim, B), []);
    sim.stream_until(&[A], 1000, 12_000);
    assert_eq!(
        refused(&sim, A),
        [(WrongPresharedKey, addr(B), Some(public_key(B)))]
    );
    assert_eq!(
        refused(&sim, B),
        [(Unconfirmed, addr(A), Some(public_key(A)))]
    );

    sim.control(A, |tunnel, _| tunnel.set_preshared_key(PEER, None));
    sim.run_until(20_000);
    assert_eq!([refused(&sim, A), refused(&sim, B)], [[], []]);
}

#[test]
fn an_older_initiation_is_a_fault_and_a_duplicate_is_not() {
    let mut sim = Sim::new();
    sim.stream_until(&[A], 1000, 130_000);
    let [first, second] = &sim.sent(A, Initiation)[..] else {
        panic!("one rekey was due");
    };
    sim.inject(B, addr(A), &second.bytes);
    assert_eq!(refused(&sim, B), []);
    sim.inject(B, addr(A), &first.bytes);
    assert_eq!(
        refused(&sim, B),
        [(OldTimestamp, addr(A), Some(public_key(A)))]
    );
}

#[test]
fn a_flood_fills_only_its_own_lists() {
    let mut sim = with_different_preshared_keys();
    sim.stream_until(&[A], 1000, 12_000);
    let mut junk = sim.sent(A, Initiation).remove(0).bytes;
    for port in 1..=1000 {
        junk[50] = junk[50].wrapping_add(1);
        junk[51] = 1 + (port % 2) as u8;
        if port % 10 == 0 {
            repair_mac1(&mut junk, public_key(B));
        }
        sim.inject(B, SocketAddr::new(addr(A).ip(), port), &junk);
    }
    let count = |fault| refused(&sim, B).iter().filter(|it| it.0 == fault).count();
    let counts = [WrongKeyForUs, Undecryptable, Unconfirmed].map(count);
    assert_eq!(counts, [MAX_REFUSALS, MAX_REFUSALS, 1]);
    assert_eq!(notices(&mut sim, B).len(), 2 * MAX_REFUSALS + 1);
}

#[test]
fn silence_is_announced_once_and_is_a_finding_only_while_there_is_traffic() {
    let mut sim = Sim::connected();
    sim.lose(|_| true);
    sim.stream_until(&[A], 1000, 59_000);
    assert_eq!(notices(&mut sim, A), []);
    sim.stream_until(&[A], 1000, 400_000);
    assert_eq!(notices(&mut sim, A), [Notice::Silent(PEER)]);
    assert!(health(&sim, A).silent_since < Some(at(62_000)));
    assert!(health(&sim, A).silent_since.is_some());

    sim.run_until(2_000_000);
    assert_eq!(health(&sim, A).silent_since, None);
    sim.heal();
    sim.stream_until(&[A], 1000, 2_001_000);
    assert_eq!(notices(&mut sim, A), [Notice::Back(PEER)]);
    assert_eq!(notices(&mut sim, B), []);
}

#[test]
fn a_probe_does_not_make_an_idle_peer_silent() {
    for mut sim in [Sim::new(), Sim::connected()] {
        sim.lose(|_| true);
        sim.run_until(40_000);
        sim.control(A, |tunnel, now| _ = tunnel.probe(now, PEER).unwrap());
        sim.run_until(80_000);
        assert_eq!(notices(&mut sim, A), []);
        assert_eq!(health(&sim, A).silent_since, None);

        sim.stream_until(&[A], 1000, 100_000);
        assert_eq!(notices(&mut sim, A), [Notice::Silent(PEER)]);
        assert!(health(&sim, A).silent_since.is_some());
    }
}

#[test]
fn an_idle_peer_has_no_record() {
    let mut sim = Sim::new();
    assert_eq!(sim.nodes[A].tunnel.active_peers().count(), 0);
    sim.send(A);
    sim.run_until(600_000);
    for side in [A, B] {
        assert_eq!(sim.nodes[side].tunnel.active_peers().count(), 0);
        assert_eq!(notices(&mut sim, side), []);
    }
}

#[test]
fn the_loss_is_counted_across_rekeys_and_the_recent_loss_follows_the_link() {
    let percent = |it: MessageCounts| 100.0 - 100.0 * it.received as f64 / it.expected as f64;
    let (mut sim, mut rng) = (Sim::new(), StdRng::seed_from_u64(1));
    sim.lose(move |sent| sent.side == A && sent.kind == Data && rng.random_bool(0.3));
    sim.stream_until(&[A, B], 20, 300_000);
    let lost = 15_000 - sim.nodes[B].delivered.len() as u64;
    let PeerHealth {
        messages,
        recent_messages,
        ..
    } = health(&sim, B);
    assert_within(messages.expected - messages.received, lost - 20..=lost);
    assert!((percent(recent_messages) - 30.0).abs() < 3.0);
    assert_eq!(percent(health(&sim, A).messages), 0.0);

    sim.heal();
    sim.stream_until(&[A, B], 20, 365_000);
    assert_eq!(percent(health(&sim, B).recent_messages), 0.0);
    sim.run_until(500_000);
    assert_eq!(health(&sim, B).recent_messages, MessageCounts::default());
}

#[test]
fn both_ends_time_a_handshake_unless_its_confirmation_is_lost() {
    let mut sim = Sim::connected();
    assert_eq!([A, B].map(|it| round_trip_millis(&sim, it)), [Some(20); 2]);

    sim.latency = ms(40);
    sim.lose(|sent| sent.kind == Keepalive);
    sim.control(A, |tunnel, now| _ = tunnel.probe(now, PEER).unwrap());
    sim.run_until(33_000);
    sim.stream_until(&[A], 1000, 35_000);
    assert_eq!(sim.counter(B, "completed"), 2);
    assert_eq!(
        [A, B].map(|it| round_trip_millis(&sim, it)),
        [Some(80), Some(20)]
    );
}

#[test]
fn probes_lose_no_packet_even_if_their_responses_are_lost() {
    let mut sim = Sim::connected();
    let mut responses = 0;
    sim.lose(move |sent| {
        responses += u32::from(sent.kind == Response);
        sent.kind == Response && responses % 3 == 0
    });
    for _ in 0..30 {
        sim.control(A, |tunnel, now| {
            assert_eq!(tunnel.probe(now, PEER), Ok(now))
        });
        sim.stream_until(&[A, B], 5, sim.millis() + 200);
    }
    sim.run_until(60_000);
    sim.assert_nothing_lost();
    assert_eq!(sim.counter(A, "initiations_sent"), 32);
}

#[test]
fn a_probe_waits_until_the_peer_accepts_another_initiation() {
    let mut sim = Sim::connected();
    for (millis, outcome) in [
        (30_000, Ok(at(30_000))),
        (30_010, Err(ProbeError::TooSoon)),
        (30_030, Err(ProbeError::TooSoon)),
        (30_100, Ok(at(30_100))),
    ] {
        sim.run_until(millis);
        sim.control(A, |tunnel, now| {
            assert_eq!(tunnel.probe(now, PEER), outcome)
        });
    }
}
