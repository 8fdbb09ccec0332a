//! A copy of the kernel's devices, addresses, neighbours and forwarding databases.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{DelLink, DelNeighbour, NewLink, NewNeighbour};
use netlink_packet_route::link::LinkFlags;
use netlink_packet_route::neighbour::NeighbourMessage;
use tightwire_sys::{Context, Error};

use super::Fdb;
use crate::netlink::{
    Address, Event, Events, FdbEntry, Flow, Link, Neighbour, NeighbourId, Netlink, RTNLGRP_BRVLAN,
    Route,
};

const GROUPS: [u32; 5] = [
    libc::RTNLGRP_LINK,
    RTNLGRP_BRVLAN,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
];
/// The most events to read in one call, so that a storm of events does not delay handshakes.
const EVENT_BUDGET: usize = 1024;

#[derive(Default)]
pub struct View {
    /// The devices, by interface index.
    pub links: BTreeMap<u32, Link>,
    pub addresses: Vec<Address>,
    pub neighbours: BTreeMap<NeighbourId, Neighbour>,
    pub fdb: Fdb,
}

impl View {
    pub(crate) fn neighbours_on(&self, device: u32) -> impl Iterator<Item = NeighbourId> {
        let address = Ipv4Addr::UNSPECIFIED.into();
        let from_its_first = self.neighbours.range(NeighbourId { device, address }..);
        let ids = from_its_first.map(|(&id, _)| id);
        ids.take_while(move |id| id.device == device)
    }

    /// Returns the IPv4 broadcast addresses, which Linux treats as local too.
    pub fn broadcast_addresses(&self) -> BTreeSet<IpAddr> {
        let nets = self.addresses.iter().map(|address| address.net);
        let wide = nets.filter(|net| net.addr().is_ipv4() && net.prefix_len() < 31);
        wide.map(|net| net.broadcast()).collect()
    }

    pub fn local_addresses(&self) -> BTreeSet<IpAddr> {
        let usable = self.addresses.iter().filter(|it| !it.is_tentative);
        usable.map(|address| address.net.addr()).collect()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// A device or an address has changed.
    pub devices: bool,
    /// A neighbour has been added or removed, has a new MAC, or is behind another bridge port.
    pub neighbours: bool,
}

/// Keeps a [`View`] up to date. Neighbour and FDB events are applied one by one. Others cause a
/// new dump.
pub struct Mirror {
    requests: Netlink,
    events: Events,
    view: View,
    pending: Changes,
    lost_events: bool,
    /// Devices that were set down. The next dump may find them up again.
    went_down: BTreeSet<u32>,
    /// Devices that left the namespace. The next dump may find them back, with the same index.
    left: BTreeSet<u32>,
}

impl Mirror {
    /// The view is empty until the first `catch_up`.
    pub fn open() -> Result<Self, Error> {
        let events = Events::of_routing(&GROUPS)?;
        let mut mirror = Self {
            requests: Netlink::open()?,
            events,
            view: View::default(),
            pending: Changes::default(),
            lost_events: false,
            went_down: BTreeSet::new(),
            left: BTreeSet::new(),
        };
        mirror.request_full_dump();
        Ok(mirror)
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    /// Reads the waiting events. The caller does this when the descriptor is readable.
    pub fn read_events(&mut self) {
        for _ in 0..EVENT_BUDGET {
            match self.events.read() {
                Ok(event) => self.handle(event),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.request_full_dump(),
            }
        }
    }

    pub fn has_changes(&self) -> bool {
        self.pending != Changes::default()
    }

    /// Brings the view up to date. After an error the changes stay pending.
    pub fn catch_up(&mut self) -> Result<Changes, Error> {
        self.dump().to("read the host's devices")?;
        Ok(std::mem::take(&mut self.pending))
    }

    /// Takes the devices that are up again after being down, and so have lost their routes.
    pub fn take_up_again(&mut self) -> Vec<u32> {
        let view = &self.view;
        self.went_down
            .retain(|&device| view.links.contains_key(&device));
        let is_up = |&device: &u32| view.links.get(&device).is_some_and(|link| link.is_up);
        self.went_down.extract_if(.., is_up).collect()
    }

    pub fn take_removed(&mut self) -> BTreeSet<u32> {
        std::mem::take(&mut self.left)
    }

    pub fn route_for(&mut self, flow: &Flow) -> Option<Route> {
        self.requests.route_for(flow)
    }

    /// Tells Linux that a neighbour is in use, since Linux does not see the fast path's packets.
    pub fn keep_fresh(&mut self, id: NeighbourId) {
        if (self.view.neighbours.get(&id)).is_none_or(|entry| entry.is_stale) {
            // This fails only if the device has gone, and then an event follows.
            let _ = self.requests.use_neighbour(id);
        }
    }

    /// Copies the hosts behind these members of bridges, and behind no others. Returns whether the
    /// hosts have changed.
    pub fn follow_bridge_members(&mut self, members: &BTreeSet<u32>) -> bool {
        self.view.fdb.follow(members, &mut self.requests)
    }

    fn request_full_dump(&mut self) {
        (self.pending.devices, self.pending.neighbours) = (true, true);
        self.lost_events = true;
    }

    fn handle(&mut self, event: Event) {
        let is_fdb = |it: &NeighbourMessage| it.header.family == AddressFamily::Bridge;
        let entry = match event {
            Event::Message(NewNeighbour(it), _) if is_fdb(&it) => {
                return self.handle_fdb(&it, false);
            }
            Event::Message(DelNeighbour(it), _) if is_fdb(&it) => {
                return self.handle_fdb(&it, true);
            }
            Event::Message(NewNeighbour(message), _) => Neighbour::read(message),
            Event::Message(DelNeighbour(message), _) => {
                Neighbour::read(message).map(|(id, _)| (id, None))
            }
            Event::Message(NewLink(link), _) if !link.header.flags.contains(LinkFlags::Up) => {
                self.went_down.insert(link.header.index);
                return self.pending.devices = true;
            }
            // `RTM_DELLINK` with `AF_BRIDGE` means only that the device has left a bridge.
            Event::Message(DelLink(link), _)
                if link.header.interface_family == AddressFamily::Unspec =>
            {
                self.left.insert(link.header.index);
                return self.pending.devices = true;
            }
            _ => return self.pending.devices = true,
        };
        let Some((id, new)) = entry else { return };
        let old = match new {
            Some(new) => self.view.neighbours.insert(id, new),
            None => self.view.neighbours.remove(&id),
        };
        self.pending.neighbours |= old.map(|old| old.mac) != new.map(|new| new.mac);
    }

    fn handle_fdb(&mut self, message: &NeighbourMessage, is_deleted: bool) {
        if let Some((key, entry)) = FdbEntry::read(message) {
            let changes = self.view.fdb.handle(key, entry, is_deleted);
            self.pending.devices |= changes.devices;
            self.pending.neighbours |= changes.neighbours;
        }
    }

    fn dump(&mut self) -> io::Result<()> {
        if self.lost_events {
            self.events.discard();
            self.view.fdb.forget_stations();
        }
        if self.pending.devices {
            self.view.links = self.requests.links_by_index()?;
            (self.view.fdb).read_local(&self.view.links, &mut self.requests);
            self.view.addresses = self.requests.addresses()?;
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
