//! Follows the host's routing, and passes it on to the XDP program and the lane.

use std::collections::HashMap;
use std::mem;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tightwire_dataplane::{Forwarding, ForwardingTable, Lanes, NeighbourUse, Path, Update};
use tightwire_host::firewall::{Conntrack, OuterNat};
use tightwire_host::netlink::{Flow, NeighbourId};
use tightwire_host::routing::{self, EndpointRoute, Exits, Feed, Mirror, Resolver, Table, View};
use tightwire_host::{provision, sysctl};
use tightwire_io::FastPath;
use tightwire_io::xdp::DeviceSettings;
use tightwire_packet::PrefixTable;
use tightwire_protocol::{Endpoint, Instant};
use tightwire_sys::{Error, clock};

use super::firewall::Firewall;
use super::repairs::{self, Repairs};
use super::tunnel::{Identity, Tunnel};

/// For what sends no event: settings, path MTUs, and the use of neighbours.
const TICK: Duration = Duration::from_secs(1);
/// The pause after a rebuild, in multiples of its time. A storm of changes thus gets a tenth of
/// the control thread.
const REBUILD_PAUSE: u32 = 9;
/// A change must take effect within a second all the same.
const LONGEST_PAUSE: Duration = Duration::from_millis(300);

pub struct Router {
    mirror: Mirror,
    feed: Feed,
    firewall: Firewall,
    conntrack: Conntrack,
    fast_path: FastPath,
    /// By tunnel, stopped ones too.
    devices: Vec<u32>,
    table: Table,
    exits: Exits,
    /// The firewall or the NICs have changed since the last rebuild.
    ports_are_due: bool,
    next_hops: Arc<ForwardingTable>,
    /// Earlier ones that the lane still has. Freeing one may take too long for it.
    retired: Vec<Arc<ForwardingTable>>,
    neighbours: HashMap<NeighbourId, NeighbourUse>,
    next_rebuild: Instant,
    next_tick: Instant,
    /// How often an endpoint was found to be routed into its own tunnel.
    loops: u64,
    repairs: Repairs,
}

impl Router {
    /// The ports take no frames before [`open_ports`](Self::open_ports). `waker` calls for
    /// [`work`](Self::work).
    pub fn new(
        fast_path: FastPath,
        firewall: Firewall,
        tunnels: &[Tunnel],
        waker: Waker,
    ) -> Result<Self, Error> {
        let names = tunnels.iter().map(|it| it.name.clone()).collect();
        Ok(Self {
            mirror: Mirror::open()?,
            feed: Feed::start(names, waker)?,
            firewall,
            conntrack: Conntrack::default(),
            fast_path,
            devices: tunnels.iter().map(|it| it.identity.device).collect(),
            table: Table::default(),
            exits: Exits::new(),
            ports_are_due: false,
            next_hops: Arc::default(),
            retired: Vec::new(),
            neighbours: HashMap::new(),
            next_rebuild: Instant::default(),
            next_tick: clock::now() + TICK,
            loops: 0,
            repairs: Repairs::default(),
        })
    }

    pub fn view(&self) -> &View {
        self.mirror.view()
    }

    pub fn fast_path(&self) -> &FastPath {
        &self.fast_path
    }

    pub fn next_hops(&self) -> &ForwardingTable {
        &self.next_hops
    }

    pub fn has_exit(&self, device: u32) -> bool {
        self.exits.contains_key(&device)
    }

    /// Among the routes into this device.
    pub fn least_mtu(&self, device: u32) -> u16 {
        self.table.least_mtu(device)
    }

    pub fn ask(&mut self, flow: Flow) -> EndpointRoute {
        EndpointRoute::ask(&mut self.mirror, flow)
    }

    pub fn path(&self, route: &EndpointRoute) -> Path {
        route.path(self.view(), &self.exits)
    }

    /// `device` is the one that the route to the endpoint leads through.
    pub fn outer_nat(
        &mut self,
        listen_port: u16,
        endpoint: Endpoint,
        device: Option<u32>,
    ) -> OuterNat {
        let Some(local) = endpoint.local() else {
            return OuterNat::None;
        };
        let link = device.and_then(|it| self.mirror.view().links.get(&it));
        (self.conntrack).outer_nat((local, listen_port).into(), endpoint.remote(), link)
    }

    /// Ever rarer, so that a peer that roams about cannot fill the log.
    pub fn warn_of_loop(&mut self, endpoint: SocketAddr) {
        self.loops += 1;
        if self.loops.is_power_of_two() {
            tracing::warn!(
                "the route to the endpoint {endpoint} leads into its own tunnel, so that peer gets \
                 nothing; take the address out of `allowed_ips`, or give it a route of its own"
            );
        }
    }

    pub fn keep_fresh(&mut self, neighbour: NeighbourId) {
        self.mirror.keep_fresh(neighbour);
    }

    pub fn remove_tunnel(&mut self, tunnel: Identity) -> Result<(), Error> {
        Ok(self
            .fast_path
            .remove_tunnel(tunnel.device, tunnel.listen_port)?)
    }

    /// For a new port or mark.
    pub fn replace_tunnel(&mut self, old: Identity, new: Identity) {
        if old.listen_port != new.listen_port {
            self.remove_tunnel(old)
                .unwrap_or_else(|error| tracing::warn!("{error}"));
            self.admit(new);
        }
    }

    /// To be called when the descriptor is readable.
    pub fn read_events(&mut self) {
        self.mirror.read_events();
    }

    /// Does what is due. Returns when to call it again.
    pub fn work(&mut self, now: Instant, tunnels: &mut [Tunnel], lanes: &Lanes) -> Instant {
        // A new rule must not wait for the pause between rebuilds.
        if self.firewall.take_news(&mut self.fast_path) {
            self.republish(tunnels, lanes);
        }
        self.ports_are_due |= self.fast_path.take_new_nics(lanes);
        if self.has_changes()
            && now >= self.next_rebuild
            && let Err(error) = self.rebuild(now, tunnels, lanes)
        {
            tracing::warn!("{}", error.to_line());
            self.next_rebuild = now + TICK;
        }
        if now >= self.next_tick {
            self.tick(tunnels, lanes);
            // With thousands of VLANs, reading their settings takes a while.
            let took = clock::now().saturating_duration_since(now);
            self.next_tick = now + TICK.max(took * REBUILD_PAUSE);
        }
        if self.has_changes() {
            self.next_tick.min(self.next_rebuild)
        } else {
            self.next_tick
        }
    }

    /// Opens the fast path, as far as the firewall allows at this moment.
    pub fn open_ports(&mut self, tunnels: &mut [Tunnel], lanes: &Lanes) {
        self.firewall.catch_up();
        self.firewall.take_news(&mut self.fast_path);
        self.read_events();
        // After an error, the next round tries again and tells.
        let _ = self.rebuild(clock::now(), tunnels, lanes);
        self.fast_path.is_open = true;
        self.republish(tunnels, lanes);
    }

    pub fn rebuild(
        &mut self,
        now: Instant,
        tunnels: &mut [Tunnel],
        lanes: &Lanes,
    ) -> Result<(), Error> {
        self.ports_are_due |= self.firewall.take_news(&mut self.fast_path);
        self.ports_are_due |= self.fast_path.take_new_nics(lanes);
        let links = self.view().links.values();
        let ours = Vec::from_iter(links.filter(|it| provision::is_ours(it)).map(|it| it.index));
        let changes = self.mirror.catch_up()?;
        if ours.iter().any(|it| !self.view().links.contains_key(it)) {
            repairs::rejoin(tunnels, self.view());
        }
        let mut news = self.feed.take_news();
        if let Some(table) = news.table {
            self.table = table;
        }
        if news.may_lack_ours {
            self.repairs.restore_defences(tunnels);
        }
        if changes.devices {
            self.follow_devices(tunnels, lanes);
            news.changed = routing::all_addresses();
        }
        if mem::take(&mut self.ports_are_due) || changes.devices {
            self.follow_ports(lanes);
        }
        let changed = news.changed.into_iter().map(|net| (net, ()));
        self.publish(&changed.collect(), tunnels, lanes);
        let end = clock::now();
        self.next_rebuild =
            end + LONGEST_PAUSE.min(end.saturating_duration_since(now) * REBUILD_PAUSE);
        Ok(())
    }

    /// Tells the XDP program and the lanes what the ports may do now, under the same routes.
    fn republish(&mut self, tunnels: &mut [Tunnel], lanes: &Lanes) {
        self.follow_ports(lanes);
        self.publish(&PrefixTable::default(), tunnels, lanes);
    }

    fn has_changes(&self) -> bool {
        self.ports_are_due || self.mirror.has_changes() || self.feed.has_news()
    }

    fn follow_devices(&mut self, tunnels: &mut [Tunnel], lanes: &Lanes) {
        let revived = self.mirror.take_revived();
        self.fast_path.note_left(self.mirror.take_left());
        let view = self.mirror.view();
        let local = view.local_addresses();
        if let Err(error) = self.fast_path.follow_addresses(view, &self.devices) {
            tracing::warn!("{error}");
        }
        for tunnel in tunnels {
            if revived.contains(&tunnel.identity.device) {
                repairs::reconnect(tunnel);
            }
            tunnel.follow_addresses(&local);
            tunnel.routes.check_sources(&local);
            let link = view.links.get(&tunnel.identity.device);
            if let Some(mtu) = link.and_then(|link| link.mtu.try_into().ok())
                && mtu != tunnel.mtu
            {
                tunnel.mtu = mtu;
                lanes.send(Update::Mtu(tunnel.identity.id, mtu));
            }
        }
    }

    /// Returns whether the exits have changed.
    fn follow_ports(&mut self, lanes: &Lanes) -> bool {
        let view = self.mirror.view();
        let exits = self.fast_path.follow_ports(view, &self.devices, lanes);
        let is_passed = |device| self.devices.contains(&device) || self.fast_path.passes(device);
        self.firewall.warn_of_skipped(is_passed);
        mem::replace(&mut self.exits, exits) != self.exits
    }

    /// `changed` has the endpoints to ask Linux about again.
    fn publish(&mut self, changed: &PrefixTable<()>, tunnels: &mut [Tunnel], lanes: &Lanes) {
        self.freshen_hops();
        let resolver = Resolver::new(self.view(), &self.exits, &self.devices);
        let (mut next_hops, neighbours) = resolver.resolve(&self.table);
        next_hops.forwarding = self.forwarding();
        next_hops.bypass = self.fast_path.filters.bypass();
        self.neighbours = neighbours;
        self.retired
            .push(mem::replace(&mut self.next_hops, Arc::new(next_hops)));
        self.retired.retain(|old| Arc::strong_count(old) > 1);
        lanes.send(Update::ForwardingTable(Arc::clone(&self.next_hops)));
        self.freshen_hops();
        for tunnel in tunnels {
            tunnel.routes.refresh(changed, self, lanes);
            self.admit(tunnel.identity);
        }
    }

    /// Tells the XDP program what to take for a tunnel.
    fn admit(
        &mut self,
        Identity {
            id,
            device,
            listen_port,
            ..
        }: Identity,
    ) {
        let settings = DeviceSettings {
            tunnel: id.0,
            mtu: self.table.least_mtu(device),
            checks_source: self.table.has_unlisted_local_addresses(self.view()),
            is_filtered: self.fast_path.filters.watch_tunnel(device),
        };
        if let Err(error) = self.fast_path.set_tunnel(device, listen_port, settings) {
            tracing::warn!("{error}");
        }
    }

    fn tick(&mut self, tunnels: &mut [Tunnel], lanes: &Lanes) {
        self.conntrack.forget_offloads();
        if self.repairs.have_failed() {
            self.repairs.restore_defences(tunnels);
        }
        if self.follow_ports(lanes) || self.forwarding() != self.next_hops.forwarding {
            self.publish(&PrefixTable::default(), tunnels, lanes);
        }
        self.retired.retain(|old| Arc::strong_count(old) > 1);
        self.freshen_hops();
        for tunnel in tunnels {
            tunnel.routes.check_those_in_use(self, lanes);
        }
    }

    fn freshen_hops(&mut self) {
        for (&neighbour, _) in self.neighbours.iter().filter(|(_, usage)| usage.take()) {
            self.mirror.keep_fresh(neighbour);
        }
    }

    fn forwarding(&self) -> Vec<Forwarding> {
        let of = |device| {
            // A device that is down takes no packets, and one in a VRF has routes of its own.
            let link = self.view().links.get(&device);
            let link = link.filter(|link| link.is_up && link.master.is_none());
            let own = link
                .map(|it| sysctl::forwarding(&it.name))
                .unwrap_or_default();
            Forwarding {
                ipv4: own.ipv4 && !(own.rp_filter && self.table.hides_reverse_paths()),
                is_filtered: self.fast_path.filters.watch_tunnel(device),
                ..own
            }
        };
        self.devices.iter().copied().map(of).collect()
    }
}

impl AsFd for Router {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mirror.as_fd()
    }
}
