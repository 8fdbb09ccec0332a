//! Keeps the lane told of the way to each peer of a tunnel.

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;

use tightwire_engine::{LaneHandle, Path, Update};
use tightwire_linux::netlink::Flow;
use tightwire_linux::routing::EndpointRoute;
use tightwire_packet::PrefixTable;
use tightwire_protocol::{Endpoint, PeerId};

use super::router::Router;
use super::tunnel::Identity;

/// Busy peers to ask Linux about each second: about 10 ms of work. The others wait their turn.
const CHECK_BUDGET: usize = 1024;

pub struct PeerRoutes {
    tunnel: Identity,
    /// By peer.
    entries: Vec<Option<Box<Entry>>>,
    /// Each at most once.
    in_use: VecDeque<PeerId>,
    stale_sources: Vec<PeerId>,
}

struct Entry {
    endpoint: Endpoint,
    route: EndpointRoute,
    /// That of the last route that had one.
    device: Option<u32>,
    /// What the lane has been told.
    path: Option<Path>,
    is_in_use: bool,
}

impl PeerRoutes {
    pub fn new(tunnel: Identity, peers: usize) -> Self {
        Self {
            tunnel,
            entries: (0..peers).map(|_| None).collect(),
            in_use: VecDeque::new(),
            stale_sources: Vec::new(),
        }
    }

    /// Always tells the lane, which forgets a path when the peer moves, even there and back.
    pub fn set_endpoint(
        &mut self,
        peer: PeerId,
        endpoint: Endpoint,
        router: &mut Router,
        lane: &LaneHandle,
    ) {
        let flow = Flow {
            source: endpoint.local(),
            source_port: self.tunnel.listen_port,
            destination: endpoint.remote(),
            mark: self.tunnel.mark,
        };
        let slot = &mut self.entries[peer.0 as usize];
        let route = router.ask(flow);
        let entry = Entry {
            endpoint,
            device: route.neighbour().map(|next| next.device),
            route,
            path: None,
            is_in_use: slot.as_ref().is_some_and(|old| old.is_in_use),
        };
        slot.insert(Box::new(entry))
            .publish(self.tunnel, peer, router, lane);
    }

    pub fn note_use(&mut self, peer: PeerId) {
        if let Some(entry) = &mut self.entries[peer.0 as usize]
            && !std::mem::replace(&mut entry.is_in_use, true)
        {
            self.in_use.push_back(peer);
        }
    }

    /// Linux is asked again about the endpoints in `changed`. Its other answers still hold.
    pub fn refresh(&mut self, changed: &PrefixTable<()>, router: &mut Router, lane: &LaneHandle) {
        for (entry, peer) in self.entries.iter_mut().zip((0..).map(PeerId)) {
            let Some(entry) = entry else { continue };
            let has_changed = changed.lookup(entry.endpoint.remote().ip()).is_some();
            if has_changed && entry.ask_again(router) {
                self.stale_sources.push(peer);
            }
            entry.publish(self.tunnel, peer, router, lane);
        }
    }

    /// A learnt path MTU sends no event, and Linux does not see which neighbours we use.
    pub fn check_those_in_use(&mut self, router: &mut Router, lane: &LaneHandle) {
        for peer in self.in_use.drain(..self.in_use.len().min(CHECK_BUDGET)) {
            let Some(entry) = &mut self.entries[peer.0 as usize] else {
                continue;
            };
            entry.is_in_use = false;
            if entry.ask_again(router) {
                self.stale_sources.push(peer);
            }
            entry.publish(self.tunnel, peer, router, lane);
            if let (Some(Path::Port(_)), Some(neighbour)) = (&entry.path, entry.route.neighbour()) {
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
}

impl Entry {
    /// Returns whether the route has moved to another device.
    fn ask_again(&mut self, router: &mut Router) -> bool {
        self.route = router.ask(self.route.flow());
        let Some(next) = self.route.neighbour() else {
            return false;
        };
        let earlier = self.device.replace(next.device);
        earlier.is_some_and(|earlier| earlier != next.device)
    }

    fn publish(&mut self, tunnel: Identity, peer: PeerId, router: &mut Router, lane: &LaneHandle) {
        let path = router.path(&self.route, tunnel.device);
        if self.path.as_ref() != Some(&path) {
            if path == Path::Loop {
                router.warn_of_loop(self.endpoint.remote());
            }
            self.path = Some(path.clone());
            lane.send(Update::Path(
                tunnel.id,
                peer,
                Box::new((self.endpoint, path)),
            ));
        }
    }
}
