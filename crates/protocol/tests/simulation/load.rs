//! The handshake queue, cookies and rate limits.

use std::net::SocketAddr;

use tightwire_protocol::Endpoint;

use crate::sim::Kind::{Cookie, Initiation, Response};
use crate::sim::*;

/// Queues `count` initiations from a third address, in which only mac1 is valid.
fn flood(sim: &mut Sim, side: usize, count: usize) {
    let mut message = [9; 148];
    message[..4].copy_from_slice(&[1, 0, 0, 0]);
    repair_mac1(&mut message, public_key(side));
    let from = Endpoint::new(address("198.51.100.1:9"), None);
    sim.control(side, |tunnel, now| {
        (0..count).for_each(|_| tunnel.handle_datagram(now, from, &message));
    });
    sim.run_until(sim.millis());
    sim.wire.retain(|sent| sent.to != from);
}

fn stay_loaded_until(sim: &mut Sim, side: usize, end: u64) {
    while sim.millis() < end {
        flood(sim, side, 512);
        sim.run_until(end.min(sim.millis() + 900));
    }
    flood(sim, side, 512);
}

fn has_mac2(sent: &Sent) -> bool {
    !sent.bytes.ends_with(&[0; 16])
}

/// Returns a loaded B, and the initiation from A that it accepted because of its cookie.
fn admitted_by_cookie() -> (Sim, Vec<u8>) {
    let mut sim = Sim::new();
    sim.send(A);
    stay_loaded_until(&mut sim, B, 6_000);
    let initiation = sim.sent(A, Initiation).remove(1).bytes;
    (sim, initiation)
}

#[test]
fn load_begins_at_512_waiting_and_one_source_gets_half_the_queue() {
    for (count, cookies, overflow) in [(511, 0, 0), (512, 512, 0), (2_060, 2_053, 7)] {
        let mut sim = Sim::new();
        flood(&mut sim, B, count);
        assert_eq!(sim.counter(B, "cookies_sent"), cookies);
        assert_eq!(sim.counter(B, "handshake_queue_full"), overflow);
    }
}

#[test]
fn load_lingers_for_one_second() {
    for (arrival, answer) in [(999, Cookie), (1_000, Response)] {
        let mut sim = Sim::new();
        flood(&mut sim, B, 512);
        sim.run_until(arrival - 10);
        sim.send(A);
        sim.run_until(arrival);
        assert_eq!(sim.times(B, answer), [arrival]);
    }
}

#[test]
fn many_handshakes_over_time_are_no_load() {
    let mut sim = Sim::new();
    (0..10).for_each(|_| flood(&mut sim, B, 100));
    sim.stream_until(&[A], 5_000, 15_000_000);
    assert!(sim.counter(B, "completed") > 110);
    assert_eq!(sim.counter(B, "cookies_sent"), 0);
}

#[test]
fn the_budget_bounds_the_work_of_one_call() {
    let mut sim = Sim::new();
    sim.send(A);
    sim.run_until(0);
    let (from, initiation) = (Endpoint::new(addr(A), None), &sim.wire[0].bytes);
    let tunnel = &mut sim.nodes[B].tunnel;
    (0..5).for_each(|_| tunnel.handle_datagram(at(0), from, initiation));
    assert!(tunnel.process_handshakes(at(0), 3));
    assert_eq!(counter(tunnel, "old_timestamp"), 2);
    assert!(!tunnel.process_handshakes(at(0), 2));
}

#[test]
fn an_initiator_gets_a_cookie_and_uses_it_at_the_normal_retransmission() {
    let (sim, _) = admitted_by_cookie();
    let [first, second] = &sim.sent(A, Initiation)[..] else {
        panic!("expected two initiations");
    };
    assert!(!has_mac2(first) && has_mac2(second));
    assert_within(second.millis, 5_000..=5_333);
    assert_eq!(sim.sent(B, Cookie)[0].tos, 0);
    assert_eq!(sim.counter(A, "cookies_received"), 1);
    sim.assert_nothing_lost();
}

#[test]
fn a_responder_gets_a_cookie_too() {
    let mut sim = Sim::new();
    sim.send(A);
    stay_loaded_until(&mut sim, A, 6_000);
    let with_mac2: Vec<_> = sim.sent(B, Response).iter().map(has_mac2).collect();
    assert_eq!(with_mac2, [false, true]);
    sim.assert_nothing_lost();
}

#[test]
fn a_cookie_is_good_for_one_address_and_port() {
    let (mut sim, initiation) = admitted_by_cookie();
    let other_port = SocketAddr::new(addr(A).ip(), 1);
    let other_address = SocketAddr::new(address("192.0.2.9:0").ip(), addr(A).port());
    for (from, cookies) in [(addr(A), 0), (other_port, 1), (other_address, 1)] {
        sim.wire.clear();
        sim.inject(B, from, &initiation);
        assert_eq!(sim.sent(B, Cookie).len(), cookies);
    }
}

#[test]
fn the_cookie_secret_is_replaced_after_120_s() {
    let (mut sim, initiation) = admitted_by_cookie();
    for (millis, cookies) in [(119_999, 0), (120_000, 1)] {
        sim.run_until(millis);
        flood(&mut sim, B, 512);
        sim.wire.clear();
        sim.inject(B, addr(A), &initiation);
        assert_eq!(sim.sent(B, Cookie).len(), cookies);
    }
}

#[test]
fn a_cookie_is_kept_for_115_s() {
    let mut sim = Sim::new();
    flood(&mut sim, B, 512);
    sim.lose(|sent| sent.kind == Response);
    sim.stream_until(&[A], 1_000, 130_000);
    let initiations = sim.sent(A, Initiation);
    assert!(initiations.len() > 23);
    for sent in &initiations {
        assert_eq!(has_mac2(sent), (20..115_020).contains(&sent.millis));
    }
}

#[test]
fn a_cookie_reply_counts_once_and_moves_neither_endpoint_nor_timer() {
    let mut sim = Sim::new();
    flood(&mut sim, B, 512);
    sim.lose(|sent| sent.kind == Cookie);
    sim.send(A);
    sim.run_until(1_000);
    let reply = sim.sent(B, Cookie).remove(0).bytes;
    let mut forged = reply.clone();
    forged[40] ^= 1;

    let deadline = sim.nodes[A].tunnel.poll_timeout();
    for (message, accepted, refused) in [(&forged, 0, 1), (&reply, 1, 1), (&reply, 1, 2)] {
        sim.inject(A, address("198.51.100.1:9"), message);
        assert_eq!(sim.counter(A, "cookies_received"), accepted);
        assert_eq!(sim.counter(A, "bad_cookie_reply"), refused);
    }
    assert_eq!(sim.endpoint(A).remote(), addr(B));
    assert_eq!(sim.nodes[A].tunnel.poll_timeout(), deadline);
}

#[test]
fn a_source_is_limited_only_under_load() {
    let (mut sim, initiation) = admitted_by_cookie();
    (0..20).for_each(|_| sim.inject(B, addr(A), &initiation));
    assert_eq!(sim.counter(B, "rate_limited"), 15);

    sim.run_until(8_000);
    (0..20).for_each(|_| sim.inject(B, addr(A), &initiation));
    assert_eq!(sim.counter(B, "rate_limited"), 15);
    assert_eq!(sim.counter(B, "old_timestamp"), 25);
}
