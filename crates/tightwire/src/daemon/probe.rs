//! Probes a peer with a handshake, for `ping`. The client's thread does the waiting.

use std::thread;
use std::time::Duration;

use tightwire_dataplane::TunnelId;
use tightwire_device::Device;
use tightwire_protocol::limits::MIN_PROBE_SPACING;
use tightwire_protocol::{HandshakeFault, Instant, ProbeError, PublicKey};
use tightwire_sys::clock;

use super::control::{ControlHandle, PeerView, milliseconds};
use crate::Failure;
use crate::api::probe::{Outcome, Probe};

/// The protocol times the round trip itself, so this interval does not blur it.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Returns `None` if the tunnel has stopped.
pub fn run(
    control: &ControlHandle,
    id: TunnelId,
    probe: Probe,
) -> Option<Result<Outcome, Failure>> {
    let Ok(key) = probe.public_key.parse::<PublicKey>() else {
        return Some(Err(explain(ProbeError::UnknownPeer)));
    };
    let sent_at = loop {
        let sent = control.call_on(id, move |tunnel, shared| {
            let sent = tunnel.device.probe(clock::now(), &key);
            tunnel.run_actions(shared);
            sent
        });
        match sent? {
            Ok(sent_at) => break sent_at,
            Err(ProbeError::TooSoon) => thread::sleep(MIN_PROBE_SPACING),
            Err(error) => return Some(Err(explain(error))),
        }
    };
    let deadline = sent_at + Duration::from_millis(probe.timeout_ms.into());
    loop {
        thread::sleep(POLL_INTERVAL);
        let is_over = clock::now() >= deadline;
        match control.call_on(id, move |tunnel, _| outcome(&tunnel.device, &key, sent_at))? {
            Outcome::Unanswered if !is_over => {}
            outcome => return Some(Ok(outcome)),
        }
    }
}

fn outcome(device: &Device, key: &PublicKey, sent_at: Instant) -> Outcome {
    let (protocol, now) = (device.protocol(), clock::now());
    let round_trip =
        (device.peers().id(key)).and_then(|id| protocol.peer_health(now, id)?.round_trip);
    if let Some(round_trip) = round_trip.filter(|it| it.sent_at >= sent_at) {
        let rtt_ms = milliseconds(round_trip.time);
        return Outcome::Answered { rtt_ms };
    }
    let refused = protocol.refused_handshakes(now).find(|it| {
        (it.fault, it.public_key) == (HandshakeFault::WrongPresharedKey, Some(*key))
            && it.latest >= sent_at
    });
    refused.map_or(Outcome::Unanswered, |it| {
        Outcome::Refused(PeerView::new(device).refusal(it))
    })
}

fn explain(error: ProbeError) -> Failure {
    let (cause, cure) = match error {
        ProbeError::UnknownPeer => ("the peer has been removed", "see `tightwire peer list`"),
        ProbeError::NoEndpoint => (
            "the peer has no endpoint, and has not connected",
            "let the peer connect first, or give it an `endpoint`",
        ),
        ProbeError::NoKey => (
            "no handshake is possible with these keys",
            "give the tunnel a private key, and the peer the public key that `wg pubkey` prints",
        ),
        ProbeError::Standby => (
            "the tunnel stands by, and sends nothing",
            "probe from the host that has the source address",
        ),
        ProbeError::TooSoon => ("a handshake has only just started", "try again"),
    };
    Failure::new(cause, cure)
}
