//! Passes a device from one process to the next, in two steps so that forwarding pauses only briefly.
//!
//! | Old device | New device | Forwarding |
//! |---|---|---|
//! | [`Device::outline`] | [`Device::prepare`] does all that is slow: keys, allowed IPs and routes. | goes on in the old process |
//! | [`Device::export`], for a part of the peers at a time | [`Device::import`] takes up a part, and [`Device::resume`] the last. | pauses |
//!
//! The settings must not change in between. Exporting takes the keypairs out of the old process, and
//! importing consumes them, so only one transport ever has a keypair. An active peer whose session
//! has not arrived is called, as in a start after a crash.

#[cfg(test)]
mod fuzz;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tightwire_config as config;
use tightwire_protocol::{
    DetachedTransport, Endpoint, EndpointState, Instant, KeyBytes, PeerId, PeerState, PublicKey,
};

use super::Device;
use crate::state::State;
use crate::{Change, File, NameAnswer};

/// The first byte of encoded sessions. A field may be added at the end of a struct, with a default.
/// Any other change needs a new version, and costs each peer a handshake at that upgrade.
const VERSION: u8 = 1;

/// What a device knows beyond its file, apart from its sessions. It is stored as JSON.
#[derive(Default, Serialize, Deserialize)]
pub struct Outline {
    state: Option<State>,
    is_port_random: bool,
    endpoints: Vec<PeerEndpoint>,
    #[serde(default)]
    keypairs: usize,
}

#[derive(Serialize, Deserialize)]
struct PeerEndpoint {
    public_key: String,
    /// The endpoint in the file. If that has been edited, the rest is ignored.
    in_file: Option<String>,
    /// The endpoint that `wg` has put in its place.
    configured: Option<SocketAddr>,
    current: EndpointState,
}

/// Everything that changes with each packet, for some or all of the peers.
#[derive(Default, Serialize, Deserialize)]
pub struct Sessions {
    public_key: Option<KeyBytes>,
    has_carrier: Option<bool>,
    peers: Vec<PeerState>,
}

impl Outline {
    /// For a tunnel that has not run yet, with its saved state and its host names' addresses.
    pub fn of_start(file: &config::Tunnel, state: Option<State>, answers: &[NameAnswer]) -> Self {
        let resolved = |NameAnswer { query, addresses }: &NameAnswer| {
            let (host, port) = (query.host.clone(), query.port);
            Some(PeerEndpoint {
                public_key: query.peer.to_base64(),
                in_file: Some(config::Endpoint::Name { host, port }.to_string()),
                configured: None,
                current: Endpoint::new(*addresses.as_ref().ok()?.first()?, None).into(),
            })
        };
        Self {
            state,
            is_port_random: file.listen_port.is_none(),
            endpoints: answers.iter().filter_map(resolved).collect(),
            keypairs: 0,
        }
    }

    /// Whether the file's port and fwmark are those that the old process has applied.
    pub fn has_socket_settings_of(&self, file: &config::Tunnel) -> bool {
        (self.state.as_ref()).is_none_or(|it| it.has_socket_settings_of(file))
    }
}

impl Sessions {
    /// The number of peers that have a session.
    pub fn count(&self) -> usize {
        self.peers.iter().filter(|it| it.has_session()).count()
    }

    /// Leaves what is safe to take up even if another process has used the sessions.
    pub fn forget_keys(&mut self) {
        self.peers.iter_mut().for_each(PeerState::forget_session);
    }
}

/// The version, and then MessagePack with structs as arrays. JSON would double the pause.
pub fn encode(sessions: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![VERSION];
    rmp_serde::encode::write(&mut bytes, sessions).expect("a vector takes any value");
    bytes
}

/// The error omits the parser's own message, which might quote a key.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    match bytes.split_first() {
        Some((&VERSION, rest)) => rmp_serde::from_slice(rest)
            .map_err(|_| "they are damaged, or of a later release".into()),
        Some((version, _)) => Err(format!("they have version {version}, of another release")),
        None => Err("they are empty".into()),
    }
}

// The old process.
impl Device {
    pub fn outline(&self, now: Instant, unix: Duration) -> Outline {
        let endpoints = self.peers.iter().filter_map(|(id, peer)| {
            let in_file = self.endpoint_in_file(&peer.public_key);
            let configured = match peer.endpoint.as_ref().filter(|&it| Some(it) != in_file) {
                Some(&config::Endpoint::Address(address)) => Some(address),
                _ => None,
            };
            Some(PeerEndpoint {
                public_key: peer.public_key.to_base64(),
                in_file: in_file.map(ToString::to_string),
                configured,
                current: self.protocol.peer_status(id)?.endpoint?.into(),
            })
        });
        Outline {
            state: Some(self.state(now, unix)),
            is_port_random: self.is_port_random,
            endpoints: endpoints.collect(),
            keypairs: self.protocol.count_keypairs(),
        }
    }

    /// From now until [`resume`](Self::resume), the device sends nothing and must get no datagram.
    pub fn suspend(&mut self) {
        self.protocol.suspend();
    }

    /// The device must be suspended, and must have had all of the lanes' reports.
    pub fn export(
        &mut self,
        now: Instant,
        transports: impl Iterator<Item = (PeerId, DetachedTransport)>,
    ) -> Sessions {
        let transports = Vec::from_iter(transports);
        self.protocol.prefetch(transports.iter().map(|it| it.0));
        transports.iter().for_each(|it| it.1.prefetch());
        let peers =
            (transports.into_iter()).filter_map(|(id, it)| self.protocol.export_peer(now, id, it));
        let peers = peers.collect();
        Sessions {
            public_key: self.key_bytes(),
            has_carrier: Some(self.failover.has_carrier()),
            peers,
        }
    }

    /// Both devices call this after the pause. It wipes the keys that were exported.
    pub fn finish_handover(&mut self) {
        self.protocol.free_spare_keypairs();
    }
}

// The new process.
impl Device {
    /// Takes the place of the first [`reload`](Self::reload), and leaves the device suspended. The
    /// port and the fwmark stay those of the inherited sockets, whatever the file says.
    pub fn prepare(
        &mut self,
        now: Instant,
        outline: Outline,
        mut new_peer_id: impl FnMut() -> PeerId,
    ) {
        self.suspend();
        let file = File::new(Arc::clone(&self.file.settings));
        let change = Change {
            listen_port: None,
            mark: None,
            ..self.diff(&file)
        };
        self.reload(now, (file, change), None, &mut new_peer_id);
        self.is_port_random = outline.is_port_random;
        if let Some(mut recovery) = outline.state.and_then(|it| it.recover(&self.file.settings)) {
            recovery.change.mark = None;
            self.restore(now, recovery, None, new_peer_id);
        }
        for endpoint in outline.endpoints {
            self.prepare_endpoint(now, endpoint);
        }
        self.protocol.allocate_keypairs(outline.keypairs);
    }

    /// Also for the old device, if the new one has failed. The sessions must then have
    /// [lost their keys](Sessions::forget_keys).
    pub fn resume(&mut self, now: Instant, sessions: Sessions) {
        // Without a word from the old process, a multipath member's carrier is set anew.
        let is_alive = !self.file.settings.multipath || self.protocol.has_live_peer();
        (self.failover).adopt_carrier(sessions.has_carrier.unwrap_or(!is_alive));
        self.import(now, sessions);
        self.moved_by_file = Default::default();
        self.protocol.resume();
    }

    /// Takes up a part of the sessions, and leaves the device suspended.
    pub fn import(&mut self, now: Instant, sessions: Sessions) {
        if sessions.public_key != self.key_bytes() {
            return;
        }
        // Each step is a loop of its own, so that the CPU overlaps its cache misses.
        let ids = Vec::from_iter((sessions.peers.iter()).map(|it| self.peers.id(&it.public_key())));
        for (id, _) in ids
            .iter()
            .zip(&sessions.peers)
            .filter(|it| it.1.has_session())
        {
            if let Some(peer) = id.and_then(|id| self.peers.get_mut(id)) {
                peer.restored_at = None;
            }
        }
        self.protocol.prefetch(ids.iter().flatten().copied());
        self.protocol.prefetch_keypairs(sessions.count());
        for (id, mut state) in ids.into_iter().zip(sessions.peers) {
            let Some(id) = id else {
                continue;
            };
            if self.moved_by_file.contains(&id) {
                state.forget_endpoint();
            }
            self.protocol.import_peer(now, id, state);
        }
    }

    fn prepare_endpoint(&mut self, now: Instant, known: PeerEndpoint) {
        let key = known.public_key.parse().ok();
        let Some((key, id)) = key.and_then(|key| Some((key, self.peers.id(&key)?))) else {
            return;
        };
        let in_file = self.endpoint_in_file(&key).map(ToString::to_string);
        if in_file.is_some() && in_file != known.in_file {
            self.moved_by_file.insert(id);
            return;
        }
        let current = Endpoint::from(known.current);
        if let Some(peer) = self.peers.get_mut(id) {
            if let Some(address) = known.configured {
                (peer.endpoint, peer.resolution) = (Some(config::Endpoint::Address(address)), None);
            }
            self.dns.adopt(id, peer, current.remote());
        }
        self.protocol.adopt_endpoint(now, id, current);
    }

    fn endpoint_in_file(&self, key: &PublicKey) -> Option<&config::Endpoint> {
        self.file.entry(key)?.endpoint.as_ref()
    }

    fn key_bytes(&self) -> Option<KeyBytes> {
        (self.protocol.public_key()).map(|key| KeyBytes::new(key.as_bytes()))
    }
}
