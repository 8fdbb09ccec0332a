//! Roaming, and how the tunnel's and the transport's copies of an endpoint converge.

use std::net::SocketAddr;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tightwire_protocol::Endpoint;

use crate::sim::Kind::{Data, Response};
use crate::sim::*;

fn roamed() -> SocketAddr {
    address("[fe80::1%3]:3000")
}

#[test]
fn data_moves_the_endpoint() {
    let mut sim = Sim::connected();
    sim.nodes[A].address = address("192.0.2.1:1001");
    sim.stream_until(&[A], 1, 30_020);
    sim.send(B);
    sim.run_until(31_000);
    let expected = Endpoint::new(sim.nodes[A].address, Some(addr(B).ip()));
    assert_eq!(sim.endpoint(B), expected);
    assert_eq!(sim.counter(B, "completed"), 1);
    sim.assert_nothing_lost();
}

#[test]
fn an_initiation_tells_a_side_without_an_endpoint_where_its_peer_is() {
    let mut sim = Sim::with(0, |_, a| a.endpoint = None);
    sim.nodes[A].address = roamed();
    sim.send(B);
    sim.send(A);
    sim.run_until(15);
    assert_eq!(sim.endpoint(B).remote(), roamed());
    sim.run_until(100);
    sim.assert_nothing_lost();
}

#[test]
fn a_response_moves_the_endpoint() {
    let mut sim = Sim::new();
    sim.lose(|sent| sent.kind == Response);
    sim.send(A);
    sim.run_until(100);
    let response = sim.sent(B, Response).remove(0).bytes;
    sim.inject(A, roamed(), &response);
    assert_eq!(sim.sent(A, Data)[0].to.remote(), roamed());
    assert_eq!(sim.endpoint(A).remote(), roamed());
}

#[test]
fn replayed_and_forged_data_move_nothing() {
    let mut sim = Sim::connected();
    sim.send(A);
    sim.run_until(31_000);
    let mut message = sim.sent(A, Data).remove(0).bytes;
    sim.inject(B, roamed(), &message);
    message[12] = 1;
    sim.inject(B, roamed(), &message);
    assert_eq!(sim.endpoint(B).remote(), addr(A));

    sim.send(A);
    sim.run_until(32_000);
    assert_eq!(sim.nodes[B].delivered, [0, 1, 2]);
}

#[test]
fn a_forgotten_source_returns_with_the_next_packet() {
    let mut sim = Sim::connected();
    sim.control(B, |tunnel, _| tunnel.forget_source(PEER));
    sim.run_until(31_000);
    assert_eq!(sim.endpoint(B), Endpoint::new(addr(A), None));
    sim.send(A);
    sim.run_until(32_000);
    assert_eq!(sim.endpoint(B).local(), Some(addr(B).ip()));
}

#[test]
fn a_peer_is_told_of_a_forgotten_source_only_if_there_is_a_session() {
    for (millis, keepalive_bytes) in [(31_000, 32), (300_000, 0)] {
        let mut sim = Sim::connected();
        sim.run_until(millis);
        let received = |sim: &Sim| sim.nodes[A].tunnel.peer_status(PEER).unwrap().rx_bytes;
        let before = received(&sim);
        sim.control(B, |tunnel, _| tunnel.forget_source(PEER));
        sim.run_until(millis + 1000);
        assert_eq!(received(&sim) - before, keepalive_bytes);
    }
}

#[test]
fn when_a_roam_and_a_new_endpoint_cross_the_later_wins() {
    let configured = address("192.0.2.9:9");
    // The roam happens at 30,010 ms.
    for (millis, winner) in [
        (30_005, roamed()),
        (30_010, configured),
        (30_015, configured),
    ] {
        let mut sim = Sim::connected();
        sim.nodes[B].channel_delay = ms(50);
        sim.nodes[A].address = roamed();
        sim.send(A);
        sim.run_until(millis);
        sim.control(B, |tunnel, now| tunnel.set_endpoint(now, PEER, configured));
        sim.run_until(31_000);
        assert_eq!(sim.endpoint(B).remote(), winner);
    }
}

#[test]
fn forgetting_the_source_does_not_undo_a_roam_in_flight() {
    let mut sim = Sim::connected();
    sim.nodes[B].channel_delay = ms(50);
    sim.nodes[A].address = roamed();
    sim.send(A);
    sim.run_until(30_020);
    sim.control(B, |tunnel, _| tunnel.forget_source(PEER));
    sim.run_until(31_000);
    assert_eq!(sim.endpoint(B).remote(), roamed());
}

#[test]
fn the_copies_converge_after_any_sequence_of_changes() {
    let mut rng = StdRng::seed_from_u64(2);
    let mut sim = Sim::connected();
    sim.nodes[B].channel_delay = ms(4);
    sim.latency = ms(1);
    for _ in 0..1_000 {
        let mut last = sim.endpoint(B).remote();
        for _ in 0..rng.random_range(1..6) {
            let place = SocketAddr::new(addr(A).ip(), rng.random_range(1..4));
            match rng.random_range(0..3) {
                0 => {
                    sim.nodes[A].address = place;
                    sim.send(A);
                }
                1 => sim.control(B, |tunnel, now| tunnel.set_endpoint(now, PEER, place)),
                _ => sim.control(B, |tunnel, _| tunnel.forget_source(PEER)),
            }
            sim.run_until(sim.millis() + rng.random_range(0..4));
            last = place;
        }
        sim.run_until(sim.millis() + 20);
        sim.endpoint(B);

        // Whichever endpoint the halves agreed on, the next packet corrects it.
        sim.nodes[A].address = last;
        sim.send(A);
        sim.run_until(sim.millis() + 20);
        assert_eq!(sim.endpoint(B).remote(), last);
    }
}
