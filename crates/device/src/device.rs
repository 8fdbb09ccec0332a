//! The device: passes each input to the parts that it concerns, and orders their actions.

pub mod handover;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tightwire_config::{self as config, limits};
use tightwire_dataplane::{Path, PeerRef, Report, TunnelId, Update};
use tightwire_packet::PrefixTable;
use tightwire_protocol::limits::REJECT_AFTER_TIME;
use tightwire_protocol::{
    self as protocol, Endpoint, Instant, PeerConfig, PeerId, PrivateKey, ProbeError, PublicKey,
    SourceAddresses,
};

use crate::action::ActionQueue;
use crate::dns::Dns;
use crate::failover::Failover;
use crate::routes::Routes;
use crate::state::schedule::SaveSchedule;
use crate::state::{Recovery, State};
use crate::{
    Action, Change, File, NameAnswer, NameQuery, Nat, PeerChange, PeerSnapshot, Peers, Route,
    RouteQuery, Snapshot,
};

/// Handshake messages to process in one round: about two milliseconds of work.
const HANDSHAKE_BUDGET: usize = 16;

/// How the lanes and Linux identify a tunnel and its packets.
#[derive(Clone, Copy, PartialEq)]
pub struct Identity {
    pub id: TunnelId,
    /// The index of the tunnel's network interface, or zero while that is in another namespace.
    pub ifindex: u32,
    pub listen_port: u16,
    pub mark: Option<u32>,
}

/// See the [crate's documentation](crate) for the calling order.
pub struct Device {
    identity: Identity,
    is_port_random: bool,
    private_key: Option<PrivateKey>,
    /// The file as it was last applied.
    file: File,
    protocol: protocol::Tunnel,
    has_handshake_backlog: bool,
    pub(crate) peers: Peers,
    pub(crate) routes: Routes,
    dns: Dns,
    failover: Failover,
    saving: SaveSchedule,
    /// The saved endpoints of peers that a hook or a manager has yet to add again, each with whether
    /// the peer was active. They are dropped at the given time.
    awaited: (HashMap<PublicKey, (SocketAddr, bool)>, Instant),
    /// During a restart, the peers whose endpoints were edited in the file.
    moved_by_file: HashSet<PeerId>,
    /// The actions that follow those of `routes` and `protocol`.
    actions: ActionQueue,
}

// Configuration.
impl Device {
    /// The device has no key or peers until its first [`reload`](Self::reload).
    ///
    /// Every ephemeral key comes from `seed`, so it must be secret and unpredictable. Handshake
    /// timestamps will be later than `min_timestamp`, which is in Unix time.
    pub fn new(
        identity: Identity,
        file: Arc<config::Tunnel>,
        seed: [u8; 32],
        min_timestamp: Duration,
    ) -> Self {
        let mut protocol = protocol::Tunnel::without_key(seed);
        protocol.raise_timestamps(min_timestamp);
        Self {
            identity,
            is_port_random: file.listen_port.is_none(),
            private_key: None,
            protocol,
            has_handshake_backlog: false,
            peers: Peers::default(),
            routes: Routes::default(),
            dns: Dns::default(),
            failover: Failover::new(&file),
            saving: SaveSchedule::default(),
            awaited: Default::default(),
            moved_by_file: HashSet::new(),
            actions: ActionQueue::default(),
            file: File::new(file),
        }
    }

    /// The error is a message with the cause and the cure.
    pub fn check_limits(&self, change: &Change) -> Result<(), String> {
        let checked = (self.peers).check_limits(change, limits::PEERS, limits::PREFIXES);
        let name = self.name();
        checked
            .map_err(|it| format!("{name} can have at most {it}; spread them over several tunnels"))
    }

    /// The port to bind, if `change` needs new sockets. Zero stands for a random port.
    pub fn port_to_bind(&self, change: &Change) -> Option<u16> {
        change.listen_port.filter(|&port| match port {
            0 => !self.is_port_random,
            _ => port != self.identity.listen_port,
        })
    }

    pub fn mark_after(&self, change: &Change) -> Option<u32> {
        change.mark.or(self.identity.mark).filter(|&mark| mark != 0)
    }

    /// `bound_port` is the port of the new sockets, if the change needed any. `new_peer_id`
    /// allocates the ID for each peer that is added.
    pub fn apply(
        &mut self,
        now: Instant,
        change: Change,
        bound_port: Option<u16>,
        mut new_peer_id: impl FnMut() -> PeerId,
    ) {
        let old = self.identity;
        self.identity.listen_port = bound_port.unwrap_or(old.listen_port);
        self.identity.mark = self.mark_after(&change);
        self.is_port_random = (change.listen_port).map_or(self.is_port_random, |port| port == 0);
        if self.identity != old {
            // Routing rules may match on the port and the fwmark, so no cached route is valid.
            self.handle_routing_change(&PrefixTable::default(), |_| None);
        }
        if change.replaces_peers {
            let all: Vec<_> = self.peers.iter().map(|(id, _)| id).collect();
            all.into_iter().for_each(|id| self.remove_peer(id));
        }
        if let Some(key) = change.private_key.filter(|key| *key != self.private_key) {
            self.set_private_key(now, key);
        }
        for peer in change.peers {
            let (key, has_endpoint) = (peer.public_key, matches!(peer.endpoint, Some(Some(_))));
            self.change_peer(now, peer, &mut new_peer_id);
            if let Some((at, was_active)) = self.awaited.0.remove(&key) {
                self.restore_endpoint(now, &key, Some(at).filter(|_| !has_endpoint), was_active);
            }
        }
        let size = self.peers.count().max(self.peers.prefix_count());
        self.saving.note_new_settings(size);
    }

    /// The change to pass to [`reload`](Self::reload) with this file.
    pub fn diff(&self, file: &File) -> Change {
        self.file.diff(&self.peers, file)
    }

    /// Like [`diff`](Self::diff), but leaves alone what `wg set` has changed outside this peer.
    pub fn diff_of_peer(&self, file: &File, key: &PublicKey) -> Change {
        self.file.diff_of_peer(&self.peers, file, key)
    }

    /// Like [`apply`](Self::apply), and also adopts the file's settings that `wg` cannot change.
    pub fn reload(
        &mut self,
        now: Instant,
        (file, change): (File, Change),
        bound_port: Option<u16>,
        new_peer_id: impl FnMut() -> PeerId,
    ) {
        self.file = file;
        let settings = &self.file.settings;
        let clamp_mss = Update::ClampMss(self.identity.id, settings.clamp_mss);
        self.actions.push(Action::Update(clamp_mss));
        self.routes.pinned = SourceAddresses::new(&settings.source_addresses);
        self.protocol.set_sources(self.routes.pinned);
        // This precedes the peers, so that a standby never initiates a handshake with them.
        (self.protocol).set_standby(now, self.failover.update_role(settings));
        self.protocol.probe_peers(now, settings.multipath);
        self.apply(now, change, bound_port, new_peer_id);
    }

    fn set_private_key(&mut self, now: Instant, key: Option<PrivateKey>) {
        let own_key = key.as_ref().map(PrivateKey::public_key);
        if let Some(itself) = own_key.and_then(|key| self.peers.id(&key)) {
            self.remove_peer(itself);
        }
        self.protocol.set_private_key(now, key.as_ref());
        self.private_key = key;
    }

    fn change_peer(&mut self, now: Instant, change: PeerChange, new_id: impl FnOnce() -> PeerId) {
        let key = change.public_key;
        let id = match self.peers.id(&key) {
            Some(id) if change.removes => return self.remove_peer(id),
            Some(id) => id,
            None if change.removes || change.only_updates => return,
            // The kernel ignores its own key too, so that all of a mesh can get the same list.
            None if Some(key) == self.protocol.public_key() => return,
            None => self.add_peer(now, new_id(), key),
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
        match endpoint {
            Some(config::Endpoint::Address(address)) => {
                self.protocol.set_endpoint(now, id, address);
                // `wg syncconf` resolves host names itself, which must not replace the name.
                if (peer.resolution.as_ref()).is_some_and(|it| it.resolves_to(address)) {
                    return;
                }
                peer.resolution = None;
            }
            Some(config::Endpoint::Name { .. }) => self.dns.start(now, id, peer),
            None => peer.resolution = None,
        }
        peer.endpoint = endpoint;
    }

    fn add_peer(&mut self, now: Instant, id: PeerId, public_key: PublicKey) -> PeerId {
        let blank = PeerConfig {
            public_key,
            preshared_key: None,
            endpoint: None,
            persistent_keepalive: None,
        };
        (self.protocol.add_peer(now, id, blank)).expect("the key and the ID are new");
        self.peers.insert(id, public_key);
        id
    }

    fn remove_peer(&mut self, id: PeerId) {
        if let Some(route) = self.peers.remove(id).and_then(|peer| peer.route) {
            self.routes.unindex(&route);
        }
        let indices = self.protocol.remove_peer(id);
        (self.actions).push(Action::RemovePeer(self.peer_ref(id), indices));
    }
}

// Events.
impl Device {
    /// Says that `now` is `unix` after the Unix epoch.
    pub fn set_wall_clock(&mut self, now: Instant, unix: Duration) {
        self.protocol.set_wall_clock(now, unix);
    }

    /// Takes any datagram that is not a data message. [`Self::handle_timeout`] processes it.
    pub fn handle_datagram(&mut self, now: Instant, from: Endpoint, message: &[u8]) {
        self.protocol.handle_datagram(now, from, message);
    }

    pub fn handle_report(&mut self, now: Instant, report: Report) {
        match report {
            Report::Event(_, peer, event) => self.protocol.handle_event(now, peer, event),
            Report::Activity(_, peer, activity) => {
                if activity.tx_bytes() > 0 {
                    self.routes.note_use(&mut self.peers, peer);
                }
                self.protocol.handle_activity(peer, activity);
            }
        }
    }

    /// Processes queued handshake messages, and runs the timers. Calling it early does no harm.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.has_handshake_backlog = self.protocol.process_handshakes(now, HANDSHAKE_BUDGET);
        self.protocol.handle_timeout(now);
        while let Some(notice) = self.protocol.poll_notice() {
            self.log_notice(now, notice);
        }
        self.dns.now = now;
        let is_alive = !self.file.settings.multipath || self.protocol.has_live_peer();
        if now >= self.awaited.1 && !self.awaited.0.is_empty() {
            self.awaited = Default::default();
        }
        if is_alive != self.failover.has_carrier() && !self.protocol.is_suspended() {
            self.actions.push(Action::SetCarrier(is_alive));
        }
        (self.saving).handle_timeout(now, self.protocol.counters().completed());
    }

    /// See [`protocol::Tunnel::probe`].
    pub fn probe(&mut self, now: Instant, key: &PublicKey) -> Result<Instant, ProbeError> {
        let id = self.peers.id(key).ok_or(ProbeError::UnknownPeer)?;
        self.protocol.probe(now, id)
    }

    /// To be called about once a second. It rechecks the routes of the peers in use.
    pub fn handle_tick(&mut self) {
        self.routes.look_up_peers_in_use(&mut self.peers);
    }

    /// `nat` is conntrack's answer, if the query [asked](RouteQuery::checks_nat) for one.
    pub fn handle_route(&mut self, query: RouteQuery, route: Route, nat: Option<Nat>) {
        if (self.routes).handle_route(&mut self.peers, query, route, nat) {
            self.protocol.forget_source(query.peer);
        }
    }

    /// The host's routes to the addresses in `changed` may differ, and so may any neighbour or
    /// port. For the other peers, `cached` evaluates the last lookup's result again.
    pub fn handle_routing_change(
        &mut self,
        changed: &PrefixTable<()>,
        cached: impl Fn(PeerId) -> Option<Route>,
    ) {
        self.routes.refresh(&mut self.peers, changed, cached);
    }

    /// `addresses` are all that the host can send from now.
    pub fn handle_addresses(&mut self, now: Instant, addresses: &Arc<BTreeSet<IpAddr>>) {
        self.failover.set_host_addresses(Arc::clone(addresses));
        (self.protocol).set_standby(now, self.failover.update_role(&self.file.settings));
        for peer in (self.peers.routes_mut()).filter_map(|it| it.lacks_source(addresses)) {
            self.protocol.forget_source(peer);
        }
    }

    pub fn handle_name_answer(&mut self, now: Instant, answer: NameAnswer) {
        if let Some(id) = self.peers.id(&answer.query.peer)
            && let Some(peer) = self.peers.get_mut(id)
            && let Some(status) = self.protocol.peer_status(id)
            && let Some(address) = self.dns.handle_answer(now, id, peer, status, answer)
        {
            self.protocol.set_endpoint(now, id, address);
        }
    }

    pub fn handle_carrier(&mut self, has_carrier: bool) {
        (self.failover).handle_carrier(&self.file.settings.name, has_carrier);
    }
}

// Outputs.
impl Device {
    pub fn poll_action(&mut self) -> Option<Action> {
        loop {
            // A new endpoint's path must reach the lanes before the keys that follow it.
            if let Some(action) = self.routes.poll_action() {
                return Some(action);
            }
            match self.protocol.poll_action() {
                Some(protocol::Action::Send { to, message, tos }) => {
                    let to = self.routes.for_handshake(to);
                    return Some(Action::Send { to, message, tos });
                }
                Some(protocol::Action::Command { peer, command }) => {
                    return Some(Action::Command(self.peer_ref(peer), command));
                }
                Some(protocol::Action::EndpointChanged { peer, endpoint }) => {
                    let peer = self.peer_ref(peer);
                    self.routes.set_endpoint(&mut self.peers, peer, endpoint);
                    self.saving.note_change();
                }
                Some(protocol::Action::Lost { peer: id }) => {
                    if let Some(peer) = self.peers.get_mut(id) {
                        self.dns.handle_lost(id, peer);
                    }
                }
                None => break,
            }
        }
        let action = self.actions.pop().or_else(|| self.poll_allowed_ips());
        action.or_else(|| self.saving.take_request().then_some(Action::SaveState))
    }

    /// The table is sent after the peers' endpoints, so that a lane never selects a new peer
    /// before it has that peer's endpoint.
    fn poll_allowed_ips(&mut self) -> Option<Action> {
        let table = self.peers.take_new_table()?;
        self.routes.note_new_allowed_ips();
        Some(Action::Update(Update::AllowedIps(self.identity.id, table)))
    }

    /// The next host name to resolve. A caller that has no room for it may poll in a later round.
    pub fn poll_name_query(&mut self, now: Instant) -> Option<NameQuery> {
        self.dns.poll_query(now, &mut self.peers)
    }

    /// When the next round is due. Any input may change it.
    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let deadlines = [
            self.has_handshake_backlog.then_some(now),
            self.protocol.poll_timeout(),
            self.dns.poll_timeout(now),
            self.saving.due(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Whether the device's sockets may use UDP GSO. A route lookup can change it.
    pub fn allows_gso(&self) -> bool {
        self.routes.allows_gso()
    }
}

// Saving and restoring.
impl Device {
    /// From now on the device asks for its state to be saved. An earlier run's state must have
    /// been restored, since it will be overwritten.
    pub fn enable_saving(&mut self) {
        self.saving.enable();
    }

    pub fn state(&self, now: Instant, unix: Duration) -> State {
        self.state_under(&self.file.settings, now, unix)
    }

    /// The state as it differs from `file`, which `SaveConfig` may have written.
    pub fn state_under(&self, file: &config::Tunnel, now: Instant, unix: Duration) -> State {
        let oldest_session = unix.saturating_sub(REJECT_AFTER_TIME);
        let is_active = |id| {
            let handshake = (self.protocol.peer_status(id)).and_then(|it| it.latest_handshake);
            let restored_at = self.peers.get(id).and_then(|it| it.restored_at);
            handshake > Some(oldest_session)
                || restored_at.is_some_and(|at| now < at + REJECT_AFTER_TIME)
        };
        let is_active = |key: &PublicKey| self.peers.id(key).is_some_and(is_active);
        State::of(file, self.snapshot(), is_active)
    }

    /// `time` is when taking the state began, and when storing it ended.
    pub fn handle_saved(
        &mut self,
        state: &State,
        time: Range<Instant>,
        outcome: Result<(), String>,
    ) {
        (self.saving).handle_saved(&self.file.settings.name, state, time, outcome);
    }

    /// Why the last save failed, with the cure.
    pub fn saving_failure(&self) -> Option<&str> {
        self.saving.failure()
    }

    /// Like [`apply`](Self::apply), and also initiates a handshake with each peer that was active.
    /// To be called after the first [`reload`](Self::reload).
    pub fn restore(
        &mut self,
        now: Instant,
        mut recovery: Recovery,
        bound_port: Option<u16>,
        new_peer_id: impl FnMut() -> PeerId,
    ) {
        if let Err(message) = self.check_limits(&recovery.change) {
            tracing::warn!("{message}");
            recovery.change.peers.clear();
        }
        // A port that was chosen at random still counts as random when it is bound again.
        recovery.change.listen_port = None;
        self.apply(now, recovery.change, bound_port, new_peer_id);
        for (key, endpoint, was_active) in recovery.endpoints {
            match self.peers.id(&key) {
                Some(_) => self.restore_endpoint(now, &key, Some(endpoint), was_active),
                None => _ = self.awaited.0.insert(key, (endpoint, was_active)),
            }
        }
        self.awaited.1 = now + REJECT_AFTER_TIME;
    }

    fn restore_endpoint(
        &mut self,
        now: Instant,
        key: &PublicKey,
        at: Option<SocketAddr>,
        was_active: bool,
    ) {
        let Some(id) = self.peers.id(key) else {
            return;
        };
        let (Some(peer), Some(status)) = (self.peers.get_mut(id), self.protocol.peer_status(id))
        else {
            return;
        };
        // For an idle peer, a name that has just been resolved is better than an old address.
        if let Some(at) = at
            && (was_active || peer.resolution.is_none() || status.endpoint.is_none())
        {
            self.protocol.set_endpoint(now, id, at);
        }
        if was_active {
            peer.restored_at = Some(now);
            self.initiate(now, id);
        }
    }

    /// Starts a handshake, although no packet waits for one.
    pub fn initiate(&mut self, now: Instant, peer: PeerId) {
        self.protocol.initiate(now, peer);
    }
}

// Status.
impl Device {
    pub fn name(&self) -> &str {
        &self.file.settings.name
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    pub fn set_ifindex(&mut self, ifindex: u32) {
        self.identity.ifindex = ifindex;
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    /// For reading the public key, the handshake counters and each peer's status.
    pub fn protocol(&self) -> &protocol::Tunnel {
        &self.protocol
    }

    /// The path to the peer that the lanes have.
    pub fn path(&self, peer: PeerId) -> Option<&Path> {
        self.peers.get(peer)?.route.as_ref()?.path()
    }

    pub fn is_standby(&self) -> bool {
        self.failover.is_standby()
    }

    /// Whether the peer answers. Only a multipath member probes its peer, so others return `None`.
    pub fn is_alive(&self) -> Option<bool> {
        (self.file.settings.multipath).then_some(self.failover.has_carrier())
    }

    pub fn snapshot(&self) -> Snapshot {
        let peers = self.peers.iter().filter_map(|(id, peer)| {
            let status = self.protocol.peer_status(id)?;
            Some(PeerSnapshot {
                settings: peer.settings(self.file.peer_name(&peer.public_key)),
                endpoint: status.endpoint.map(|it| it.remote()),
                latest_handshake: status.latest_handshake.unwrap_or(Duration::ZERO),
                rx_bytes: status.rx_bytes,
                tx_bytes: status.tx_bytes,
            })
        });
        Snapshot {
            private_key: self.private_key.clone(),
            listen_port: self.identity.listen_port,
            mark: self.identity.mark,
            peers: peers.collect(),
        }
    }

    fn peer_ref(&self, peer: PeerId) -> PeerRef {
        PeerRef::new(self.identity.id, peer)
    }
}
