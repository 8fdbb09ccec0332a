//! Carries out a [`Change`]. All that can fail comes first.

use std::time::Duration;

use rustix::io::Errno;
use tightwire_config::{Endpoint, limits};
use tightwire_dataplane::{PeerRef, Update};
use tightwire_host::provision;
use tightwire_io::udp::Listener;
use tightwire_protocol::{PeerConfig, PeerId, PrivateKey, PublicKey};
use tightwire_sandbox::threads::watchdog;
use tightwire_sys::{Error, clock};

use super::{Identity, Tunnel};
use crate::daemon::change::{Change, PeerChange};
use crate::daemon::control::Common;

/// The sockets that a change asks for.
pub(super) struct Binding {
    identity: Identity,
    listener: Option<Listener>,
    is_port_random: bool,
}

impl Tunnel {
    /// For `wg`, which gets only a number. So the log has the cause.
    pub fn set(&mut self, change: Change, common: &mut Common) -> Result<(), Errno> {
        if let Err(limit) = (self.peers).check_room(&change, limits::PEERS, limits::PREFIXES) {
            let name = &self.name;
            tracing::warn!("{name} can have at most {limit}; spread them over several tunnels");
            return Err(Errno::NOSPC);
        }
        let binding = self.bind(&change).map_err(|error| {
            tracing::warn!("{}: {}", self.name, error.to_line());
            error.errno().map_or(Errno::IO, Errno::from_raw_os_error)
        })?;
        self.commit(binding, change, common);
        self.save_state_soon();
        Ok(())
    }

    /// Of the running tunnel, this changes only the sockets' mark.
    pub(super) fn bind(&self, change: &Change) -> Result<Binding, Error> {
        let mut identity = self.identity;
        if let Some(mark) = change.mark {
            identity.mark = Some(mark).filter(|&mark| mark != 0);
        }
        let readers = self.descriptors.lanes.udp.readers();
        let listen = |port| Listener::bind_at_once(port, identity.mark, readers);
        let listener = match change.listen_port {
            Some(0) if !self.is_port_random => Some(listen(None)?),
            Some(port) if port != 0 && port != identity.listen_port => Some(listen(Some(port))?),
            _ => None,
        };
        if identity.mark != self.identity.mark {
            self.descriptors.set_mark(identity.mark)?;
        }
        identity.listen_port = listener.as_ref().map_or(identity.listen_port, |it| it.port);
        Ok(Binding {
            identity,
            listener,
            is_port_random: change
                .listen_port
                .map_or(self.is_port_random, |port| port == 0),
        })
    }

    pub(super) fn commit(&mut self, binding: Binding, change: Change, common: &mut Common) {
        self.adopt(binding, common);
        if change.replaces_peers {
            let all: Vec<_> = self.peers.iter().map(|(id, _)| id).collect();
            all.into_iter().for_each(|id| self.remove_peer(id, common));
        }
        if let Some(key) = change.private_key.filter(|key| *key != self.private_key) {
            self.set_private_key(key, common);
        }
        for peer in change.peers {
            watchdog::note_progress();
            self.change_peer(peer, common);
        }
        // Endpoints first, so that no packet for a new peer is refused for want of one.
        self.perform_actions(common);
        if let Some(table) = self.peers.take_new_table() {
            self.routes.note_new_allowed_ips();
            common.lanes.send(Update::AllowedIps(
                self.identity.id,
                std::sync::Arc::new(table),
            ));
        }
    }

    fn adopt(&mut self, binding: Binding, common: &mut Common) {
        let old = std::mem::replace(&mut self.identity, binding.identity);
        self.is_port_random = binding.is_port_random;
        if let Some(listener) = binding.listener {
            if let Err(error) = provision::follow_listen_port(&self.plan()) {
                tracing::warn!("{}", error.to_line());
            }
            self.descriptors.replace_sockets(listener);
            if self.is_open {
                self.open(common);
            }
        }
        if old != self.identity {
            common.router.replace_tunnel(old, self.identity);
            (self.routes).follow(self.identity, &mut common.router, &common.lanes);
        }
    }

    fn set_private_key(&mut self, key: Option<PrivateKey>, common: &mut Common) {
        if let Some(own) = key
            .as_ref()
            .and_then(|key| self.peers.id(&key.public_key()))
        {
            self.remove_peer(own, common);
        }
        self.protocol.set_private_key(clock::now(), key.as_ref());
        self.private_key = key;
    }

    fn change_peer(&mut self, change: PeerChange, common: &mut Common) {
        let (key, now) = (change.public_key, clock::now());
        let id = match self.peers.id(&key) {
            Some(id) if change.removes => return self.remove_peer(id, common),
            Some(id) => id,
            None if change.removes || change.only_updates => return,
            // As in the kernel, so that all ends of a mesh can be given the same list.
            None if Some(key) == self.protocol.public_key() => return,
            None => self.add_peer(key, common),
        };
        (self.peers).change_prefixes(id, change.replaces_prefixes, &change.prefixes);
        let Some(peer) = self.peers.get_mut(id) else {
            return;
        };
        if let Some(preshared_key) = change.preshared_key {
            peer.preshared_key = preshared_key.clone();
            self.protocol.set_preshared_key(id, preshared_key);
        }
        if let Some(seconds) = change.keepalive {
            peer.keepalive = Some(seconds).filter(|&seconds| seconds != 0);
            (self.protocol).set_keepalive(now, id, Some(Duration::from_secs(seconds.into())));
        }
        let Some(endpoint) = change.endpoint else {
            return;
        };
        match endpoint.clone() {
            Some(Endpoint::Address(address)) => {
                self.protocol.set_endpoint(now, id, address);
                // `wg syncconf` resolves names itself.
                if self.names.leads_to(id, address) {
                    return;
                }
                self.names.remove(id);
            }
            Some(Endpoint::Name { host, port }) => self.names.set(now, id, key, host, port),
            None => self.names.remove(id),
        }
        peer.endpoint = endpoint;
    }

    fn add_peer(&mut self, public_key: PublicKey, common: &mut Common) -> PeerId {
        let id = common.lanes.add_peer(self.identity.id);
        let blank = PeerConfig {
            public_key,
            preshared_key: None,
            endpoint: None,
            persistent_keepalive: None,
        };
        (self.protocol.add_peer(clock::now(), id, blank)).expect("the key and the number are new");
        self.peers.insert(id, public_key);
        id
    }

    fn remove_peer(&mut self, peer: PeerId, common: &mut Common) {
        self.perform_actions(common);
        let (tunnel, indices) = (self.identity.id, self.protocol.remove_peer(peer));
        common.lanes.remove_peer(PeerRef { tunnel, peer }, indices);
        self.peers.remove(peer);
        self.routes.remove(peer);
        self.names.remove(peer);
    }
}
