//! What a simulation cannot reach: counters near their limits, and events that nobody polls.

use std::time::Duration;

use super::*;
use crate::limits::REKEY_AFTER_MESSAGES;
use crate::noise::TransportKeys;
use crate::session::Role::{Initiator, Responder};

const NOW: Instant = Instant::from_nanos(0);

fn from(port: u16) -> Endpoint {
    Endpoint::new(([192, 0, 2, 1], port).into(), None)
}

fn install(transport: &mut Transport, role: Role, index: u32) {
    let keys = TransportKeys {
        send: [1; 32].into(),
        receive: [2; 32].into(),
    };
    let command = Command::Install(Session::new(NOW, role, &keys, index, index));
    transport.handle_command(NOW, command, &mut StagingBudget::default());
}

fn accept(transport: &mut Transport, receiver: u32, counter: u64) -> Result<(), Refusal> {
    transport.accept(NOW, Header { receiver, counter }, 16, &from(1))
}

fn events(transport: &mut Transport) -> Vec<Event> {
    let events = std::iter::from_fn(|| transport.poll_event()).collect();
    assert!(!transport.has_event());
    events
}

#[test]
fn the_send_counter_has_64_bits_and_two_limits() {
    for role in [Initiator, Responder] {
        for (counter, sends, rekeys) in [
            (1 << 32, true, false),
            (REKEY_AFTER_MESSAGES - 1, true, false),
            (REKEY_AFTER_MESSAGES, true, true),
            (u64::MAX - 8193, true, true),
            (u64::MAX - 8192, false, true),
        ] {
            let mut transport = Transport::new();
            install(&mut transport, role, 1);
            accept(&mut transport, 1, 0).unwrap();
            events(&mut transport);
            transport.keypairs.current.as_mut().unwrap().send_counter = counter;

            let ticket = transport.reserve(NOW, 16);
            assert_eq!(ticket.map(|t| t.header.counter), sends.then_some(counter));
            assert_eq!(transport.has_event(), rekeys);
        }
    }
}

#[test]
fn a_received_counter_beyond_the_limit_is_refused_and_moves_nothing() {
    let mut transport = Transport::new();
    install(&mut transport, Initiator, 1);
    for (counter, verdict) in [
        (u64::MAX, Err(Refusal::Expired)),
        (u64::MAX - 8192, Err(Refusal::Expired)),
        (0, Ok(())),
        (u64::MAX - 8193, Ok(())),
    ] {
        assert_eq!(accept(&mut transport, 1, counter), verdict);
    }
}

#[test]
fn pairs_rotate_by_the_rules() {
    enum Step {
        Initiate(u32),
        Respond(u32),
        Hear(u32),
    }
    use Step::*;

    let mut transport = Transport::new();
    let rows: [(Step, Option<u32>, &[u32]); _] = [
        (Respond(1), None, &[1]),
        (Respond(2), None, &[2]),
        (Hear(2), Some(2), &[2]),
        (Initiate(3), Some(3), &[2, 3]),
        (Hear(3), Some(3), &[2, 3]),
        (Respond(4), Some(3), &[3, 4]),
        (Hear(4), Some(4), &[3, 4]),
        // Two handshakes cross. The peer goes on with 4, and then with 5.
        (Respond(5), Some(4), &[4, 5]),
        (Initiate(6), Some(6), &[4, 5, 6]),
        (Hear(5), Some(6), &[4, 5, 6]),
        (Respond(7), Some(6), &[5, 6, 7]),
        (Hear(7), Some(7), &[6, 7]),
    ];
    for (step, sending, receiving) in rows {
        match step {
            Initiate(index) => install(&mut transport, Initiator, index),
            Respond(index) => install(&mut transport, Responder, index),
            Hear(index) => accept(&mut transport, index, 0).unwrap(),
        }
        let ticket = transport.reserve(NOW, 16);
        assert_eq!(ticket.map(|ticket| ticket.header.receiver), sending);
        let known = (1..=7).filter(|&index| transport.receive_key(NOW, index).is_ok());
        assert_eq!(known.collect::<Vec<_>>(), receiving);
    }
}

#[test]
fn a_pair_may_go_while_its_packet_is_being_opened() {
    let mut transport = Transport::new();
    install(&mut transport, Responder, 1);
    let later = NOW + Duration::from_secs(180);
    let header = Header {
        receiver: 1,
        counter: 0,
    };
    let verdict = transport.accept(later, header, 16, &from(1));
    assert_eq!(verdict, Err(Refusal::Expired));
    install(&mut transport, Responder, 2);
    assert_eq!(accept(&mut transport, 1, 0), Err(Refusal::UnknownIndex));
    assert!(transport.take_activity().is_none());
}

#[test]
fn unpolled_events_merge_but_every_index_comes_back() {
    let mut transport = Transport::new();
    for receiver in 1..=50 {
        install(&mut transport, Responder, receiver);
        let header = Header {
            receiver,
            counter: 0,
        };
        let from = from(receiver as u16);
        transport.accept(NOW, header, 0, &from).unwrap();
    }
    transport.handle_command(NOW, Command::EraseKeys, &mut StagingBudget::default());
    assert!((0..10).all(|_| transport.reserve(NOW, 16).is_none()));

    let events = events(&mut transport);
    assert_eq!(events.len(), 53);
    assert!(matches!(events[0], Event::Roamed { endpoint, .. } if endpoint == from(50)));
    assert!(matches!(events[1], Event::Confirmed { at: NOW, .. }));
    assert!((1..=50).all(|index| events.contains(&Event::Retired(index))));
    assert_eq!(events[52], Event::WantHandshake { installs: 50 });
}
