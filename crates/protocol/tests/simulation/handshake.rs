//! Who gets a session, and what a handshake leaves behind.

use tightwire_protocol::{
    Action, PeerConfig, PeerError, PeerId, PresharedKey, PublicKey, Tunnel, data,
};

use crate::sim::Kind::{Data, Initiation, Keepalive, Response};
use crate::sim::*;

fn psk(byte: u8) -> Option<PresharedKey> {
    Some(PresharedKey::from_bytes([byte; 32]))
}

/// Points of order 2, 4 and 8, and a second encoding of the first.
fn low_order_points() -> [[u8; 32]; 4] {
    let mut one = [0; 32];
    one[0] = 1;
    let order_8: PublicKey = "4Ot6fDtBuK4WVuP68Z/EatoJjeucMrH9hmIFFl9JuAA="
        .parse()
        .unwrap();
    let mut prime = [0xff; 32];
    (prime[0], prime[31]) = (0xed, 0x7f);
    [[0; 32], one, *order_8.as_bytes(), prime]
}

/// A's first initiation, which B has not seen.
fn intercepted_initiation() -> (Sim, Vec<u8>) {
    let mut sim = Sim::new();
    sim.lose(|_| true);
    sim.send(A);
    sim.run_until(0);
    sim.heal();
    let initiation = sim.wire.remove(0).bytes;
    (sim, initiation)
}

#[test]
fn either_side_connects_in_one_round_trip() {
    for (initiator, responder) in [(A, B), (B, A)] {
        let mut sim = Sim::new();
        (0..3).for_each(|_| sim.send(initiator));
        sim.run_until(1_000);
        sim.send(responder);
        sim.run_until(2_000);

        let wire: Vec<_> = sim.wire.iter().map(|s| (s.millis, s.kind, s.tos)).collect();
        let staged = (20, Data, 0);
        let (initiation, response) = ((0, Initiation, 0x88), (10, Response, 0x88));
        let answer = (1_000, Data, 0);
        assert_eq!(wire, [initiation, response, staged, staged, staged, answer]);
        sim.assert_nothing_lost();
    }
}

#[test]
fn status_gives_unix_time_and_the_bytes_of_whole_messages() {
    let mut sim = Sim::new();
    let status = |sim: &Sim, side: usize| sim.nodes[side].tunnel.peer_status(PEER).unwrap();
    sim.send(A);
    sim.run_until(25);
    assert_eq!(status(&sim, B).latest_handshake, None, "not yet confirmed");
    sim.run_until(60_000);

    let (a, b) = (status(&sim, A), status(&sim, B));
    assert_eq!(a.latest_handshake, Some(START + ms(20)));
    assert_eq!(b.latest_handshake, Some(START + ms(30)));
    assert_eq!((a.tx_bytes, a.rx_bytes), (148 + 48, 92 + 32));
    assert_eq!((b.rx_bytes, b.tx_bytes), (a.tx_bytes, a.rx_bytes));
    assert_eq!([A, B].map(|side| sim.counter(side, "completed")), [1, 1]);
}

#[test]
fn preshared_keys_must_match() {
    for (ours, theirs, connects) in [
        (psk(1), psk(1), true),
        (psk(0), None, true),
        (psk(1), psk(2), false),
        (None, psk(2), false),
    ] {
        let mut sim = Sim::with(0, |b, a| {
            (b.preshared_key, a.preshared_key) = (ours, theirs)
        });
        sim.send(A);
        sim.run_until(1_000);
        assert_eq!(sim.nodes[B].delivered.len(), usize::from(connects));
        assert_eq!(sim.counter(A, "bad_response"), u64::from(!connects));
    }
}

#[test]
fn a_changed_preshared_key_applies_to_the_next_handshake() {
    let mut sim = Sim::connected();
    sim.nodes[A].tunnel.set_preshared_key(PEER, psk(1));
    sim.stream_until(&[A], 1_000, 124_000);
    assert_eq!(sim.counter(A, "bad_response"), 1);

    sim.nodes[B].tunnel.set_preshared_key(PEER, psk(1));
    sim.stream_until(&[A], 1_000, 200_000);
    assert_eq!(sim.counter(A, "completed"), 2);
    sim.assert_nothing_lost();
}

#[test]
fn strangers_get_no_answer() {
    let mut sim = Sim::with(0, |_, a| a.public_key = public_key(2));
    sim.send(A);
    sim.run_until(1_000);
    assert_eq!((sim.wire.len(), sim.counter(B, "unknown_peer")), (1, 1));

    let mut sim = Sim::with(0, |b, _| b.public_key = public_key(2));
    sim.send(A);
    sim.run_until(1_000);
    assert_eq!((sim.wire.len(), sim.counter(B, "bad_mac1")), (1, 1));
}

#[test]
fn a_replayed_initiation_gets_no_answer_and_moves_nothing() {
    let (mut sim, initiation) = intercepted_initiation();
    sim.inject(B, addr(A), &initiation);
    sim.run_until(1_000);
    sim.inject(B, address("198.51.100.1:9"), &initiation);

    assert_eq!(sim.counter(B, "old_timestamp"), 1);
    assert_eq!(sim.times(B, Response), [0]);
    assert_eq!(sim.endpoint(B).remote(), addr(A));
}

#[test]
fn one_initiation_is_accepted_in_20_ms() {
    let mut sim = Sim::new();
    sim.lose(|_| true);
    sim.send(A);
    sim.run_until(6_000);
    let initiations = sim.sent(A, Initiation);

    sim.inject(B, addr(A), &initiations[0].bytes);
    sim.run_until(6_019);
    sim.inject(B, addr(A), &initiations[1].bytes);
    assert_eq!(sim.counter(B, "initiation_flood"), 1);
    sim.run_until(6_020);
    sim.inject(B, addr(A), &initiations[1].bytes);
    assert_eq!(sim.times(B, Response), [6_000, 6_020]);
}

#[test]
fn a_clock_set_back_does_not_lock_us_out() {
    let mut sim = Sim::connected();
    sim.nodes[A].epoch = ms(0);
    sim.stream_until(&[A], 1_000, 400_000);
    assert_eq!(sim.counter(B, "old_timestamp"), 0);
    assert_eq!(sim.counter(A, "completed"), 4);
    sim.assert_nothing_lost();
}

#[test]
fn an_instant_before_the_last_does_no_harm() {
    let mut sim = Sim::connected();
    sim.now = at(0);
    sim.send(A);
    sim.send(B);
    sim.control(A, Tunnel::handle_timeout);
    sim.run_until(60_000);
    sim.assert_nothing_lost();
}

#[test]
fn a_response_may_take_until_the_retransmission() {
    let mut sim = Sim::new();
    sim.latency = ms(2_490);
    sim.send(A);
    sim.run_until(10_000);
    assert_eq!(sim.times(A, Initiation), [0]);
    sim.assert_nothing_lost();
}

#[test]
fn only_the_outstanding_initiation_can_be_answered_and_only_once() {
    let mut sim = Sim::new();
    sim.lose(|sent| sent.kind == Response);
    sim.send(A);
    sim.run_until(6_000);
    let responses = sim.sent(B, Response);
    for (response, unexpected, completed) in [(0, 1, 0), (1, 1, 1), (1, 2, 1)] {
        sim.inject(A, addr(B), &responses[response].bytes);
        assert_eq!(sim.counter(A, "unexpected_response"), unexpected);
        assert_eq!(sim.counter(A, "completed"), completed);
    }
}

#[test]
fn altered_messages_leave_the_handshake_intact() {
    let (mut sim, initiation) = intercepted_initiation();
    let attacker = address("198.51.100.1:9");
    // Noise covers everything between the indices and the MACs.
    let alter = |message: &[u8], byte: usize, recipient| {
        let mut altered = message.to_vec();
        altered[byte] ^= 1;
        repair_mac1(&mut altered, public_key(recipient));
        altered
    };

    for byte in 8..116 {
        sim.inject(B, attacker, &alter(&initiation, byte, B));
    }
    assert_eq!(sim.counter(B, "bad_initiation"), 108);
    assert_eq!((sim.wire.len(), sim.endpoint(B).remote()), (0, addr(A)));

    sim.inject(B, addr(A), &initiation);
    let response = sim.sent(B, Response).remove(0).bytes;
    for byte in 12..60 {
        sim.inject(A, attacker, &alter(&response, byte, A));
    }
    assert_eq!(sim.counter(A, "bad_response"), 48);
    assert_eq!(sim.endpoint(A).remote(), addr(B));

    sim.run_until(100);
    sim.assert_nothing_lost();
}

#[test]
fn a_low_order_peer_can_be_configured_but_never_connects() {
    for point in low_order_points() {
        let mut sim = Sim::with(0, |b, _| b.public_key = PublicKey::from_bytes(point));
        sim.send(A);
        sim.run_until(101_000);
        assert!(sim.wire.is_empty());
        assert_eq!(sim.nodes[A].staged_dropped, 1);
    }
}

#[test]
fn indices_follow_the_seed_and_no_sequence() {
    let mut indices = Vec::new();
    for seed in 0..2 {
        let mut sim = Sim::with(seed, |_, _| {});
        sim.stream_until(&[A], 5_000, 1_000_000);
        let headers = sim
            .wire
            .iter()
            .filter_map(|s| data::Header::parse(&s.bytes));
        indices.extend(headers.filter(|h| h.counter == 0).map(|h| h.receiver));
    }
    indices.sort_unstable();
    assert!(indices.len() > 30);
    assert!(indices.windows(2).all(|pair| pair[1] - pair[0] > 256));
}

#[test]
fn an_initiator_with_nothing_staged_confirms_with_a_keepalive() {
    let mut sim = Sim::connected();
    sim.run_until(130_000);
    sim.send(A);
    sim.run_until(131_000);
    assert_eq!(sim.times(A, Keepalive), [130_020]);
    assert_eq!(sim.counter(B, "completed"), 2);
}

#[test]
fn a_late_endpoint_starts_the_wanted_handshake() {
    let mut sim = Sim::with(0, |b, _| b.endpoint = None);
    sim.send(A);
    sim.run_until(42_000);
    sim.control(A, |tunnel, now| tunnel.set_endpoint(now, PEER, addr(B)));
    sim.run_until(43_000);
    assert_eq!(sim.times(A, Initiation), [42_000]);
    sim.assert_nothing_lost();
}

#[test]
fn a_clashing_peer_is_refused_and_the_session_survives() {
    let mut sim = Sim::connected();
    for (id, side, error) in [
        (PeerId(1), A, PeerError::OwnKey(public_key(A))),
        (PeerId(1), B, PeerError::DuplicateKey(public_key(B))),
        (PEER, 2, PeerError::DuplicateId(PEER)),
    ] {
        let config = PeerConfig {
            public_key: public_key(side),
            ..peer_config(B)
        };
        assert_eq!(
            sim.nodes[A].tunnel.add_peer(sim.now, id, config),
            Err(error)
        );
    }
    sim.control(A, |tunnel, now| tunnel.set_endpoint(now, PEER, addr(B)));
    assert_eq!(sim.nodes[A].tunnel.peer_status(PeerId(1)), None);
    sim.stream_until(&[A, B], 1_000, 40_000);
    assert!(sim.times(A, Initiation).is_empty());
    assert_eq!(sim.endpoint(A).local(), Some(addr(A).ip()));
    sim.assert_nothing_lost();
}

#[test]
fn one_peer_among_25_000_connects() {
    let mut sim = Sim::new();
    for number in 100..25_100_u32 {
        let mut key = [9; 32];
        key[..4].copy_from_slice(&number.to_le_bytes());
        let config = PeerConfig {
            public_key: PublicKey::from_bytes(key),
            ..peer_config(A)
        };
        let tunnel = &mut sim.nodes[B].tunnel;
        tunnel.add_peer(at(0), PeerId(number), config).unwrap();
        while let Some(action) = tunnel.poll_action() {
            assert!(!matches!(action, Action::Send { .. }));
        }
    }
    assert_eq!(sim.nodes[B].tunnel.poll_timeout(), None);
    sim.send(A);
    sim.run_until(100);
    sim.assert_nothing_lost();
}
