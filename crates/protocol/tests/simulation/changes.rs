//! Keys, keepalives and peers that change while a tunnel runs.

use std::time::Duration;

use crate::sim::Kind::{Initiation, Keepalive, Response};
use crate::sim::*;

#[test]
fn without_a_key_nothing_is_sent_or_answered_and_with_it_waiting_packets_go() {
    let mut sim = Sim::new();
    sim.control(A, |tunnel, now| tunnel.set_private_key(now, None));
    sim.send(A);
    sim.send(B);
    sim.run_until(1_000);
    assert_eq!(sim.nodes[A].tunnel.public_key(), None);
    assert!(sim.sent(A, Initiation).is_empty() && sim.sent(A, Response).is_empty());

    sim.control(A, |tunnel, now| {
        tunnel.set_private_key(now, Some(&private_key(A)))
    });
    sim.run_until(1_100);
    sim.assert_nothing_lost();
}

#[test]
fn a_new_key_ends_the_session() {
    let mut sim = Sim::connected();
    sim.control(A, |tunnel, now| {
        tunnel.set_private_key(now, Some(&private_key(7)))
    });
    sim.run_until(30_001);
    sim.send(A);
    sim.run_until(31_000);
    assert_eq!(sim.nodes[B].delivered, [0]);
    assert_eq!(sim.counter(B, "unknown_peer"), 1);
}

#[test]
fn a_keepalive_is_sent_when_it_is_turned_on_but_not_when_it_is_set_again() {
    let mut sim = Sim::connected();
    let mut set_and_run = |seconds, until| {
        let interval = Some(Duration::from_secs(seconds));
        sim.control(A, |tunnel, now| tunnel.set_keepalive(now, PEER, interval));
        sim.run_until(until);
    };
    set_and_run(25, 40_000);
    set_and_run(25, 60_000);
    set_and_run(0, 110_000);
    assert_eq!(sim.times(A, Keepalive), [30_000, 55_000]);
}

#[test]
fn a_peer_is_lost_after_three_unanswered_initiations_and_until_it_answers() {
    let mut sim = Sim::new();
    let is_lost = |sim: &Sim| sim.nodes[A].tunnel.peer_status(PEER).unwrap().is_lost;
    sim.lose(|_| true);
    sim.send(A);
    sim.run_until(14_900);
    assert_eq!((sim.nodes[A].times_lost, is_lost(&sim)), (0, false));
    sim.run_until(33_000);
    assert_eq!((sim.nodes[A].times_lost, is_lost(&sim)), (2, true));
    sim.heal();
    sim.run_until(40_000);
    assert!(!is_lost(&sim));
}

#[test]
fn a_removed_peer_has_no_timers_and_gets_no_answer() {
    let mut sim = Sim::new();
    sim.lose(|sent| sent.kind == Response);
    sim.send(A);
    sim.run_until(100);
    sim.control(B, |tunnel, _| assert_eq!(tunnel.remove_peer(PEER).len(), 1));
    assert_eq!(sim.nodes[B].tunnel.poll_timeout(), None);
    sim.run_until(6_000);
    assert_eq!(sim.counter(B, "unknown_peer"), 1);
}
