//! Serves `wg` while the PreUp hooks run, and combines what they set with the tunnel's file.
//!
//! wg-quick makes the interface, runs these hooks, and then adds the file with `wg addconf`. The
//! hooks may also set up the ports, so they run before the gateway does, and what they set is
//! recorded.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rustix::io::Errno;
use tightwire_config::{self as config, Endpoint};
use tightwire_dataplane::TunnelId;
use tightwire_device::state::State;
use tightwire_device::{
    Change, Device, Identity, PeerChange, PeerSnapshot, Snapshot, blank_tunnel,
};
use tightwire_protocol::{PeerId, PrivateKey};
use tightwire_sys::clock;

use crate::Failure;
use crate::api::control_socket::{self, Claim, Client};
use crate::api::uapi;
use crate::daemon::caller;

/// What the PreUp hooks have set through `wg`.
#[derive(Default)]
pub struct PreUpSettings(Snapshot);

impl PreUpSettings {
    /// Answers `wg` for the tunnel while `run_hooks` runs.
    pub fn collect(
        name: &str,
        run_hooks: impl FnOnce() -> Result<(), Failure>,
    ) -> Result<Self, Failure> {
        let shared = Arc::new(Mutex::new(Some(OfflineDevice::new())));
        let device = Arc::clone(&shared);
        let serve = move |client: Client| {
            if !caller::is_in_own_namespace(client.stream()) {
                let _ = uapi::serve(client.stream(), || None, |_| None);
                return;
            }
            let lock = || device.lock().unwrap_or_else(PoisonError::into_inner);
            let get = || lock().as_ref().map(|it| it.device.snapshot());
            let set = |change| lock().as_mut().map(|it| it.apply(change));
            // This fails only if the client has gone or stalls.
            let _ = uapi::serve(client.stream(), get, set);
        };
        // The start goes on without this socket, and warns when it cannot make the permanent one.
        let claim = Claim::uapi(name).ok();
        (claim.iter()).try_for_each(|it| control_socket::serve(it, serve.clone()))?;
        run_hooks()?;
        let collected = shared.lock().unwrap_or_else(PoisonError::into_inner).take();
        Ok(Self(
            collected.map(|it| it.device.snapshot()).unwrap_or_default(),
        ))
    }

    /// The settings are saved with the hooks, since a start after a crash does not run those again.
    pub fn to_saved(&self) -> Option<State> {
        (!self.is_empty()).then(|| State::of(&blank_tunnel(""), self.0.clone(), |_| false))
    }

    pub fn from_saved(saved: Option<State>) -> Self {
        let Some(mut recovery) = saved.and_then(|it| it.recover(&blank_tunnel(""))) else {
            return Self::default();
        };
        let set_endpoint = |(key, address, _)| PeerChange {
            endpoint: Some(Some(Endpoint::Address(address))),
            ..PeerChange::new(key)
        };
        (recovery.change.peers).extend(recovery.endpoints.into_iter().map(set_endpoint));
        let mut offline = OfflineDevice::new();
        // The settings were within the limits when they were saved.
        let _ = offline.apply(recovery.change);
        Self(offline.device.snapshot())
    }

    /// Returns the file, with these settings wherever it has none of its own.
    pub fn complete(&self, file: &Arc<config::Tunnel>) -> Arc<config::Tunnel> {
        if self.is_empty() {
            return Arc::clone(file);
        }
        let (mut merged, set) = (config::Tunnel::clone(file), self.0.clone());
        merged.private_key = merged.private_key.or(set.private_key);
        merged.listen_port = merged
            .listen_port
            .or(Some(set.listen_port).filter(|&it| it != 0));
        merged.fwmark = merged.fwmark.or(set.mark);
        let keys = file.peers.iter().map(|peer| peer.public_key);
        let indices: HashMap<_, usize> = keys.zip(0..).collect();
        let taken: HashSet<_> = file.peers.iter().flat_map(|it| &it.allowed_ips).collect();
        let own_key = merged.private_key.as_ref().map(PrivateKey::public_key);
        for PeerSnapshot { mut settings, .. } in set.peers {
            if let Some(&index) = indices.get(&settings.public_key) {
                let peer = &mut merged.peers[index];
                peer.preshared_key = peer.preshared_key.take().or(settings.preshared_key);
                peer.endpoint = peer.endpoint.take().or(settings.endpoint);
                peer.persistent_keepalive =
                    peer.persistent_keepalive.or(settings.persistent_keepalive);
            } else if Some(settings.public_key) != own_key {
                settings.allowed_ips.retain(|net| !taken.contains(net));
                merged.peers.push(settings);
            }
        }
        Arc::new(merged)
    }

    fn is_empty(&self) -> bool {
        let Self(set) = self;
        set.private_key.is_none()
            && set.listen_port == 0
            && set.mark.is_none()
            && set.peers.is_empty()
    }
}

/// A device whose actions are discarded, so that it only records changes.
struct OfflineDevice {
    device: Device,
    last_peer_id: u32,
}

impl OfflineDevice {
    fn new() -> Self {
        let identity = Identity {
            id: TunnelId(0),
            ifindex: 0,
            listen_port: 0,
            mark: None,
        };
        // No handshake message leaves this device, so its seed need not be secret.
        let device = Device::new(identity, blank_tunnel("").into(), [0; 32], Duration::ZERO);
        Self {
            device,
            last_peer_id: 0,
        }
    }

    fn apply(&mut self, change: Change) -> Result<(), Errno> {
        self.device.check_limits(&change).or(Err(Errno::NOSPC))?;
        let port = change.listen_port;
        self.device.apply(clock::now(), change, port, || {
            self.last_peer_id += 1;
            PeerId(self.last_peer_id)
        });
        while self.device.poll_action().is_some() {}
        Ok(())
    }
}
