//! Mirrors the host's routing and firewall into the XDP program and the lanes' forwarding table,
//! and answers route lookups.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Waker;

use tightwire_dataplane::{Forwarding, ForwardingTable, Lanes, NeighbourUse, Update};
use tightwire_device::{Identity, Nat, Route, RouteQuery};
use tightwire_host::conntrack::{OuterNat, OuterNatProbe};
use tightwire_host::netlink::{Flow, NeighbourId};
use tightwire_host::routing::{
    self, Corrections, EgressDevice, EgressDevices, EndpointRoute, Feed, Mirror, Resolver, Table,
    View,
};
use tightwire_host::{provision, sysctl};
use tightwire_io::FastPath;
use tightwire_io::xdp::{DeviceSettings, UdpFilter};
use tightwire_offload::{self as offload, Devices, Role};
use tightwire_packet::PrefixTable;
use tightwire_sys::Error;

use super::firewall::Firewall;
use super::interface::NO_INDEX;
use crate::daemon::offload::Offload;

/// What has changed on the host, as far as it concerns the tunnels.
pub struct HostChanges {
    /// The interface of a Tightwire tunnel is gone. It may be another process's.
    pub is_tunnel_deleted: bool,
    /// A leak guard or routing rule may have been deleted.
    pub may_lack_leak_protection: bool,
    /// Present if interfaces or addresses have changed. It lists those that went down and up.
    pub interfaces: Option<Vec<u32>>,
    /// The destinations whose routes may differ.
    pub destinations: PrefixTable<()>,
}

pub struct Router {
    mirror: Mirror,
    feed: Feed,
    firewall: Firewall,
    conntrack: OuterNatProbe,
    offload: Option<Offload>,
    /// What the offload thread has been told.
    offload_devices: Devices,
    /// The running tunnels, by interface index.
    tunnels: BTreeMap<u32, Identity>,
    fast_path: FastPath,
    /// Each tunnel's interface by its ID, including tunnels that have stopped.
    tunnel_ifindices: Vec<u32>,
    table: Table,
    exits: EgressDevices,
    /// The firewall, a NIC or an interface has changed since the ports were last updated.
    are_ports_stale: bool,
    /// The XDP program's map has refused the last change, which the next tick tries again.
    are_corrections_stale: bool,
    forwarding_table: Arc<ForwardingTable>,
    neighbours: HashMap<NeighbourId, NeighbourUse>,
}

impl Router {
    /// `tunnels` has each tunnel's name and interface. `waker` is woken when routes change. The
    /// ports take no frames before [`set_ports_open`](Self::set_ports_open).
    pub fn new(
        fast_path: FastPath,
        firewall: Firewall,
        tunnels: impl Iterator<Item = (String, u32)>,
        waker: Waker,
    ) -> Result<Self, Error> {
        let (names, tunnel_ifindices) = tunnels.unzip();
        Ok(Self {
            mirror: Mirror::open()?,
            feed: Feed::start(names, waker)?,
            firewall,
            conntrack: OuterNatProbe::default(),
            offload: None,
            offload_devices: Devices::default(),
            tunnels: BTreeMap::new(),
            fast_path,
            tunnel_ifindices,
            table: Table::default(),
            exits: EgressDevices::new(),
            are_ports_stale: false,
            are_corrections_stale: false,
            forwarding_table: Arc::default(),
            neighbours: HashMap::new(),
        })
    }

    pub fn start_offload(&mut self, lanes: &mut Lanes) -> Result<(), Error> {
        let parts = self.fast_path.take_offload_parts();
        let bypass = self.fast_path.filters.bypass();
        let parts = parts.filter(|_| !self.firewall.is_bypassed());
        self.offload = parts
            .map(|it| Offload::start(it, lanes, bypass))
            .transpose()?;
        Ok(())
    }

    /// `None` without an XDP program, and under `firewall = "bypass"`.
    pub fn offload(&self) -> Option<&Offload> {
        self.offload.as_ref()
    }

    /// The devices between which flows may be offloaded. Empty without a firewall.
    pub fn offload_devices(&self) -> &Devices {
        &self.offload_devices
    }

    /// The filter that the tunnels' UDP sockets need at present.
    pub fn udp_filter(&self) -> Option<&UdpFilter> {
        (self.offload()?.udp_filter()).filter(|_| !self.offload_devices.0.is_empty())
    }

    pub fn view(&self) -> &View {
        self.mirror.view()
    }

    pub fn fast_path(&self) -> &FastPath {
        &self.fast_path
    }

    pub fn fast_path_mut(&mut self) -> &mut FastPath {
        &mut self.fast_path
    }

    pub fn forwarding_table(&self) -> &ForwardingTable {
        &self.forwarding_table
    }

    /// Present if the lanes can send on this interface.
    pub fn exit(&self, ifindex: u32) -> Option<&EgressDevice> {
        self.exits.get(&ifindex)
    }

    /// The smallest MTU among the routes into this interface.
    pub fn least_mtu(&self, ifindex: u32) -> u16 {
        self.table.least_mtu(ifindex)
    }

    pub fn look_up(&mut self, tunnel: Identity, query: RouteQuery) -> EndpointRoute {
        let flow = Flow {
            source: query.source,
            source_port: tunnel.listen_port,
            destination: query.destination,
            mark: tunnel.mark,
        };
        EndpointRoute::ask(&mut self.mirror, flow)
    }

    /// Combines a route with the current ports and neighbours. It makes no system call.
    pub fn evaluate(&self, route: &EndpointRoute) -> Route {
        let ifindex = route.neighbour().map(|next| next.device);
        let is_tunnel = |ifindex| {
            self.tunnel_ifindices.contains(&ifindex)
                || (self.view().links.get(&ifindex)).is_some_and(provision::is_ours)
        };
        Route {
            ifindex,
            enters_tunnel: ifindex.is_some_and(is_tunnel),
            path: route.path(self.view(), &self.exits),
        }
    }

    /// Asks conntrack whether it translates the route's flow.
    pub fn nat(&mut self, route: &EndpointRoute) -> Nat {
        let flow = route.flow();
        let Some(source) = flow.source else {
            return Nat::None;
        };
        let link = (route.neighbour()).and_then(|next| self.mirror.view().links.get(&next.device));
        match (self.conntrack).outer_nat((source, flow.source_port).into(), flow.destination, link)
        {
            OuterNat::None => Nat::None,
            OuterNat::Translated => Nat::Translated,
            OuterNat::TranslatedWithoutGso => Nat::TranslatedWithoutGso,
        }
    }

    pub fn refresh_neighbour(&mut self, neighbour: NeighbourId) {
        self.mirror.keep_fresh(neighbour);
    }

    /// Tells the XDP program which packets to take for a tunnel.
    pub fn set_tunnel(&mut self, tunnel: Identity) {
        if tunnel.ifindex == NO_INDEX {
            return;
        }
        // An offloaded flow skips the route lookup, which would have checked the device's MTU.
        let link = self.view().links.get(&tunnel.ifindex);
        let link_mtu = link.and_then(|it| it.mtu.try_into().ok());
        let least_mtu = self.table.least_mtu(tunnel.ifindex);
        let settings = DeviceSettings {
            tunnel: tunnel.id.0,
            mtu: least_mtu.min(link_mtu.unwrap_or(u16::MAX)),
            checks_source: self.table.has_unlisted_local_addresses(self.view()),
            is_filtered: self.fast_path.filters.sees_tunnel(tunnel.ifindex),
        };
        (self
            .fast_path
            .set_tunnel(tunnel.ifindex, tunnel.listen_port, settings))
        .unwrap_or_else(|error| tracing::warn!("{error}"));
        self.tunnels.insert(tunnel.ifindex, tunnel);
        self.update_offload();
    }

    /// For a tunnel whose interface has left this namespace or has returned. Another device may get
    /// the `old` index, so nothing may refer to that any more.
    pub fn move_tunnel(&mut self, old: Identity, ifindex: u32) {
        if let Some(slot) = self.tunnel_ifindices.get_mut(usize::from(old.id.0)) {
            *slot = ifindex;
        }
        self.are_ports_stale = true;
        self.stop_offloading(old.ifindex);
        (self.remove_tunnel(old.ifindex, old.listen_port))
            .unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// For a tunnel that stops. [`Self::remove_tunnel`] must follow.
    pub fn stop_offloading(&mut self, ifindex: u32) {
        self.tunnels.remove(&ifindex);
        self.update_offload();
    }

    pub fn remove_tunnel(&mut self, ifindex: u32, listen_port: u16) -> Result<(), Error> {
        Ok(self.fast_path.remove_tunnel(ifindex, listen_port)?)
    }

    /// To be called when the router's descriptor is readable.
    pub fn read_events(&mut self) {
        self.mirror.read_events();
    }

    /// Makes all changes that the host has had so far visible to [`Self::take_changes`].
    pub fn catch_up(&mut self) {
        self.firewall.catch_up();
        self.read_events();
    }

    /// Returns whether the firewall has changed.
    pub fn poll_firewall(&mut self) -> bool {
        let has_changed = self.firewall.poll(&mut self.fast_path);
        self.are_ports_stale |= has_changed;
        has_changed
    }

    pub fn poll_nics(&mut self, lanes: &Lanes) {
        self.are_ports_stale |= self.fast_path.take_new_nics(lanes);
    }

    /// Whether the ports take frames, from the next [`publish`](Self::publish) on.
    pub fn set_ports_open(&mut self, are_open: bool) {
        (self.fast_path.is_open, self.are_ports_stale) = (are_open, true);
    }

    pub fn has_changes(&self) -> bool {
        self.are_ports_stale || self.mirror.has_changes() || self.feed.has_update()
    }

    /// Updates the mirror of the host. [`publish`](Self::publish) must follow.
    pub fn take_changes(&mut self, lanes: &Lanes) -> Result<HostChanges, Error> {
        self.poll_firewall();
        self.poll_nics(lanes);
        let links = self.view().links.values();
        let tunnels = Vec::from_iter(links.filter(|it| provision::is_ours(it)).map(|it| it.index));
        let have_interfaces_changed = self.mirror.catch_up()?.devices;
        let mut routes = self.feed.take_update();
        if let Some(table) = routes.table {
            self.table = table;
        }
        if have_interfaces_changed {
            self.fast_path.note_removed(self.mirror.take_removed());
            (self
                .fast_path
                .follow_addresses(self.mirror.view(), &self.tunnel_ifindices))
            .unwrap_or_else(|error| tracing::warn!("{error}"));
            self.are_ports_stale = true;
            routes.changed = routing::all_addresses();
        }
        Ok(HostChanges {
            is_tunnel_deleted: tunnels.iter().any(|it| !self.view().links.contains_key(it)),
            may_lack_leak_protection: routes.may_lack_ours,
            interfaces: have_interfaces_changed.then(|| self.mirror.take_up_again()),
            destinations: routes.changed.into_iter().map(|net| (net, ())).collect(),
        })
    }

    /// Updates the ports in the XDP program, and sends the lanes a new forwarding table.
    pub fn publish(&mut self, lanes: &Lanes) {
        if mem::take(&mut self.are_ports_stale) {
            self.update_ports(lanes);
        }
        self.update_fdb();
        self.are_corrections_stale = (self.fast_path.set_corrections(&self.table.corrections))
            .inspect_err(|error| tracing::warn!(target: "recurring", "{error}"))
            .is_err();
        // The old table's record of the neighbours in use is about to be dropped.
        self.refresh_used_neighbours();
        let resolver = Resolver::new(self.view(), &self.exits, &self.tunnel_ifindices);
        let (mut table, neighbours) = resolver.resolve(&self.table);
        table.forwarding = self.forwarding();
        table.bypass = self.fast_path.filters.bypass();
        self.neighbours = neighbours;
        self.forwarding_table = Arc::new(table);
        lanes.send(Update::ForwardingTable(Arc::clone(&self.forwarding_table)));
        self.refresh_used_neighbours();
    }

    /// Checks what causes no netlink event. Returns whether [`publish`](Self::publish) must follow.
    pub fn tick(&mut self, lanes: &Lanes) -> bool {
        self.conntrack.forget_offloads();
        self.refresh_used_neighbours();
        let have_exits_changed = self.update_ports(lanes);
        let have_hosts_changed = self.follow_bridge_members();
        have_exits_changed
            || have_hosts_changed
            || self.are_corrections_stale
            || self.forwarding() != self.forwarding_table.forwarding
    }

    /// Returns whether the exits have changed.
    fn update_ports(&mut self, lanes: &Lanes) -> bool {
        let tunnels = &self.tunnel_ifindices;
        let exits = (self.fast_path).follow_ports(self.mirror.view(), tunnels, lanes);
        let is_on_fast_path = |it| tunnels.contains(&it) || self.fast_path.passes(it);
        let has_bridge = !self.fast_path.bridge_members().is_empty();
        self.firewall.warn_of_skipped(is_on_fast_path, has_bridge);
        self.update_offload();
        mem::replace(&mut self.exits, exits) != self.exits
    }

    /// Returns whether the hosts behind the accelerated members of bridges have changed.
    fn follow_bridge_members(&mut self) -> bool {
        (self.mirror).follow_bridge_members(self.fast_path.bridge_members())
    }

    fn update_fdb(&mut self) {
        self.follow_bridge_members();
        (self.fast_path.follow_fdb(self.mirror.view()))
            .unwrap_or_else(|error| tracing::warn!(target: "recurring", "{error}"));
    }

    /// The IPv6 destinations for which the XDP program must look in another table.
    pub fn corrections(&self) -> &Corrections {
        &self.table.corrections
    }

    fn update_offload(&mut self) {
        let mut devices = self.fast_path.offload_devices().clone();
        let has_ports = !devices.is_empty();
        for (&index, tunnel) in self.tunnels.iter().filter(|_| has_ports) {
            let role = Role::Tunnel {
                id: tunnel.id,
                listen_port: tunnel.listen_port,
                mark: tunnel.mark.unwrap_or_default(),
                forwards: self.fast_path.filters.let_tunnel_offload(index),
            };
            let name = self.view().links.get(&index).map(|link| link.name.clone());
            devices.extend(name.map(|name| {
                (
                    index,
                    offload::Device {
                        name,
                        role,
                        is_bridged: false,
                    },
                )
            }));
        }
        if let Some(offload) = self
            .offload
            .as_ref()
            .filter(|_| devices != self.offload_devices.0)
        {
            self.offload_devices = Devices(devices);
            offload.set_devices(self.offload_devices.clone());
        }
    }

    fn refresh_used_neighbours(&mut self) {
        for (&neighbour, _) in self.neighbours.iter().filter(|(_, usage)| usage.take()) {
            self.mirror.keep_fresh(neighbour);
        }
    }

    /// Each tunnel's forwarding settings.
    fn forwarding(&self) -> Vec<Forwarding> {
        let of_tunnel = |ifindex| {
            // An interface that is down takes no packets, and one in a VRF has routes of its own.
            let link = self.view().links.get(&ifindex);
            let link = link.filter(|link| link.is_up && link.master.is_none());
            let sysctls = link
                .map(|it| sysctl::forwarding(&it.name))
                .unwrap_or_default();
            Forwarding {
                ipv4: sysctls.ipv4 && !(sysctls.rp_filter && self.table.hides_reverse_paths()),
                is_filtered: self.fast_path.filters.sees_tunnel(ifindex),
                ..sysctls
            }
        };
        self.tunnel_ifindices
            .iter()
            .copied()
            .map(of_tunnel)
            .collect()
    }
}

impl AsFd for Router {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mirror.as_fd()
    }
}
