//! Converts between a device and its configuration file: the change that a reload makes, and the
//! file that `SaveConfig` writes.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use ipnet::IpNet;
use tightwire_config::{self as config, Endpoint};
use tightwire_protocol::PublicKey;

use crate::{Change, PeerChange, PeerSnapshot, Peers, Snapshot};

/// A tunnel's configuration file, with its peers indexed by public key.
pub struct File {
    pub settings: Arc<config::Tunnel>,
    indices: HashMap<PublicKey, u32>,
}

impl File {
    pub fn new(settings: Arc<config::Tunnel>) -> Self {
        let keys = settings.peers.iter().map(|peer| peer.public_key);
        let indices = keys.zip(0..).collect();
        Self { settings, indices }
    }

    pub fn peer_name(&self, key: &PublicKey) -> Option<String> {
        self.entry(key)?.name.clone()
    }

    /// The keys of the peers that have this name. Names need not be unique.
    pub fn peers_named(&self, name: &str) -> impl Iterator<Item = PublicKey> {
        let peers = self.settings.peers.iter();
        let named = peers.filter(move |peer| peer.name.as_deref() == Some(name));
        named.map(|peer| peer.public_key)
    }

    /// The change that takes a device with this file and these peers to the `new` file. A setting
    /// that neither file has stays as it is, since a hook may have set it.
    pub(crate) fn diff(&self, peers: &Peers, new: &File) -> Change {
        let keys = peers.iter().map(|(_, peer)| peer.public_key);
        let removed = keys.filter(|key| new.entry(key).is_none());
        let (old, new) = (&self.settings, &new.settings);
        let listed = new.peers.iter().map(|entry| self.diff_peer(peers, entry));
        Change {
            private_key: new.private_key.clone().map(Some),
            listen_port: new.listen_port,
            mark: new.mark().or(old.mark().and(Some(0))),
            replaces_peers: false,
            peers: removed.map(PeerChange::removal).chain(listed).collect(),
        }
    }

    pub(crate) fn diff_of_peer(&self, peers: &Peers, new: &File, key: &PublicKey) -> Change {
        let change = new.entry(key).map(|entry| self.diff_peer(peers, entry));
        // A peer that has a default route gives the tunnel a mark.
        let (old_mark, new_mark) = (self.settings.mark(), new.settings.mark());
        Change {
            mark: (old_mark != new_mark).then(|| new_mark.unwrap_or(0)),
            peers: vec![change.unwrap_or_else(|| PeerChange::removal(*key))],
            ..Change::default()
        }
    }

    fn diff_peer(&self, peers: &Peers, new: &config::Peer) -> PeerChange {
        let (key, old) = (new.public_key, self.entry(&new.public_key));
        let configured = peers
            .id(&key)
            .and_then(|id| peers.get(id)?.endpoint.as_ref());
        let had_key = old.is_some_and(|old| old.preshared_key.is_some());
        let had_keepalive = old.and_then(|old| old.persistent_keepalive);
        PeerChange {
            preshared_key: Some(new.preshared_key.clone()).filter(|it| it.is_some() || had_key),
            // An unchanged endpoint is left out, so that a peer that has roamed stays where it is.
            endpoint: Some(new.endpoint.clone()).filter(|it| it.as_ref() != configured),
            keepalive: new.persistent_keepalive.or(had_keepalive.and(Some(0))),
            ..PeerChange::new(key).with_prefixes(&new.allowed_ips)
        }
    }

    /// This file with the live settings of the device and its interface, for `SaveConfig`.
    pub fn updated(&self, live: Snapshot, addresses: Vec<IpNet>, mtu: u16) -> config::Tunnel {
        let old = &*self.settings;
        let entry = |peer: PeerSnapshot| config::Peer {
            endpoint: match peer.settings.endpoint.clone() {
                Some(name @ Endpoint::Name { .. }) => Some(name),
                _ => peer.endpoint.map(Endpoint::Address),
            },
            ..peer.settings
        };
        let has_same_mark = live.mark == old.mark();
        config::Tunnel {
            private_key: live.private_key,
            listen_port: Some(live.listen_port),
            fwmark: if has_same_mark { old.fwmark } else { live.mark },
            addresses,
            mtu: old.mtu.and(Some(mtu)),
            peers: live.peers.into_iter().map(entry).collect(),
            ..old.clone()
        }
    }

    pub(crate) fn entry(&self, key: &PublicKey) -> Option<&config::Peer> {
        Some(&self.settings.peers[*self.indices.get(key)? as usize])
    }
}

/// A tunnel has no file if wg-quick runs the gateway as its userspace implementation.
pub fn has_file(tunnel: &config::Tunnel) -> bool {
    !tunnel.file.as_os_str().is_empty()
}

/// The settings of a tunnel without a file.
pub fn blank_tunnel(name: &str) -> config::Tunnel {
    config::Tunnel {
        name: name.into(),
        file: PathBuf::new(),
        format: config::Format::WgQuick,
        private_key: None,
        listen_port: None,
        addresses: Vec::new(),
        mtu: None,
        table: config::Table::Off,
        fwmark: None,
        // The interface then survives a crash with wg-quick's routes, and drops their packets.
        leak_guard: true,
        guard_prefixes: Vec::new(),
        clamp_mss: false,
        multipath: false,
        source_addresses: Vec::new(),
        hooks: config::Hooks::default(),
        dns: config::Dns::default(),
        save_config: false,
        peers: Vec::new(),
    }
}
