//! Keeps the lane told of the way to each peer of a tunnel.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::net::IpAddr;

use tightwire_dataplane::{Lanes, Path, PeerPath, PeerRef};
use tightwire_host::firewall::OuterNat;
use tightwire_host::netlink::Flow;
use tightwire_host::provision;
use tightwire_host::routing::{self, EndpointRoute};
use tightwire_packet::PrefixTable;
use tightwire_protocol::{Endpoint, PeerId, Sources};

use super::router::Router;
use super::tunnel::Identity;

/// Busy peers to ask Linux about each second: about 10 ms of work. The others wait their turn.
const CHECK_BUDGET: usize = 1024;

pub struct PeerRoutes {
    tunnel: Identity,
    /// By peer.
    entries: Vec<Option<Box<Entry>>>,
    /// Each at most once, unless its number has been reused.
    in_use: VecDeque<PeerId>,
    stale_sources: Vec<PeerId>,
    /// The endpoints whose local addresses are not to be used.
    asymmetric: HashSet<Endpoint>,
    /// The peers with [`OuterNat::TranslatedWithoutGso`].
    without_gso: HashSet<PeerId>,
    /// These are used whichever device the route leads through.
    pinned: Sources,
    /// The peers whose endpoints are routed into a tunnel.
    nested: HashSet<PeerId>,
    /// Something has changed that may make or break a loop.
    has_nesting_changed: bool,
}

struct Entry {
    endpoint: Endpoint,
    route: EndpointRoute,
    /// That of the last route from the endpoint's local address that had one.
    device: Option<u32>,
    /// The last source that was dropped because the route had moved.
    given_up: Option<IpAddr>,
    nat: OuterNat,
    /// What the lane has been told.
    path: Option<PeerPath>,
    is_in_use: bool,
    is_loop: bool,
}

impl PeerRoutes {
    pub fn new(tunnel: Identity) -> Self {
        Self {
            tunnel,
            entries: Vec::new(),
            in_use: VecDeque::new(),
            stale_sources: Vec::new(),
            asymmetric: HashSet::new(),
            without_gso: HashSet::new(),
            pinned: Sources::default(),
            nested: HashSet::new(),
            has_nesting_changed: false,
        }
    }

    pub fn pin(&mut self, sources: Sources) {
        self.pinned = sources;
    }

    /// Always tells the lane, which forgets a path when the peer moves, even there and back.
    pub fn set_endpoint(
        &mut self,
        peer: PeerId,
        endpoint: Endpoint,
        router: &mut Router,
        lanes: &Lanes,
    ) {
        let old = self.take(peer);
        let route = router.ask(self.tunnel.flow_to(endpoint));
        let mut entry = Entry {
            endpoint,
            device: route.neighbour().map(|next| next.device),
            route,
            given_up: old.as_ref().and_then(|old| old.given_up),
            nat: OuterNat::None,
            path: None,
            is_loop: old.as_ref().is_some_and(|old| old.is_loop),
            is_in_use: old.is_some_and(|old| old.is_in_use),
        };
        entry.drop_asymmetric_source(self.pinned, router);
        self.entries[peer.0 as usize] = Some(Box::new(entry));
        self.ask_conntrack(peer, router);
        self.update(peer, false, router, lanes);
    }

    pub fn remove(&mut self, peer: PeerId) {
        self.take(peer);
    }

    /// The tunnel has another port or mark.
    pub fn follow(&mut self, tunnel: Identity, router: &mut Router, lanes: &Lanes) {
        self.tunnel = tunnel;
        let everywhere = routing::all_addresses().into_iter().map(|net| (net, ()));
        self.refresh(&everywhere.collect(), router, lanes);
    }

    /// What Linux has said of the peer's endpoint, and what the lane has been told.
    pub fn way(&self, peer: PeerId) -> Option<(&EndpointRoute, &Path)> {
        let entry = self.entries.get(peer.0 as usize)?.as_ref()?;
        Some((&entry.route, &entry.path.as_ref()?.path))
    }

    pub fn nested_peers(&self) -> impl Iterator<Item = PeerId> {
        self.nested.iter().copied()
    }

    pub fn note_new_allowed_ips(&mut self) {
        self.has_nesting_changed = true;
    }

    /// Whether a loop may have formed or ended since the last call.
    pub fn take_nesting_change(&mut self) -> bool {
        std::mem::take(&mut self.has_nesting_changed)
    }

    pub fn set_loop(&mut self, peer: PeerId, is_loop: bool, router: &mut Router, lanes: &Lanes) {
        if let Some(entry) = &mut self.entries[peer.0 as usize]
            && std::mem::replace(&mut entry.is_loop, is_loop) != is_loop
        {
            self.update(peer, false, router, lanes);
        }
    }

    /// Where a handshake message for `endpoint` goes, and from which address.
    pub fn for_handshake(&self, endpoint: Endpoint) -> Endpoint {
        if self.asymmetric.contains(&endpoint) {
            return endpoint.without_local();
        }
        endpoint
    }

    pub fn note_use(&mut self, peer: PeerId) {
        if let Some(Some(entry)) = self.entries.get_mut(peer.0 as usize)
            && !std::mem::replace(&mut entry.is_in_use, true)
        {
            self.in_use.push_back(peer);
        }
    }

    /// Linux is asked again about the endpoints in `changed`. Its other answers still hold.
    pub fn refresh(&mut self, changed: &PrefixTable<()>, router: &mut Router, lanes: &Lanes) {
        for peer in (0..self.entries.len() as u32).map(PeerId) {
            if let Some(entry) = &self.entries[peer.0 as usize] {
                let has_changed = changed.lookup(entry.endpoint.remote().ip()).is_some();
                self.update(peer, has_changed, router, lanes);
            }
        }
    }

    /// A learnt path MTU sends no event, and Linux does not see which neighbours we use.
    pub fn check_those_in_use(&mut self, router: &mut Router, lanes: &Lanes) {
        for _ in 0..CHECK_BUDGET {
            let Some(peer) = self.in_use.pop_front() else {
                break;
            };
            self.ask_conntrack(peer, router);
            self.update(peer, true, router, lanes);
            let Some(entry) = &mut self.entries[peer.0 as usize] else {
                continue;
            };
            entry.is_in_use = false;
            let is_fast = entry
                .path
                .as_ref()
                .is_some_and(|it| matches!(it.path, Path::Port(_)));
            if let Some(neighbour) = entry.route.neighbour().filter(|_| is_fast) {
                router.keep_fresh(neighbour);
            }
        }
    }

    /// `local` has the addresses that the host still has.
    pub fn check_sources(&mut self, local: &BTreeSet<IpAddr>) {
        let entries = self.entries.iter().zip((0..).map(PeerId));
        self.stale_sources
            .extend(entries.filter_map(|(entry, peer)| {
                let source = entry.as_ref()?.endpoint.local()?;
                (!local.contains(&source)).then_some(peer)
            }));
    }

    /// The peers whose source address has gone, or whose route has moved to another device.
    pub fn take_stale_sources(&mut self) -> Vec<PeerId> {
        std::mem::take(&mut self.stale_sources)
    }

    /// Whether the tunnel's sockets may use GSO.
    pub fn allows_gso(&self) -> bool {
        self.without_gso.is_empty()
    }

    /// Only for a peer that has just sent or received, since an idle one's entry may have expired.
    fn ask_conntrack(&mut self, peer: PeerId, router: &mut Router) {
        let Some(entry) = &mut self.entries[peer.0 as usize] else {
            return;
        };
        entry.nat = router.outer_nat(self.tunnel.listen_port, entry.endpoint, entry.device);
        match entry.nat {
            OuterNat::TranslatedWithoutGso => self.without_gso.insert(peer),
            OuterNat::None | OuterNat::Translated => self.without_gso.remove(&peer),
        };
    }

    fn take(&mut self, peer: PeerId) -> Option<Box<Entry>> {
        self.without_gso.remove(&peer);
        let place = peer.0 as usize;
        self.has_nesting_changed |= self.nested.remove(&peer);
        self.entries
            .resize_with(self.entries.len().max(place + 1), || None);
        self.entries[place]
            .take()
            .inspect(|old| _ = self.asymmetric.remove(&old.endpoint))
    }

    /// Tells the lane if the peer's path has changed.
    fn update(&mut self, peer: PeerId, ask_again: bool, router: &mut Router, lanes: &Lanes) {
        let Some(entry) = &mut self.entries[peer.0 as usize] else {
            return;
        };
        let endpoint = entry.endpoint;
        if ask_again && entry.ask_again(self.tunnel.flow_to(endpoint), self.pinned, router) {
            self.stale_sources.push(peer);
        }
        let device = entry.route.neighbour().map(|next| next.device);
        let link = device.and_then(|device| router.view().links.get(&device));
        if device == Some(self.tunnel.device) || link.is_some_and(provision::is_ours) {
            self.has_nesting_changed |= self.nested.insert(peer) || ask_again;
        } else {
            self.has_nesting_changed |= self.nested.remove(&peer);
            entry.is_loop = false;
        }
        let path = PeerPath {
            endpoint,
            keeps_source: entry.route.flow().source == endpoint.local(),
            path: match router.path(&entry.route) {
                _ if entry.is_loop => Path::Loop,
                Path::Port(_) if entry.nat != OuterNat::None => Path::Socket,
                path => path,
            },
        };
        if entry.path.as_ref() == Some(&path) {
            return;
        }
        if path.path == Path::Loop {
            router.warn_of_loop(endpoint.remote());
        }
        if path.keeps_source {
            self.asymmetric.remove(&endpoint);
        } else {
            self.asymmetric.insert(endpoint);
        }
        entry.path = Some(path.clone());
        lanes.set_path(PeerRef::new(self.tunnel.id, peer), path);
    }
}

impl Entry {
    /// Returns whether the route has moved off the device on which the peer's packets arrive.
    fn ask_again(&mut self, flow: Flow, pinned: Sources, router: &mut Router) -> bool {
        self.route = router.ask(flow);
        let Some(next) = self.route.neighbour() else {
            return false;
        };
        let earlier = self.device.replace(next.device);
        let has_moved = earlier.is_some_and(|it| it != next.device)
            && self.endpoint.device() != Some(next.device);
        if has_moved {
            self.given_up = self.endpoint.local().or(self.given_up);
        }
        self.drop_asymmetric_source(pinned, router);
        has_moved
    }

    /// If answers would leave by another device than the peer's packets arrive on, routing picks an
    /// IPv4 source, as in kernel WireGuard. An IPv6 one stays, unless it was given up and a late
    /// packet has brought it back.
    fn drop_asymmetric_source(&mut self, pinned: Sources, router: &mut Router) {
        let devices = self.endpoint.device().zip(self.device);
        let may_go = |source: IpAddr| source.is_ipv4() || Some(source) == self.given_up;
        if devices.is_some_and(|(arrival, exit)| arrival != exit)
            && self.endpoint.local().is_some_and(may_go)
            && self.endpoint.local() != pinned.towards(self.endpoint.remote())
        {
            let source = None;
            self.route = router.ask(Flow {
                source,
                ..self.route.flow()
            });
        }
    }
}
