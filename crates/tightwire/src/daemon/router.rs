//! Follows the host's routing, and passes it on to the XDP program and the lane.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use tightwire_engine::{Forwarding, LaneHandle, NextHops, Path, Update};
use tightwire_linux::netlink::{Flow, NeighbourId, Netlink};
use tightwire_linux::routing::{self, Changes, EndpointRoute, Exit, Mirror, View};
use tightwire_linux::{Error, FastPath, PortStatus, clock, provision, sysctl};
use tightwire_protocol::Instant;

use super::tunnel::{Identity, Tunnel};

/// For what sends no event: settings, path MTUs, and the use of neighbours.
const TICK: Duration = Duration::from_secs(1);
/// The pause after a rebuild, in multiples of its time. A storm of changes thus gets a tenth of
/// the control thread.
const REBUILD_PAUSE: u32 = 9;

pub struct Router {
    mirror: Mirror,
    fast_path: FastPath,
    /// By tunnel, stopped ones too.
    devices: Vec<u32>,
    exits: Vec<Exit>,
    next_hops: Arc<NextHops>,
    /// By hop.
    neighbours: Vec<NeighbourId>,
    next_rebuild: Instant,
    next_tick: Instant,
    /// How often an endpoint was found to be routed into its own tunnel.
    loops: u64,
    /// How often a missing guard or rule was put back.
    repairs: u64,
    /// How often in a row that has failed.
    failed_repairs: u64,
}

impl Router {
    /// The ports take no frames before the first [`rebuild`](Self::rebuild).
    pub fn new(mut fast_path: FastPath, tunnels: &[Tunnel]) -> Result<Self, Error> {
        for Tunnel { identity, .. } in tunnels {
            fast_path.add_tunnel(identity.id, identity.device, identity.listen_port)?;
        }
        Ok(Self {
            mirror: Mirror::open()?,
            fast_path,
            devices: tunnels
                .iter()
                .map(|tunnel| tunnel.identity.device)
                .collect(),
            exits: Vec::new(),
            next_hops: Arc::default(),
            neighbours: Vec::new(),
            next_rebuild: Instant::default(),
            next_tick: clock::now() + TICK,
            loops: 0,
            repairs: 0,
            failed_repairs: 0,
        })
    }

    pub fn view(&self) -> &View {
        self.mirror.view()
    }

    pub fn ports(&self) -> impl Iterator<Item = &PortStatus> {
        self.fast_path.ports()
    }

    pub fn ask(&mut self, flow: Flow) -> EndpointRoute {
        EndpointRoute::ask(&mut self.mirror, flow)
    }

    pub fn path(&self, route: &EndpointRoute, tunnel_device: u32) -> Path {
        route.path(self.view(), &self.exits, tunnel_device)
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

    /// To be called when the descriptor is readable.
    pub fn read_events(&mut self) {
        self.mirror.read_events();
    }

    /// Does what is due. Returns when to call it again.
    pub fn work(&mut self, now: Instant, tunnels: &mut [Tunnel], lane: &LaneHandle) -> Instant {
        if self.mirror.has_changes()
            && now >= self.next_rebuild
            && let Err(error) = self.rebuild(now, tunnels, lane)
        {
            tracing::warn!("{}", error.to_line());
            self.next_rebuild = now + TICK;
        }
        if now >= self.next_tick {
            self.tick(tunnels, lane);
            self.next_tick = now + TICK;
        }
        if self.mirror.has_changes() {
            self.next_tick.min(self.next_rebuild)
        } else {
            self.next_tick
        }
    }

    pub fn rebuild(
        &mut self,
        now: Instant,
        tunnels: &mut [Tunnel],
        lane: &LaneHandle,
    ) -> Result<(), Error> {
        let changes = self.mirror.catch_up()?;
        if changes.routes {
            self.restore_defences(tunnels);
            self.reconnect_revived(tunnels);
            self.follow_devices(tunnels, lane);
        }
        self.publish(changes, tunnels, lane);
        let end = clock::now();
        self.next_rebuild = end + end.saturating_duration_since(now) * REBUILD_PAUSE;
        Ok(())
    }

    /// It warns ever more rarely, so that a program that keeps deleting them cannot fill the log.
    fn restore_defences(&mut self, tunnels: &[Tunnel]) {
        let mut failure = None;
        for Tunnel { name, defences, .. } in tunnels {
            match defences.restore(self.mirror.view()) {
                Ok(false) => {}
                Ok(true) => {
                    self.repairs += 1;
                    if self.repairs.is_power_of_two() {
                        tracing::warn!(
                            "{name}: a leak guard or routing rule was deleted, and is back; if that \
                             was systemd-networkd, set ManageForeignRoutes=no and \
                             ManageForeignRoutingPolicyRules=no"
                        );
                    }
                }
                Err(error) => failure = Some((name, error)),
            }
        }
        self.failed_repairs = failure.as_ref().map_or(0, |_| self.failed_repairs + 1);
        if let Some((name, error)) = failure.filter(|_| self.failed_repairs.is_power_of_two()) {
            tracing::warn!("{name}: {}", error.to_line());
        }
    }

    /// Linux deletes a device's routes and IPv6 addresses when it is set down.
    fn reconnect_revived(&mut self, tunnels: &[Tunnel]) {
        let revived = self.mirror.take_revived();
        for Tunnel {
            name,
            identity,
            plan,
            ..
        } in tunnels
        {
            if revived.contains(&identity.device) {
                let connect = |mut netlink| provision::connect(&mut netlink, plan, identity.device);
                match Netlink::open().and_then(connect) {
                    Ok(()) => {
                        tracing::info!("{name} was set down and up, and has its routes again")
                    }
                    Err(error) => tracing::warn!("{}", error.to_line()),
                }
            }
        }
    }

    fn follow_devices(&mut self, tunnels: &mut [Tunnel], lane: &LaneHandle) {
        let view = self.mirror.view();
        let local = view.local_addresses();
        if let Err(error) = self.fast_path.follow_addresses(&local) {
            tracing::warn!("{error}");
        }
        self.exits = self.fast_path.follow_ports(view);
        for tunnel in tunnels {
            tunnel.routes.check_sources(&local);
            let link = view.link(tunnel.identity.device);
            if let Some(mtu) = link.and_then(|link| link.mtu.try_into().ok())
                && mtu != tunnel.mtu
            {
                tunnel.mtu = mtu;
                lane.send(Update::Mtu(tunnel.identity.id, mtu));
            }
        }
    }

    fn publish(&mut self, changes: Changes, tunnels: &mut [Tunnel], lane: &LaneHandle) {
        self.freshen_hops();
        let (mut next_hops, neighbours) =
            routing::next_hops(self.view(), &self.exits, &self.devices);
        next_hops.forwarding = self.forwarding();
        (self.next_hops, self.neighbours) = (Arc::new(next_hops), neighbours);
        lane.send(Update::NextHops(Arc::clone(&self.next_hops)));
        for tunnel in tunnels {
            tunnel.routes.refresh(changes.routes, self, lane);
        }
    }

    fn tick(&mut self, tunnels: &mut [Tunnel], lane: &LaneHandle) {
        if self.failed_repairs > 0 {
            self.restore_defences(tunnels);
        }
        let exits = self.fast_path.follow_ports(self.mirror.view());
        if exits != self.exits || self.forwarding() != self.next_hops.forwarding {
            self.exits = exits;
            self.publish(Changes::default(), tunnels, lane);
        }
        self.freshen_hops();
        for tunnel in tunnels {
            tunnel.routes.check_those_in_use(self, lane);
        }
    }

    fn freshen_hops(&mut self) {
        for (hop, &neighbour) in self.next_hops.hops.iter().zip(&self.neighbours) {
            if hop.take_used() {
                self.mirror.keep_fresh(neighbour);
            }
        }
    }

    fn forwarding(&self) -> Vec<Forwarding> {
        let links = self.devices.iter().map(|&device| self.view().link(device));
        // A device that is down takes no packets, so the fast path must not take them for it.
        let links = links.map(|link| link.filter(|link| link.is_up));
        links
            .map(|link| {
                link.map(|link| sysctl::forwarding(&link.name))
                    .unwrap_or_default()
            })
            .collect()
    }
}

impl AsFd for Router {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mirror.as_fd()
    }
}
