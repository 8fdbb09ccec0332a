//! Fuzz target: encoded sessions. Its sample also pins version 1 of their format.

use std::sync::Arc;
use std::time::Duration;

use tightwire_dataplane::TunnelId;
use tightwire_fuzz::fuzz;
use tightwire_protocol::data::Header;
use tightwire_protocol::{Endpoint, Instant, PeerId, Refusal, StagingBudget, Transport};

use super::{Device, Outline, Sessions, decode};
use crate::state::tests::file;
use crate::{Action, Identity};

/// The first peer of [`file`] has a keypair with the indices 7 and 8. It has sent three messages, and
/// has received the counters 0 and 2.
const SAMPLE: &[u8] = include_bytes!("version-1.msgpack");
const NOW: Instant = Instant::from_nanos(5_000_000_000);

/// Returns the device and its first peer's transport.
fn resumed(sessions: Sessions) -> (Device, Transport) {
    let identity = Identity {
        id: TunnelId(0),
        ifindex: 1,
        listen_port: 1,
        mark: None,
    };
    let mut device = Device::new(identity, Arc::new(file()), [0; 32], Duration::ZERO);
    let (mut ids, mut transport) = ((0..).map(PeerId), Transport::new());
    device.prepare(NOW, Outline::default(), || ids.next().unwrap());
    device.resume(NOW, sessions);
    device.handle_timeout(NOW);
    while let Some(action) = device.poll_action() {
        if let Action::Command(id, command) = action
            && id.peer == PeerId(0)
        {
            transport.handle_command(NOW, command, &mut StagingBudget::default());
        }
    }
    (device, transport)
}

#[test]
fn version_1_goes_on_with_its_counter_and_its_window() {
    let (device, mut transport) = resumed(decode(SAMPLE).unwrap());
    let Header { receiver, counter } = transport.reserve(NOW, 16).unwrap().header;
    assert_eq!((receiver, counter), (8, 3));
    assert_eq!(transport.current().unwrap().send_key().as_bytes(), &[1; 32]);
    assert_eq!(transport.receive_key(NOW, 7).unwrap().as_bytes(), &[2; 32]);
    let from: Endpoint = *transport.endpoint().unwrap();
    assert_eq!(from.remote(), ([192, 0, 2, 101], 5).into());
    let outcomes = [0, 1, 2, 3].map(|counter| {
        let receiver = 7;
        transport.accept(NOW, Header { receiver, counter }, 16, &from)
    });
    let replay = Err(Refusal::Replay);
    assert_eq!(outcomes, [replay, Ok(()), replay, Ok(())]);
    let status = device.protocol().peer_status(PeerId(0)).unwrap();
    assert_eq!((status.rx_bytes, status.tx_bytes), (96, 144));
}

#[test]
fn without_its_keys_a_peer_is_called() {
    let mut sessions: Sessions = decode(SAMPLE).unwrap();
    sessions.forget_keys();
    let (device, transport) = resumed(sessions);
    assert!(transport.current().is_none());
    let mut totals = device.protocol().counters().totals();
    assert!(totals.any(|it| it == ("initiations_sent", 1)));
}

#[test]
fn sessions() {
    fuzz(1000, &[SAMPLE], |input| {
        let Ok(sessions) = decode(input) else {
            return false;
        };
        let (_, mut transport) = resumed(sessions);
        transport.reserve(NOW, 16);
        let _ = transport.window(NOW, 7).and_then(|mut it| it.accept(1));
        true
    });
}
