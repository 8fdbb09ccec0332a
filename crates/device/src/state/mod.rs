//! The saved state: what a device knows beyond its file, so that it can go on after a crash.
//!
//! It holds the changes made through `wg`, and the peers' endpoints. The file takes precedence:
//! each part carries a digest of the file's settings for it, and is dropped if those were edited.

pub mod json;
pub(crate) mod schedule;

use std::collections::HashMap;
use std::fmt::Write;
use std::net::SocketAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tightwire_config as config;
use tightwire_protocol::PublicKey;
use zeroize::Zeroizing;

use crate::{Change, PeerChange, PeerSnapshot, Snapshot};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// The public key for the file's private key, if the file has one.
    identity: Option<String>,
    /// Present only if it differs from the file's.
    private_key: Option<String>,
    /// The digest of the file's port and fwmark.
    #[serde(rename = "filed")]
    digest: u64,
    listen_port: u16,
    fwmark: u32,
    /// `SaveConfig` is on, so a clean stop would have written this state into the file.
    #[serde(default)]
    pub is_for_saving: bool,
    peers: Vec<Peer>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Peer {
    public_key: String,
    /// The digest of the peer's entry in the file, if it has one.
    #[serde(rename = "filed")]
    digest: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_removed: bool,
    /// Present only if they differ from the file's.
    #[serde(skip_serializing_if = "Option::is_none")]
    settings: Option<Settings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    endpoint: Option<SocketAddr>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_active: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Settings {
    preshared_key: Option<String>,
    allowed_ips: Vec<IpNet>,
    persistent_keepalive: u16,
}

/// The part of a saved state that is still valid, to be applied after the file.
#[derive(Debug, Default, PartialEq)]
pub struct Recovery {
    pub change: Change,
    /// Each peer's last endpoint, and whether the peer had a session.
    pub endpoints: Vec<(PublicKey, SocketAddr, bool)>,
}

impl State {
    pub fn of(
        file: &config::Tunnel,
        live: Snapshot,
        is_active: impl Fn(&PublicKey) -> bool,
    ) -> Self {
        let mut entries = entries(file);
        let save = |peer: PeerSnapshot| {
            let (settings, key) = (&peer.settings, peer.settings.public_key);
            let entry = entries.remove(&key);
            let matches_file = entry.is_some_and(|entry| comparable(entry) == comparable(settings));
            Peer {
                settings: (!matches_file).then(|| Settings::of(settings)),
                endpoint: peer.endpoint,
                is_active: is_active(&key),
                ..Peer::new(key, entry)
            }
        };
        let mut peers: Vec<_> = live.peers.into_iter().map(save).collect();
        peers.extend(entries.into_iter().map(|(key, entry)| Peer {
            is_removed: true,
            ..Peer::new(key, Some(entry))
        }));
        let own_key = live
            .private_key
            .filter(|key| Some(key) != file.private_key.as_ref());
        Self {
            identity: identity(file),
            private_key: own_key.map(|key| key.to_base64().to_string()),
            digest: digest_of_socket(file),
            listen_port: live.listen_port,
            fwmark: live.mark.unwrap_or(0),
            is_for_saving: file.save_config,
            peers,
        }
    }

    /// What a clean stop keeps: where the peers are, and where they look for us. As with wg-quick,
    /// the changes made through `wg` end with the run.
    pub fn without_changes(mut self, file: &config::Tunnel) -> Option<Self> {
        self.peers.retain(|peer| peer.endpoint.is_some());
        self.peers.iter_mut().for_each(|peer| peer.settings = None);
        (!self.peers.is_empty()).then(|| Self {
            private_key: None,
            listen_port: file.listen_port.unwrap_or(self.listen_port),
            fwmark: file.mark().unwrap_or(0),
            is_for_saving: false,
            ..self
        })
    }

    pub(crate) fn has_active_peers(&self) -> bool {
        self.peers.iter().any(|peer| peer.is_active)
    }

    /// Whether the file's port and fwmark are unedited.
    pub fn has_socket_settings_of(&self, file: &config::Tunnel) -> bool {
        self.digest == digest_of_socket(file)
    }

    /// Whether every change made through `wg` would be restored under this file.
    pub fn is_fully_restorable(&self, file: &config::Tunnel) -> bool {
        let entries = entries(file);
        let mut changed = (self.peers.iter()).filter(|it| it.is_removed || it.settings.is_some());
        self.identity == identity(file)
            && self.has_socket_settings_of(file)
            && changed.all(|peer| peer.key_if_unedited(&entries).is_some())
    }

    /// Returns `None` if the file has another private key now.
    pub fn recover(self, file: &config::Tunnel) -> Option<Recovery> {
        if self.identity != identity(file) {
            return None;
        }
        let (mut recovery, mut entries) = (Recovery::default(), entries(file));
        let change = &mut recovery.change;
        if self.has_socket_settings_of(file) {
            (change.listen_port, change.mark) = (Some(self.listen_port), Some(self.fwmark));
        }
        change.private_key = self.private_key.and_then(|key| key.parse().ok()).map(Some);
        for peer in self.peers {
            let Some(key) = peer.key_if_unedited(&entries) else {
                continue;
            };
            entries.remove(&key);
            let removal = peer.is_removed.then(|| PeerChange::removal(key));
            (change.peers).extend(removal.or(peer.settings.map(|it| it.into_change(key))));
            (recovery.endpoints).extend(peer.endpoint.map(|at| (key, at, peer.is_active)));
        }
        // Peers that were added to the file or edited there get their prefixes back.
        let edited = file
            .peers
            .iter()
            .filter(|it| entries.contains_key(&it.public_key));
        (change.peers)
            .extend(edited.map(|it| PeerChange::new(it.public_key).with_prefixes(&it.allowed_ips)));
        Some(recovery)
    }
}

impl Peer {
    fn key_if_unedited(&self, entries: &HashMap<PublicKey, &config::Peer>) -> Option<PublicKey> {
        let key = self.public_key.parse().ok()?;
        (self.digest == entries.get(&key).map(|entry| digest_of_peer(entry))).then_some(key)
    }

    fn new(key: PublicKey, entry: Option<&config::Peer>) -> Self {
        Self {
            public_key: key.to_base64(),
            digest: entry.map(digest_of_peer),
            is_removed: false,
            settings: None,
            endpoint: None,
            is_active: false,
        }
    }
}

impl Settings {
    fn of(peer: &config::Peer) -> Self {
        Self {
            preshared_key: (peer.preshared_key.as_ref()).map(|key| key.to_base64().to_string()),
            allowed_ips: peer.allowed_ips.clone(),
            persistent_keepalive: peer.persistent_keepalive.unwrap_or(0),
        }
    }

    fn into_change(self, key: PublicKey) -> PeerChange {
        PeerChange {
            preshared_key: Some(self.preshared_key.and_then(|key| key.parse().ok())),
            keepalive: Some(self.persistent_keepalive),
            ..PeerChange::new(key).with_prefixes(&self.allowed_ips)
        }
    }
}

fn entries(file: &config::Tunnel) -> HashMap<PublicKey, &config::Peer> {
    file.peers.iter().map(|it| (it.public_key, it)).collect()
}

/// The settings that [`Settings`] stores.
fn comparable(peer: &config::Peer) -> impl PartialEq {
    (
        &peer.preshared_key,
        &peer.allowed_ips,
        peer.persistent_keepalive,
    )
}

fn identity(file: &config::Tunnel) -> Option<String> {
    (file.private_key.as_ref()).map(|key| key.public_key().to_base64())
}

fn digest_of_socket(file: &config::Tunnel) -> u64 {
    u64::from(file.listen_port.unwrap_or(0)) << 32 | u64::from(file.mark().unwrap_or(0))
}

/// FNV-1a is enough to notice an edit. The result is stored, so this function must never change.
fn digest_of_peer(peer: &config::Peer) -> u64 {
    let mut text = Zeroizing::new(peer.persistent_keepalive.unwrap_or(0).to_string());
    peer.endpoint
        .iter()
        .for_each(|at| _ = write!(text, " {at}"));
    peer.allowed_ips
        .iter()
        .for_each(|net| _ = write!(text, " {net}"));
    let key = peer.preshared_key.iter().flat_map(|key| *key.as_bytes());
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    text.bytes().chain(key).fold(0xcbf2_9ce4_8422_2325, step)
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
pub(crate) mod tests;
