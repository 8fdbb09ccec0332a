//! Between a tunnel and its file: applying it, and telling what to save into it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use tightwire_config::{self as config, Endpoint, Format};
use tightwire_dataplane::Update;
use tightwire_host::netlink::Netlink;
use tightwire_host::provision::{self, Defences, Plan};
use tightwire_protocol::PublicKey;

use super::Tunnel;
use crate::Failure;
use crate::daemon::change::{Change, PeerChange};
use crate::daemon::control::Common;

/// The file as it was last applied.
pub struct File {
    pub settings: Arc<config::Tunnel>,
    places: HashMap<PublicKey, usize>,
}

impl File {
    pub fn new(settings: Arc<config::Tunnel>) -> Self {
        let keys = settings.peers.iter().map(|peer| peer.public_key);
        let places = keys.zip(0..).collect();
        Self { settings, places }
    }

    pub fn entry(&self, key: &PublicKey) -> Option<&config::Peer> {
        self.places
            .get(key)
            .map(|&place| &self.settings.peers[place])
    }
}

/// A tunnel has none if wg-quick runs the gateway as its userspace implementation.
pub fn has_file(tunnel: &config::Tunnel) -> bool {
    !tunnel.file.as_os_str().is_empty()
}

/// `endpoints` are only for finding the MTU.
pub fn plan(file: &config::Tunnel, listen_port: u16, endpoints: Vec<SocketAddr>) -> Plan {
    let routes: Vec<_> = file.routes().collect();
    let full_tunnel = (routes.iter()).filter(|(_, prefix)| file.table.is_full_tunnel(*prefix));
    Plan {
        name: file.name.clone(),
        addresses: file.addresses.clone(),
        mtu: file.mtu,
        endpoints,
        listen_port,
        mark: file.mark(),
        full_tunnel: full_tunnel.copied().collect(),
        routes,
        leak_guard: file.leak_guard,
        guard_prefixes: file.guard_prefixes.clone(),
        multipath: file.multipath,
        shields_addresses: file.format == Format::WgQuick,
    }
}

impl Tunnel {
    /// What it has set up on the host. It is not kept, since it repeats every prefix.
    pub fn plan(&self) -> Plan {
        let endpoints = self.first_endpoints.clone();
        plan(&self.file.settings, self.identity.listen_port, endpoints)
    }

    pub fn is_multipath(&self) -> bool {
        self.file.settings.multipath
    }

    /// Goes over to the file, or fails and changes nothing.
    pub fn reload(&mut self, file: File, common: &mut Common) -> Result<(), Failure> {
        let change = self.change_to(&file);
        let binding = self.bind(&change)?;
        let port = change.listen_port.filter(|&port| port != 0);
        let port = port.unwrap_or(self.identity.listen_port);
        let old = self.plan();
        let plan = plan(&file.settings, port, old.endpoints.clone());
        // The start has just applied the plan. Later the host may have lost some of it.
        if self.is_open || plan != old {
            let (tun, device) = (&self.descriptors.lanes.tun, self.identity.device);
            if let Err(error) = provision::change(tun, device, &old, &plan) {
                let _ = self.descriptors.set_mark(self.identity.mark);
                return Err(error.into());
            }
            match Netlink::open().and_then(|mut netlink| Defences::of(&mut netlink, &plan)) {
                Ok(defences) => self.defences = defences,
                Err(error) => {
                    self.defences = Defences::default();
                    tracing::warn!("{}", error.to_line());
                }
            }
        }
        common
            .lanes
            .send(Update::ClampMss(self.identity.id, file.settings.clamp_mss));
        self.file = file;
        self.follow_duties(&common.router.view().local_addresses());
        self.commit(binding, change, common);
        self.save_state_soon();
        Ok(())
    }

    /// What neither the old file nor the new one sets stays as it is, since a hook may have set it.
    fn change_to(&self, file: &File) -> Change {
        let (old, new) = (&self.file.settings, &file.settings);
        let gone = self.peers.iter().map(|(_, peer)| peer.public_key);
        let gone = gone.filter(|key| file.entry(key).is_none());
        let listed = new.peers.iter().map(|entry| self.change_to_entry(entry));
        Change {
            private_key: new.private_key.clone().map(Some),
            listen_port: new.listen_port,
            mark: new.mark().or(old.mark().and(Some(0))),
            replaces_peers: false,
            peers: gone.map(PeerChange::removal).chain(listed).collect(),
        }
    }

    fn change_to_entry(&self, entry: &config::Peer) -> PeerChange {
        let key = entry.public_key;
        let (old, live) = (self.file.entry(&key), self.peers.id(&key));
        let set_before = live.and_then(|id| self.peers.get(id)?.endpoint.as_ref());
        let had_key = old.is_some_and(|old| old.preshared_key.is_some());
        let had_keepalive = old.and_then(|old| old.persistent_keepalive);
        PeerChange {
            preshared_key: Some(entry.preshared_key.clone()).filter(|it| it.is_some() || had_key),
            // So a peer that has roamed stays where it is.
            endpoint: Some(entry.endpoint.clone()).filter(|it| it.as_ref() != set_before),
            keepalive: entry.persistent_keepalive.or(had_keepalive.and(Some(0))),
            ..PeerChange::new(key).with_prefixes(&entry.allowed_ips)
        }
    }

    /// The file as `SaveConfig` is to leave it.
    pub fn as_file(&self, common: &Common) -> config::Tunnel {
        let (device, old) = (self.device(), &*self.file.settings);
        let addresses = common.router.view().addresses.iter();
        let addresses = addresses.filter(|it| it.device == self.identity.device);
        let entry = |peer: crate::api::uapi::Peer| config::Peer {
            endpoint: match peer.settings.endpoint.clone() {
                Some(name @ Endpoint::Name { .. }) => Some(name),
                _ => peer.endpoint.map(Endpoint::Address),
            },
            ..peer.settings
        };
        config::Tunnel {
            private_key: device.private_key,
            listen_port: Some(device.listen_port),
            fwmark: if device.mark == old.mark() {
                old.fwmark
            } else {
                device.mark
            },
            addresses: addresses.map(|it| it.net).collect(),
            mtu: old.mtu.and(Some(self.mtu)),
            peers: device.peers.into_iter().map(entry).collect(),
            ..old.clone()
        }
    }
}
