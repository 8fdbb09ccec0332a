//! Liveness probes, as a multipath member sends them. B needs no special support.

use crate::sim::Kind::{Data, Initiation};
use crate::sim::*;

fn probe(sim: &mut Sim, side: usize) {
    sim.control(side, |tunnel, now| tunnel.probe_peers(now, true));
}

fn is_alive(sim: &Sim) -> bool {
    sim.nodes[A].tunnel.has_live_peer()
}

/// The milliseconds, with traffic from `sides`, until A's view of B changes. At most a minute.
fn until_change(sim: &mut Sim, sides: &[usize]) -> u64 {
    let (start, was_alive) = (sim.millis(), is_alive(sim));
    while is_alive(sim) == was_alive && sim.millis() < start + 60_000 {
        sim.stream_until(sides, 10, sim.millis() + 10);
    }
    sim.millis() - start
}

fn probing(seed: u8) -> Sim {
    let mut sim = Sim::with(seed, |_, _| {});
    probe(&mut sim, A);
    assert_eq!(until_change(&mut sim, &[]), 20);
    sim
}

#[test]
fn an_outage_is_noticed_in_seconds_and_so_is_its_end_however_late() {
    for seed in 0..8 {
        let mut sim = probing(seed);
        sim.stream_until(&[A, B], 10, 2_000 + 500 * u64::from(seed));
        sim.lose(|_| true);
        assert_within(until_change(&mut sim, &[A, B]), 2_100..=4_200);
        sim.run_until(100_000 * u64::from(seed));
        sim.heal();
        assert_within(until_change(&mut sim, &[]), 10..=2_400);
    }
}

#[test]
fn an_outage_is_noticed_without_traffic_and_in_one_direction_alone() {
    for (sides, limit) in [(&[][..], 8_500), (&[B], 12_000)] {
        let mut sim = probing(0);
        sim.lose(|sent| sent.side == A);
        assert_within(until_change(&mut sim, sides), 5_000..=limit);
    }
}

#[test]
fn probes_lose_no_packet_and_a_healthy_peer_stays_alive() {
    for sides in [&[A][..], &[B], &[A, B]] {
        for both_probe in [false, true] {
            let mut sim = probing(1);
            sim.latency = ms(300);
            if both_probe {
                probe(&mut sim, B);
            }
            assert_eq!(until_change(&mut sim, sides), 60_000);
            sim.run_until(62_000);
            sim.assert_nothing_lost();
            let most = if sides.len() == 2 { 14 } else { 62 };
            assert_within(sim.sent(A, Initiation).len() as u64, 1..=most);
        }
    }
}

#[test]
fn a_tunnel_in_use_stays_alive_when_probing_begins() {
    let mut sim = Sim::connected();
    probe(&mut sim, A);
    assert!(is_alive(&sim));
    sim.send(A);
    assert_eq!(sim.times(A, Data), [30_000]);
}

#[test]
fn a_peer_without_an_endpoint_is_probed_once_it_has_one() {
    let mut sim = Sim::with(0, |of_b, _| of_b.endpoint = None);
    probe(&mut sim, A);
    sim.run_until(500_000);
    assert_eq!((is_alive(&sim), sim.counter(A, "abandoned")), (false, 0));
    sim.control(A, |tunnel, now| tunnel.set_endpoint(now, PEER, addr(B)));
    assert_eq!(until_change(&mut sim, &[]), 20);
}
