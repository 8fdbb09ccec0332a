//! Serves `wg` while the PreUp hooks run, and combines what they set with the tunnel's file.
//!
//! wg-quick makes the device, runs these hooks, and then adds the file with `wg addconf`. The hooks
//! may also set up the ports, so they run before the gateway does, and their changes are collected.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::io::Errno;
use tightwire_config::{self as config, Endpoint, limits};
use tightwire_protocol::{PeerId, PrivateKey};

use crate::Failure;
use crate::api::control_socket::{self, Caller, Claim};
use crate::api::uapi;
use crate::daemon::blank_tunnel;
use crate::daemon::change::{Change, PeerChange};
use crate::daemon::saved::state::State;
use crate::daemon::tunnel::Peers;

/// What the PreUp hooks have set through `wg`.
#[derive(Default)]
pub struct PreUpSettings {
    private_key: Option<PrivateKey>,
    listen_port: Option<u16>,
    mark: Option<u32>,
    peers: Peers,
    next_id: u32,
}

impl PreUpSettings {
    /// Answers `wg` for the tunnel while `run_hooks` runs.
    pub fn collect(
        name: &str,
        run_hooks: impl FnOnce() -> Result<(), Failure>,
    ) -> Result<Self, Failure> {
        let shared = Arc::new(Mutex::new(Some(Self::default())));
        let settings = Arc::clone(&shared);
        let serve = move |caller: Caller| {
            let lock = || settings.lock().unwrap_or_else(PoisonError::into_inner);
            let get = || lock().as_ref().map(Self::device);
            let set = |change| lock().as_mut().map(|it| it.apply(change));
            // This fails only if the client has gone or stalls.
            let _ = uapi::converse(caller.stream(), get, set);
        };
        // The start goes on without the socket, and warns when it fails to make the lasting one.
        let claim = Claim::uapi(name).ok();
        claim
            .iter()
            .try_for_each(|it| control_socket::serve(it, serve.clone()))?;
        run_hooks()?;
        let mut collected = shared.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(collected.take().unwrap_or_default())
    }

    /// For the record of the hooks, since a start after a crash does not run them again.
    pub fn to_saved(&self) -> Option<State> {
        (!self.is_empty()).then(|| State::of(&blank_tunnel(""), self.device(), |_| false))
    }

    pub fn from_saved(saved: Option<State>) -> Self {
        let mut settings = Self::default();
        if let Some(mut recovery) = saved.and_then(|it| it.recover(&blank_tunnel(""))) {
            let endpoints = recovery
                .endpoints
                .into_iter()
                .map(|(key, at, _)| PeerChange {
                    endpoint: Some(Some(Endpoint::Address(at))),
                    ..PeerChange::new(key)
                });
            recovery.change.peers.extend(endpoints);
            // They were within the limits when they were saved.
            let _ = settings.apply(recovery.change);
        }
        settings
    }

    /// The file, with these settings wherever it has none of its own.
    pub fn complete(&self, file: &Arc<config::Tunnel>) -> Arc<config::Tunnel> {
        if self.is_empty() {
            return Arc::clone(file);
        }
        let mut whole = config::Tunnel::clone(file);
        whole.private_key = whole.private_key.or_else(|| self.private_key.clone());
        whole.listen_port = whole.listen_port.or(self.listen_port);
        whole.fwmark = whole.fwmark.or(self.mark);
        let keys = file.peers.iter().map(|peer| peer.public_key);
        let places: HashMap<_, usize> = keys.zip(0..).collect();
        let taken: HashSet<_> = file.peers.iter().flat_map(|it| &it.allowed_ips).collect();
        let own_key = whole.private_key.as_ref().map(PrivateKey::public_key);
        for uapi::Peer { mut settings, .. } in self.device().peers {
            if let Some(&place) = places.get(&settings.public_key) {
                let peer = &mut whole.peers[place];
                peer.preshared_key = peer.preshared_key.take().or(settings.preshared_key);
                peer.endpoint = peer.endpoint.take().or(settings.endpoint);
                peer.persistent_keepalive =
                    peer.persistent_keepalive.or(settings.persistent_keepalive);
            } else if Some(settings.public_key) != own_key {
                settings.allowed_ips.retain(|net| !taken.contains(net));
                whole.peers.push(settings);
            }
        }
        Arc::new(whole)
    }

    fn is_empty(&self) -> bool {
        self.private_key.is_none()
            && self.listen_port.is_none()
            && self.mark.is_none()
            && self.peers.len() == 0
    }

    fn apply(&mut self, change: Change) -> Result<(), Errno> {
        (self
            .peers
            .check_room(&change, limits::PEERS, limits::PREFIXES))
        .map_err(|_| Errno::NOSPC)?;
        if let Some(key) = change.private_key {
            self.private_key = key;
        }
        self.listen_port = change
            .listen_port
            .or(self.listen_port)
            .filter(|&it| it != 0);
        self.mark = change.mark.or(self.mark).filter(|&it| it != 0);
        if change.replaces_peers {
            self.peers = Peers::default();
        }
        change.peers.into_iter().for_each(|it| self.change_peer(it));
        Ok(())
    }

    fn change_peer(&mut self, change: PeerChange) {
        let id = match self.peers.id(&change.public_key) {
            Some(id) if change.removes => return self.peers.remove(id),
            Some(id) => id,
            None if change.removes || change.only_updates => return,
            None => {
                self.next_id += 1;
                self.peers.insert(PeerId(self.next_id), change.public_key);
                PeerId(self.next_id)
            }
        };
        (self.peers).change_prefixes(id, change.replaces_prefixes, &change.prefixes);
        if let Some(peer) = self.peers.get_mut(id) {
            peer.preshared_key = change.preshared_key.unwrap_or(peer.preshared_key.take());
            peer.endpoint = change.endpoint.unwrap_or(peer.endpoint.take());
            peer.keepalive = change.keepalive.or(peer.keepalive).filter(|&it| it != 0);
        }
    }

    fn device(&self) -> uapi::Device {
        let peers = self
            .peers
            .iter()
            .map(|(_, peer)| uapi::Peer::idle(peer.settings(None)));
        uapi::Device {
            private_key: self.private_key.clone(),
            listen_port: self.listen_port.unwrap_or(0),
            mark: self.mark,
            peers: peers.collect(),
        }
    }
}
