//! A copy of the kernel's devices, addresses, routes, rules and neighbours.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_route::RouteNetlinkMessage::{self, DelNeighbour, NewLink, NewNeighbour};
use netlink_packet_route::link::LinkFlags;

use crate::netlink::{Address, Flow, Link, Neighbour, NeighbourId, Netlink, Route, Rule};
use crate::{Context, Error};

const GROUPS: [u32; 9] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_NEXTHOP,
];
/// Events to read in one go, so that a storm of them does not hold up handshakes.
const EVENT_BUDGET: usize = 1024;

#[derive(Default)]
pub struct View {
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
    pub routes: Vec<Route>,
    pub rules: Vec<Rule>,
    pub neighbours: HashMap<NeighbourId, Neighbour>,
}

impl View {
    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn local_addresses(&self) -> BTreeSet<IpAddr> {
        let usable = self
            .addresses
            .iter()
            .filter(|address| !address.is_tentative);
        usable.map(|address| address.net.addr()).collect()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Devices, addresses, routes or rules.
    pub routes: bool,
    /// A neighbour came, went or has another MAC.
    pub neighbours: bool,
}

/// Neighbours are followed event by event. For all else an event only calls for a fresh dump, since
/// Linux deletes some routes without a word.
pub struct Mirror {
    requests: Netlink,
    events: Netlink,
    view: View,
    pending: Changes,
    lost_events: bool,
    /// Devices that were set down. The next dump may find them up again.
    went_down: BTreeSet<u32>,
}

impl Mirror {
    /// The view is empty until the first `catch_up`.
    pub fn open() -> Result<Self, Error> {
        let events = Netlink::open()?;
        events.subscribe(&GROUPS).to("follow routing changes")?;
        let mut mirror = Self {
            requests: Netlink::open()?,
            events,
            view: View::default(),
            pending: Changes::default(),
            lost_events: false,
            went_down: BTreeSet::new(),
        };
        mirror.start_over();
        Ok(mirror)
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    /// To be called when the descriptor is readable.
    pub fn read_events(&mut self) {
        for _ in 0..EVENT_BUDGET {
            match self.events.event() {
                Ok(event) => self.handle(event),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.start_over(),
            }
        }
    }

    pub fn has_changes(&self) -> bool {
        self.pending != Changes::default()
    }

    /// Brings the view up to date. After an error the changes stay pending.
    pub fn catch_up(&mut self) -> Result<Changes, Error> {
        self.dump().to("read the host's routes")?;
        Ok(std::mem::take(&mut self.pending))
    }

    /// The devices that are up again after being down, which has cost them their routes.
    pub fn take_revived(&mut self) -> Vec<u32> {
        let view = &self.view;
        self.went_down.retain(|&device| view.link(device).is_some());
        let is_up = |&device: &u32| view.link(device).is_some_and(|link| link.is_up);
        self.went_down.extract_if(.., is_up).collect()
    }

    pub fn route_for(&mut self, flow: &Flow) -> Option<Route> {
        self.requests.route_for(flow)
    }

    /// Linux does not see the fast path's packets, so it must be told that a neighbour is in use.
    pub fn keep_fresh(&mut self, id: NeighbourId) {
        if self
            .view
            .neighbours
            .get(&id)
            .is_some_and(|entry| entry.is_stale)
        {
            // Fails only if the entry has gone, and then an event is on its way.
            let _ = self.requests.use_neighbour(id);
        }
    }

    fn start_over(&mut self) {
        (
            self.pending.routes,
            self.pending.neighbours,
            self.lost_events,
        ) = (true, true, true);
    }

    fn handle(&mut self, event: Option<RouteNetlinkMessage>) {
        let entry = match event {
            Some(NewNeighbour(message)) => Neighbour::read(message),
            Some(DelNeighbour(message)) => Neighbour::read(message).map(|(id, _)| (id, None)),
            Some(NewLink(link)) if !link.header.flags.contains(LinkFlags::Up) => {
                self.went_down.insert(link.header.index);
                return self.pending.routes = true;
            }
            _ => return self.pending.routes = true,
        };
        let Some((id, new)) = entry else { return };
        let old = match new {
            Some(new) => self.view.neighbours.insert(id, new),
            None => self.view.neighbours.remove(&id),
        };
        self.pending.neighbours |= old.map(|old| old.mac) != new.map(|new| new.mac);
    }

    fn dump(&mut self) -> io::Result<()> {
        if self.pending.routes {
            // Links come first: their dump waits for a change that is under way to finish.
            self.view.links = self.requests.links()?;
            self.view.addresses = self.requests.addresses()?;
            self.view.rules = self.requests.rules()?;
            self.view.routes = self.requests.routes()?;
        }
        if self.lost_events {
            self.view.neighbours = self.requests.neighbours()?.into_iter().collect();
            self.lost_events = false;
        }
        Ok(())
    }
}

impl AsFd for Mirror {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
