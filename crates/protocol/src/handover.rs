//! A peer's state, in the form in which a restart passes it to the next process.
//!
//! The next process may be a later release. So these types are a format, and are kept apart from
//! those that the protocol works with. Fields are identified by position: a new one goes last, with
//! `#[serde(default)]`. Both processes read the same clock.
//!
//! No type with a session key is `Clone`. A copy that two transports took up would reuse nonces.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Endpoint, Instant, PublicKey};

/// A key as two numbers, which serde handles far faster than 32 bytes.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct KeyBytes([u128; 2]);

impl KeyBytes {
    pub fn new(bytes: &[u8; 32]) -> KeyBytes {
        let (halves, _) = bytes.as_chunks();
        KeyBytes([halves[0], halves[1]].map(u128::from_be_bytes))
    }

    pub fn get(self) -> [u8; 32] {
        let halves = self.0.map(u128::to_be_bytes);
        std::array::from_fn(|index| halves.as_flattened()[index])
    }
}

#[derive(Serialize, Deserialize)]
pub struct PeerState {
    pub(crate) public_key: KeyBytes,
    pub(crate) endpoint: Option<EndpointState>,
    pub(crate) transport: TransportState,
    pub(crate) timers: TimerState,
    /// The initiations sent, if a handshake is wanted.
    pub(crate) attempts: Option<u32>,
    pub(crate) unanswered: u32,
    /// The timestamp of our last initiation, in Unix time.
    pub(crate) sent_timestamp: Duration,
    /// The greatest timestamp in the peer's initiations.
    pub(crate) received_timestamp: [u8; 12],
    /// Whether the peer answers liveness probes, and when the next is due.
    pub(crate) liveness: Option<(bool, Option<Instant>)>,
    pub(crate) latest_handshake: Option<Duration>,
    pub(crate) rx_bytes: u64,
    pub(crate) tx_bytes: u64,
    /// An idle peer has none.
    pub(crate) health: Option<HealthState>,
    #[serde(default)]
    pub(crate) is_probing: bool,
}

impl PeerState {
    pub fn public_key(&self) -> PublicKey {
        PublicKey::from_bytes(self.public_key.get())
    }

    pub fn has_session(&self) -> bool {
        self.transport.keypairs.iter().any(Option::is_some)
    }

    /// Keeps the endpoint that the peer has at the import.
    pub fn forget_endpoint(&mut self) {
        self.endpoint = None;
    }

    /// Removes the keypairs and the staged packets, which another process may have used. If there
    /// was a session, whoever takes up the rest calls the peer.
    pub fn forget_session(&mut self) {
        if self.has_session() {
            (self.attempts, self.is_probing) = (Some(0), false);
            (self.timers.handshake, self.timers.last_handshake_sent) = (None, None);
        }
        self.transport = TransportState::default();
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct TransportState {
    /// The current, the previous, the next and the lingering keypair.
    pub(crate) keypairs: [Option<Box<KeypairState>>; 4],
    pub(crate) last_heard: Option<u32>,
    pub(crate) is_keepalive_due: bool,
    pub(crate) staged: Vec<Box<[u8]>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct KeypairState {
    pub(crate) is_initiator: bool,
    pub(crate) expires: Instant,
    pub(crate) local_index: u32,
    pub(crate) remote_index: u32,
    pub(crate) send_key: KeyBytes,
    pub(crate) send_counter: u64,
    pub(crate) receive_key: KeyBytes,
    pub(crate) window: WindowState,
}

/// Every counter up to `highest` counts as received, unless it is among the gaps.
#[derive(Serialize, Deserialize)]
pub(crate) struct WindowState {
    pub(crate) highest: u64,
    /// Each is a number `n`, with a bit for each missing counter from `64 * n` on.
    pub(crate) gaps: Vec<(u64, u64)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TimerState {
    pub(crate) handshake: Option<Instant>,
    pub(crate) new_handshake: Option<Instant>,
    pub(crate) zero_key_material: Option<Instant>,
    /// Since when received data has gone unacknowledged, and whether more has come since.
    pub(crate) keepalive: Option<(Instant, bool)>,
    pub(crate) last_traffic: Option<Instant>,
    pub(crate) last_handshake_sent: Option<Instant>,
    pub(crate) last_handshake_received: Option<Instant>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct HealthState {
    pub(crate) silent_since: Option<Instant>,
    /// When the round trip began, and how long it took.
    pub(crate) round_trip: Option<(Instant, Duration)>,
    /// The data messages expected and received.
    pub(crate) messages: [u64; 2],
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct EndpointState {
    remote: IpAddr,
    port: u16,
    local: Option<IpAddr>,
    device: u32,
    /// The device is also the scope of the remote address.
    is_scoped: bool,
}

impl From<Endpoint> for EndpointState {
    fn from(endpoint: Endpoint) -> EndpointState {
        let remote = endpoint.remote();
        EndpointState {
            remote: remote.ip(),
            port: remote.port(),
            local: endpoint.local(),
            device: endpoint.device().unwrap_or(0),
            is_scoped: matches!(remote, SocketAddr::V6(it) if it.scope_id() != 0),
        }
    }
}

impl From<EndpointState> for Endpoint {
    fn from(state: EndpointState) -> Endpoint {
        let remote = match state.remote {
            IpAddr::V6(address) if state.is_scoped => {
                SocketAddrV6::new(address, state.port, 0, state.device).into()
            }
            address => SocketAddr::new(address, state.port),
        };
        Endpoint::new(remote, state.local).arriving_on(state.device)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_endpoint_comes_back() {
        for (remote, local, device) in [
            ("192.0.2.1:1", None, 0),
            ("192.0.2.1:2", Some("192.0.2.2"), 7),
            ("[2001:db8::1]:3", Some("2001:db8::2"), 7),
            ("[fe80::1%4]:4", Some("fe80::2"), 4),
        ] {
            let local = local.map(|it| it.parse().unwrap());
            let endpoint = Endpoint::new(remote.parse().unwrap(), local).arriving_on(device);
            assert_eq!(Endpoint::from(EndpointState::from(endpoint)), endpoint);
        }
    }
}
