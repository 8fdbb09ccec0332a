//! When to look up the route to each peer's endpoint, and which path and source address follow.
//!
//! A route is looked up when the endpoint changes, when the host's routes to it change, and once
//! per tick while the peer is in use: a new path MTU or NAT entry causes no netlink event.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::net::{IpAddr, SocketAddr};

use tightwire_dataplane::{Path, PeerPath, PeerRef, PortRoute};
use tightwire_packet::PrefixTable;
use tightwire_protocol::{Endpoint, PeerId, SourceAddresses};

use crate::action::ActionQueue;
use crate::{Action, Peers};

/// Peers in use to look up in one tick: about 10 ms of work. The others wait for a later tick.
const LOOKUPS_PER_TICK: usize = 1024;

/// Asks for the route of a UDP datagram from the device's port, with its fwmark.
#[derive(Clone, Copy)]
pub struct RouteQuery {
    pub peer: PeerId,
    pub source: Option<IpAddr>,
    pub destination: SocketAddr,
    /// Whether to ask conntrack too. An idle peer's entry may have expired, so this is set only
    /// for a peer that has just sent or received.
    pub checks_nat: bool,
    is_in_use: bool,
}

#[derive(Clone, Default)]
pub struct Route {
    /// The outgoing interface, if the route has a next hop.
    pub ifindex: Option<u32>,
    /// Whether that interface is a Tightwire tunnel.
    pub enters_tunnel: bool,
    /// How a lane can send along this route, regardless of NAT and loops.
    pub path: Path,
}

/// Whether the host translates the encrypted packets to a peer.
#[derive(Clone, Copy, PartialEq)]
pub enum Nat {
    None,
    /// The packets take the kernel path unless their flow is offloaded.
    Translated,
    /// As `Translated`, and the socket must not use GSO.
    TranslatedWithoutGso,
}

/// The routing part of a peer's record.
pub(crate) struct PeerRoute {
    peer: PeerRef,
    endpoint: Endpoint,
    route: Route,
    /// Whether `route` is from the endpoint's local address. If not, routing chose the source.
    keeps_source: bool,
    /// The outgoing interface of the last usable route from the endpoint's local address.
    source_ifindex: Option<u32>,
    /// The last source address that was given up because the route moved to another interface.
    abandoned_source: Option<IpAddr>,
    nat: Nat,
    is_loop: bool,
    is_in_use: bool,
    /// What the lanes have been told.
    published: Option<PeerPath>,
}

impl PeerRoute {
    pub fn ifindex(&self) -> Option<u32> {
        self.route.ifindex
    }

    pub fn destination(&self) -> IpAddr {
        self.endpoint.remote().ip()
    }

    pub fn path(&self) -> Option<&Path> {
        self.published.as_ref().map(|it| &it.path)
    }

    /// The peer's ID, if its source address is not among `addresses`.
    pub fn lacks_source(&self, addresses: &BTreeSet<IpAddr>) -> Option<PeerId> {
        (!addresses.contains(&self.endpoint.local()?)).then_some(self.peer.peer)
    }

    fn query(&self) -> RouteQuery {
        RouteQuery {
            peer: self.peer.peer,
            source: self.endpoint.local(),
            destination: self.endpoint.remote(),
            checks_nat: false,
            is_in_use: false,
        }
    }

    /// Returns whether the route has moved off the interface on which the peer's packets arrive.
    fn note_interface(&mut self, ifindex: u32) -> bool {
        let earlier = self.source_ifindex.replace(ifindex);
        let has_moved =
            earlier.is_some_and(|it| it != ifindex) && self.endpoint.device() != Some(ifindex);
        if has_moved {
            self.abandoned_source = self.endpoint.local().or(self.abandoned_source);
        }
        has_moved
    }

    /// If replies would leave by another interface than the peer's packets arrive on, routing
    /// chooses the IPv4 source, as in kernel WireGuard. An IPv6 source stays, unless it was
    /// abandoned and a late packet has brought it back.
    fn must_drop_source(&self, ifindex: u32, pinned: SourceAddresses) -> bool {
        let may_drop = |source: IpAddr| source.is_ipv4() || Some(source) == self.abandoned_source;
        self.endpoint.device().is_some_and(|it| it != ifindex)
            && self.endpoint.local().is_some_and(may_drop)
            && self.endpoint.local() != pinned.towards(self.endpoint.remote())
    }
}

/// Indexes into the peers' [`PeerRoute`]s, and the actions that follow from changing those.
#[derive(Default)]
pub(crate) struct Routes {
    actions: ActionQueue,
    /// These follow `actions`, so that each lookup's path reaches the lanes before the next lookup.
    lookups: VecDeque<RouteQuery>,
    /// The configured source addresses, which are used whichever interface the route has.
    pub pinned: SourceAddresses,
    /// Each peer is here at most once, unless its ID has been reused.
    in_use: VecDeque<PeerId>,
    /// The endpoints whose local address must not be the source of a handshake message.
    asymmetric: HashSet<Endpoint>,
    without_gso: HashSet<PeerId>,
    /// The peers whose endpoints are routed into a tunnel.
    nested: BTreeSet<PeerId>,
    /// Whether a loop may have formed or ended.
    has_nesting_changed: bool,
}

impl Routes {
    pub fn poll_action(&mut self) -> Option<Action> {
        if self.lookups.is_empty() {
            self.lookups.shrink_to_fit();
        }
        (self.actions.pop()).or_else(|| self.lookups.pop_front().map(Action::LookUpRoute))
    }

    /// The path is always published anew: a lane forgets it whenever the peer roams.
    pub fn set_endpoint(&mut self, peers: &mut Peers, id: PeerRef, endpoint: Endpoint) {
        let Some(peer) = peers.get_mut(id.peer) else {
            return;
        };
        let old = peer.route.take().inspect(|old| self.unindex(old));
        let entry = peer.route.insert(Box::new(PeerRoute {
            peer: id,
            endpoint,
            route: Route::default(),
            keeps_source: true,
            source_ifindex: None,
            abandoned_source: old.as_ref().and_then(|old| old.abandoned_source),
            nat: Nat::None,
            is_loop: old.as_ref().is_some_and(|old| old.is_loop),
            is_in_use: old.is_some_and(|old| old.is_in_use),
            published: None,
        }));
        self.lookups.push_back(RouteQuery {
            checks_nat: true,
            ..entry.query()
        });
    }

    pub fn unindex(&mut self, entry: &PeerRoute) {
        self.asymmetric.remove(&entry.endpoint);
        self.without_gso.remove(&entry.peer.peer);
        self.has_nesting_changed |= self.nested.remove(&entry.peer.peer);
    }

    pub fn note_use(&mut self, peers: &mut Peers, id: PeerId) {
        if let Some(entry) = entry(peers, id)
            && !std::mem::replace(&mut entry.is_in_use, true)
        {
            self.in_use.push_back(id);
        }
    }

    pub fn look_up_peers_in_use(&mut self, peers: &mut Peers) {
        let count = self.in_use.len().min(LOOKUPS_PER_TICK);
        for id in self.in_use.drain(..count) {
            if let Some(entry) = entry(peers, id) {
                entry.is_in_use = false;
                self.lookups.push_back(RouteQuery {
                    checks_nat: true,
                    is_in_use: true,
                    ..entry.query()
                });
            }
        }
    }

    /// Looks up the endpoints in `changed`, and those for which `cached` has no route.
    pub fn refresh(
        &mut self,
        peers: &mut Peers,
        changed: &PrefixTable<()>,
        cached: impl Fn(PeerId) -> Option<Route>,
    ) {
        for entry in peers.routes_mut() {
            let is_valid = changed.lookup(entry.destination()).is_none();
            match is_valid.then(|| cached(entry.peer.peer)).flatten() {
                Some(route) => self.set_route(entry, route),
                None => self.lookups.push_back(entry.query()),
            }
        }
    }

    /// Returns whether the peer must give up its source address, because the route has moved.
    pub fn handle_route(
        &mut self,
        peers: &mut Peers,
        query: RouteQuery,
        route: Route,
        nat: Option<Nat>,
    ) -> bool {
        let Some(entry) = entry(peers, query.peer) else {
            return false;
        };
        entry.nat = nat.unwrap_or(entry.nat);
        match entry.nat {
            Nat::TranslatedWithoutGso => self.without_gso.insert(query.peer),
            Nat::None | Nat::Translated => self.without_gso.remove(&query.peer),
        };
        let keeps_source = query.source == entry.endpoint.local();
        let ifindex = route.ifindex.filter(|_| keeps_source);
        let has_moved = ifindex.is_some_and(|it| entry.note_interface(it));
        if ifindex.is_some_and(|it| entry.must_drop_source(it, self.pinned)) {
            self.lookups.push_front(RouteQuery {
                source: None,
                checks_nat: false,
                ..query
            });
            return has_moved;
        }
        entry.keeps_source = keeps_source;
        self.has_nesting_changed |= route.enters_tunnel;
        self.set_route(entry, route);
        if query.is_in_use && matches!(entry.path(), Some(Path::Port(_))) {
            self.actions.push(Action::RefreshNeighbour(query.peer));
        }
        has_moved
    }

    /// The endpoint for a handshake message, without a source address that has been dropped.
    pub fn for_handshake(&self, endpoint: Endpoint) -> Endpoint {
        match self.asymmetric.contains(&endpoint) {
            true => endpoint.without_local(),
            false => endpoint,
        }
    }

    pub fn allows_gso(&self) -> bool {
        self.without_gso.is_empty()
    }

    pub fn nested_peers(&self) -> impl Iterator<Item = PeerId> {
        self.nested.iter().copied()
    }

    pub fn note_new_allowed_ips(&mut self) {
        self.has_nesting_changed = true;
    }

    pub fn take_nesting_change(&mut self) -> bool {
        std::mem::take(&mut self.has_nesting_changed)
    }

    pub fn set_loop(&mut self, peers: &mut Peers, id: PeerId, is_loop: bool) {
        if let Some(entry) = entry(peers, id) {
            entry.is_loop = is_loop;
            self.publish(entry);
        }
    }

    fn set_route(&mut self, entry: &mut PeerRoute, route: Route) {
        self.has_nesting_changed |= match route.enters_tunnel {
            true => self.nested.insert(entry.peer.peer),
            false => self.nested.remove(&entry.peer.peer),
        };
        entry.is_loop &= route.enters_tunnel;
        entry.route = route;
        self.publish(entry);
    }

    /// Tells the lanes if the peer's path has changed.
    fn publish(&mut self, entry: &mut PeerRoute) {
        let (endpoint, keeps_source) = (entry.endpoint, entry.keeps_source);
        let path = match &entry.route.path {
            _ if entry.is_loop => Path::Loop,
            Path::Port(route) => Path::Port(PortRoute {
                is_translated: entry.nat != Nat::None,
                ..route.clone()
            }),
            path => path.clone(),
        };
        let path = PeerPath {
            endpoint,
            keeps_source,
            path,
        };
        if entry.published.as_ref() == Some(&path) {
            return;
        }
        if entry.is_loop {
            tracing::warn!(target: "recurring",
                "the route to the endpoint {} leads into its own tunnel, so that peer gets \
                 nothing; take the address out of `allowed_ips`, or give it a route of its own",
                endpoint.remote()
            );
        }
        match keeps_source {
            true => self.asymmetric.remove(&endpoint),
            false => self.asymmetric.insert(endpoint),
        };
        entry.published = Some(path.clone());
        self.actions.push(Action::SetPath(entry.peer, path));
    }
}

fn entry(peers: &mut Peers, id: PeerId) -> Option<&mut PeerRoute> {
    peers.get_mut(id)?.route.as_deref_mut()
}
