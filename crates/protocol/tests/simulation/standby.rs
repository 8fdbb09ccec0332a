//! Failover between machines that share a key.

use std::time::Duration;

use tightwire_protocol::{SourceAddresses, Transport, Tunnel};

use crate::sim::Kind::Initiation;
use crate::sim::*;

fn set_standby(sim: &mut Sim, is_standby: bool) {
    sim.control(A, |tunnel, now| tunnel.set_standby(now, is_standby));
}

#[test]
fn a_standby_is_silent_and_then_initiates_at_once_from_its_source() {
    let floating = address("192.0.2.9:1000").ip();
    let mut sim = Sim::connected();
    set_standby(&mut sim, true);
    sim.control(A, |tunnel, now| {
        tunnel.set_sources(SourceAddresses::new(&[floating]));
        tunnel.set_keepalive(now, PEER, Some(Duration::from_secs(5)));
        tunnel.probe_peers(now, true);
    });
    sim.run_until(30_001);
    sim.stream_until(&[A, B], 1_000, 300_001);
    assert!(sim.wire.iter().all(|sent| sent.side == B));
    assert_eq!(sim.nodes[A].delivered, []);
    assert!(sim.counter(A, "standby") > 0);

    set_standby(&mut sim, false);
    sim.run_until(300_021);
    let first = &sim.sent(A, Initiation)[0];
    assert_eq!((first.millis, first.to.local()), (300_001, Some(floating)));
    assert!(sim.nodes[A].tunnel.has_live_peer());
}

#[test]
fn a_machine_whose_clock_is_behind_takes_over_all_the_same() {
    for (seconds_behind, initiations) in [(0, 1), (4, 2), (55, 3)] {
        let mut sim = Sim::new();
        sim.send(A);
        sim.run_until(100);

        let node = &mut sim.nodes[A];
        (node.tunnel, node.transport) = (Tunnel::new(private_key(A), [9; 32]), Transport::new());
        node.epoch -= Duration::from_secs(seconds_behind);
        set_standby(&mut sim, true);
        sim.control(A, |it, now| it.add_peer(now, PEER, peer_config(B)).unwrap());
        sim.wire.clear();
        set_standby(&mut sim, false);
        sim.run_until(2_200);
        assert_eq!(sim.counter(A, "completed"), 1);
        assert_eq!(sim.sent(A, Initiation).len(), initiations);
    }
}

#[test]
fn a_takeover_retransmits_while_the_network_learns_the_address() {
    let mut sim = Sim::new();
    set_standby(&mut sim, true);
    sim.control(B, |tunnel, now| tunnel.set_standby(now, true));
    set_standby(&mut sim, false);
    sim.run_until(4_000);
    assert!(sim.sent(A, Initiation).len() >= 4);
    assert_eq!(sim.counter(A, "completed"), 0);
    sim.run_until(6_300);
    assert_eq!(sim.sent(A, Initiation).len(), 7);
}
