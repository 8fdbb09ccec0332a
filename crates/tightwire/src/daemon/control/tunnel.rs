//! Connects a [`Device`] to Linux and to the lanes: gives it input, and carries out its actions.

mod handover;
mod namespace;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use rand::TryRng;
use rand::rngs::SysRng;
use rustix::io::Errno;
use tightwire_config as config;
use tightwire_dataplane::TunnelId;
use tightwire_device::state::State;
use tightwire_device::{Action, Change, Device, File, Identity, NameAnswer, RouteQuery, has_file};
use tightwire_host::routing::EndpointRoute;
use tightwire_host::{Tun, provision};
use tightwire_io::udp::{Inbox, Listener};
use tightwire_packet::PrefixTable;
use tightwire_protocol::{Instant, PeerId, PublicKey};
use tightwire_sandbox::secrets::with_stack_wipe;
use tightwire_sandbox::threads::watchdog;
use tightwire_sys::{Context, Error, clock};

pub use self::handover::TunnelRecord;
use super::Shared;
use super::interface::Interface;
use super::sockets::TunnelSockets;
use super::totals::Totals;
use crate::Failure;
use crate::daemon::saved::clock_mark::ClockMark;
use crate::daemon::saved::state_record;
use crate::daemon::supervisor::ManagedTunnel;
use crate::text::list;

/// The most peers that a line of the log names.
const MAX_NAMED: usize = 20;

pub struct Tunnel {
    pub device: Device,
    pub interface: Interface,
    pub sockets: TunnelSockets,
    /// Linux's answer to each peer's last [`Action::LookUpRoute`].
    pub route_cache: HashMap<PeerId, Box<EndpointRoute>>,
    /// What earlier programs have counted.
    pub earlier: Totals,
    /// The port and the fwmark of a file that was edited before a restart, until they are applied.
    socket_edits: Option<Change>,
    clock_mark: ClockMark,
    lifetime: Arc<()>,
}

impl Tunnel {
    /// Sets up the host. The tunnel has no key or peers until its first [`reload`](Self::reload).
    pub fn create(
        managed: &ManagedTunnel,
        listener: Listener,
        answers: &[(TunnelId, NameAnswer)],
    ) -> Result<Self, Failure> {
        let (interface, tun) = Interface::create(managed, &listener, answers)?;
        Self::new(managed, interface, tun, listener, managed.file.mark())
    }

    fn new(
        managed: &ManagedTunnel,
        interface: Interface,
        tun: Tun,
        listener: Listener,
        mark: Option<u32>,
    ) -> Result<Self, Failure> {
        let file = &managed.file;
        let identity = Identity {
            id: managed.id,
            ifindex: interface.index,
            listen_port: listener.port,
            mark,
        };
        let (clock_mark, min_timestamp) = ClockMark::open(&file.name)?;
        let mut device = Device::new(identity, Arc::clone(file), seed()?, min_timestamp);
        device.set_wall_clock(clock::now(), clock::wall());
        Ok(Self {
            device,
            sockets: TunnelSockets::new(tun, interface.drops(&file.name)?, listener),
            interface,
            route_cache: HashMap::new(),
            earlier: Totals::default(),
            socket_edits: None,
            clock_mark,
            lifetime: Arc::default(),
        })
    }

    /// To be called after the first reload. The lanes get the TUN device last, since packets for
    /// the restored peers may already wait in it.
    pub fn start(&mut self, state: Option<State>, shared: &mut Shared) {
        // A tunnel without a file is set up anew by whoever made it.
        if has_file(&self.device.file().settings) {
            state.into_iter().for_each(|it| self.restore(it, shared));
            self.device.enable_saving();
        }
        self.handle_timeout(clock::now(), shared);
        self.sockets.hand_to_lanes(self.id(), shared);
    }

    pub fn id(&self) -> TunnelId {
        self.device.identity().id
    }

    /// The reference expires when the tunnel stops.
    pub fn lifetime(&self) -> Weak<()> {
        Arc::downgrade(&self.lifetime)
    }

    /// Applies a `wg set`, or fails and changes nothing. `wg` gets only an error number, so the
    /// cause goes to the log.
    pub fn set(&mut self, change: Change, shared: &mut Shared) -> Result<(), Errno> {
        if shared.is_restarting {
            return Err(Errno::BUSY);
        }
        self.device.check_limits(&change).map_err(|message| {
            tracing::warn!("{message}");
            Errno::NOSPC
        })?;
        let listener = self.bind(&change).map_err(|error| {
            tracing::warn!("{}: {}", self.device.name(), error.to_line());
            error.errno().map_or(Errno::IO, Errno::from_raw_os_error)
        })?;
        let (id, port) = (self.id(), listener.as_ref().map(|it| it.port));
        with_stack_wipe(|| {
            (self.device).apply(clock::now(), change, port, || shared.new_peer_id(id))
        });
        self.finish_change(listener, shared);
        Ok(())
    }

    /// Applies a file, or fails and changes nothing. With `only`, the file must differ from the
    /// running one in no other peer, and all else keeps what `wg set` has changed.
    pub fn reload(
        &mut self,
        file: File,
        only: Option<PublicKey>,
        shared: &mut Shared,
    ) -> Result<(), Failure> {
        if self.sockets.is_with_lanes() {
            self.follow_device(shared);
        }
        let change = with_stack_wipe(|| match &only {
            Some(key) => self.device.diff_of_peer(&file, key),
            None => self.device.diff(&file),
        });
        let listener = self.change_host(&change, &file.settings, only.is_some())?;
        let (id, port) = (self.id(), listener.as_ref().map(|it| it.port));
        if self.sockets.is_with_lanes() {
            self.log_peers(&change, &file);
        }
        (self.sockets).set_transparent(!file.settings.source_addresses.is_empty());
        with_stack_wipe(|| {
            (self.device).reload(clock::now(), (file, change), port, || {
                shared.new_peer_id(id)
            })
        });
        self.finish_change(listener, shared);
        Ok(())
    }

    /// Does all of a reload that can fail. Returns the new sockets, if the change needs any.
    fn change_host(
        &mut self,
        change: &Change,
        file: &config::Tunnel,
        is_one_peer: bool,
    ) -> Result<Option<Listener>, Error> {
        let listener = self.bind(change)?;
        let port = listener.as_ref().map(|it| it.port);
        // During the start, the interface has just been set up for this file.
        if self.sockets.is_with_lanes()
            && let Err(error) =
                (self.interface).change(&self.device, self.sockets.tun(), file, port, is_one_peer)
        {
            let _ = self.sockets.set_mark(self.device.identity().mark);
            return Err(error);
        }
        Ok(listener)
    }

    /// Logs the peers that a reload adds and removes.
    fn log_peers(&self, change: &Change, new: &File) {
        let log = |verb, file: &File, keys: Vec<&PublicKey>| {
            let label = |&key: &&PublicKey| match file.peer_name(key) {
                Some(name) => format!("{name} ({key})"),
                None => key.to_string(),
            };
            let more = (keys.len() > MAX_NAMED).then(|| format!("{} more", keys.len() - MAX_NAMED));
            if !keys.is_empty() {
                let labels = keys.iter().take(MAX_NAMED).map(label).chain(more);
                tracing::info!("{}: peers {verb}: {}", self.device.name(), list(labels));
            }
        };
        let keys = |removes| {
            let changed = change.peers.iter().filter(move |it| it.removes == removes);
            changed.map(|it| &it.public_key)
        };
        let is_new = |key: &&PublicKey| self.device.peers().id(key).is_none();
        log("removed", self.device.file(), keys(true).collect());
        log("added", new, keys(false).filter(is_new).collect());
    }

    fn restore(&mut self, state: State, shared: &mut Shared) {
        let name = self.device.name();
        let Some(mut recovery) = state.recover(&self.device.file().settings) else {
            return tracing::warn!("{name} has a new key, so its state from before is dropped");
        };
        tracing::info!("{name} takes up the state of its last run");
        // The peers are restored even if another program has taken the port meanwhile.
        let listener = self.bind(&recovery.change).unwrap_or_else(|error| {
            tracing::warn!("{name}: {}", error.to_line());
            recovery.change.mark = None;
            None
        });
        let (id, port) = (self.id(), listener.as_ref().map(|it| it.port));
        with_stack_wipe(|| {
            (self.device).restore(clock::now(), recovery, port, || shared.new_peer_id(id))
        });
        self.finish_change(listener, shared);
    }

    /// Binds new sockets if the change needs them, and then sets its fwmark on the present ones.
    fn bind(&self, change: &Change) -> Result<Option<Listener>, Error> {
        let (port, mark) = (
            self.device.port_to_bind(change),
            self.device.mark_after(change),
        );
        let listener = port.map(|port| self.sockets.bind(port, mark)).transpose()?;
        if mark != self.device.identity().mark {
            self.sockets.set_mark(mark)?;
        }
        Ok(listener)
    }

    /// Switches to the new sockets, if there are any, and carries out the change's actions. The
    /// change's keys must have been wiped from the stack, or the padding of a new table or route
    /// could preserve them.
    fn finish_change(&mut self, listener: Option<Listener>, shared: &mut Shared) {
        let has_new_port = listener.is_some();
        if let Some(listener) = listener {
            provision::follow_listen_port(&self.interface.plan(&self.device))
                .unwrap_or_else(|error| tracing::warn!("{}", error.to_line()));
            let (identity, old_port) = (self.device.identity(), self.sockets.replace(listener));
            if self.sockets.is_with_lanes() {
                self.sockets.hand_to_lanes(identity.id, shared);
            }
            (shared.router.remove_tunnel(identity.ifindex, old_port))
                .unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        // Offload must learn of a new fwmark too. At the start, the first routing update tells it.
        if self.sockets.is_with_lanes() || has_new_port {
            self.update_fast_path(shared);
        }
        self.run_actions(shared);
    }

    pub fn receive(&mut self, now: Instant, inbox: &mut Inbox) {
        (self.sockets).receive(inbox, |from, bytes| {
            self.device.handle_datagram(now, from, bytes)
        });
    }

    /// Runs handshakes, timers and DNS lookups. Returns when to call it again.
    pub fn handle_timeout(&mut self, now: Instant, shared: &mut Shared) -> Option<Instant> {
        with_stack_wipe(|| self.device.handle_timeout(now));
        self.run_actions(shared);
        while shared.resolver.has_room()
            && let Some(query) = self.device.poll_name_query(now)
        {
            shared.resolver.resolve(self.id(), query);
        }
        self.device.poll_timeout(now)
    }

    /// Updates the peers' paths and the XDP program. `changed` has the destinations whose routes
    /// may differ.
    pub fn handle_routing_change(&mut self, changed: &PrefixTable<()>, shared: &mut Shared) {
        let cached = |peer| Some(shared.router.evaluate(self.route_cache.get(&peer)?));
        self.device.handle_routing_change(changed, cached);
        self.run_actions(shared);
        self.update_fast_path(shared);
    }

    /// Tells the XDP program and offload of the tunnel's device, port and fwmark.
    fn update_fast_path(&mut self, shared: &mut Shared) {
        shared.router.set_tunnel(self.device.identity());
        self.sockets.set_sampling(shared.router.udp_filter());
    }

    pub fn run_actions(&mut self, shared: &mut Shared) {
        (self.clock_mark).note(self.device.protocol().latest_timestamp());
        while let Some(action) = self.device.poll_action() {
            match action {
                Action::Send { to, message, tos } => {
                    self.sockets.send(self.device.name(), &to, tos, &message);
                }
                Action::Update(update) => shared.lanes.send(update),
                Action::Command(peer, command) => shared.lanes.command(peer, command),
                Action::SetPath(peer, path) => shared.lanes.set_path(peer, path),
                Action::RemovePeer(id, indices) => {
                    watchdog::note_progress();
                    self.route_cache.remove(&id.peer);
                    self.earlier.forget_peer(id.peer);
                    self.sockets.allow_gso(self.device.allows_gso());
                    shared.lanes.remove_peer(id, indices);
                }
                Action::LookUpRoute(query) => self.look_up_route(query, shared),
                Action::RefreshNeighbour(peer) => {
                    let next_hop = self.route_cache.get(&peer).and_then(|it| it.neighbour());
                    next_hop
                        .into_iter()
                        .for_each(|it| shared.router.refresh_neighbour(it));
                }
                Action::SetCarrier(is_on) => match self.set_carrier(is_on) {
                    Ok(()) => self.device.handle_carrier(is_on),
                    Err(error) => tracing::warn!("{}", error.to_line()),
                },
                Action::SaveState => with_stack_wipe(|| self.save_state()),
            }
        }
    }

    fn set_carrier(&self, is_on: bool) -> Result<(), Error> {
        let name = self.device.name();
        if self.interface.is_moved() {
            let set = self.sockets.tun().set_carrier(is_on);
            return set.to(format_args!("set the carrier of {name}"));
        }
        provision::set_carrier(name, self.interface.index, is_on)
    }

    fn look_up_route(&mut self, query: RouteQuery, Shared { router, .. }: &mut Shared) {
        watchdog::note_progress();
        let route = router.look_up(self.device.identity(), query);
        let nat = query.checks_nat.then(|| router.nat(&route));
        self.device
            .handle_route(query, router.evaluate(&route), nat);
        self.route_cache.insert(query.peer, Box::new(route));
        // The next actions may bring the keys with which the lanes start to send.
        self.sockets.allow_gso(self.device.allows_gso());
    }

    pub fn save_state(&mut self) {
        let start = clock::now();
        let state = self.device.state(start, clock::wall());
        let written = state_record(self.device.name()).write(&state);
        let outcome = written.map_err(|failure| failure.to_string());
        (self.device).handle_saved(&state, start..clock::now(), outcome);
    }

    /// The file that `SaveConfig` is to write. A moved interface leaves its addresses as they are.
    pub fn live_file(&mut self, shared: &mut Shared) -> config::Tunnel {
        self.follow_device(shared);
        let addresses = shared.router.view().addresses.iter();
        let own = addresses.filter(|it| it.device == self.interface.index);
        let own = match self.interface.is_moved() {
            true => self.device.file().settings.addresses.clone(),
            false => own.map(|it| it.net).collect(),
        };
        (self.device.file()).updated(self.device.snapshot(), own, self.interface.mtu)
    }
}

/// The seed comes straight from Linux. A generator in our memory could be run backwards to the
/// seed, from which every ephemeral key follows.
fn seed() -> Result<[u8; 32], Error> {
    let mut seed = [0; 32];
    let filled = SysRng.try_fill_bytes(&mut seed);
    filled
        .map_err(std::io::Error::other)
        .to("get random bytes")?;
    Ok(seed)
}
