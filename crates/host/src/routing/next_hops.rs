//! Resolves routes, egress devices and neighbours into the forwarding table for decrypted packets.
//!
//! Whatever this does not model exactly becomes [`Target::Kernel`].

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use tightwire_dataplane::{ForwardingTable, Multipath, NeighbourUse, NextHop, Target, TunnelId};
use tightwire_packet::ethernet;

use super::{EgressDevices, Table, View, mtu_of};
use crate::netlink::{Member, NeighbourId, Route, Via};
use crate::sysctl;

pub struct Resolver<'a> {
    view: &'a View,
    egress_devices: &'a EgressDevices,
    /// The interface index of each tunnel.
    tunnels: &'a [u32],
    usage: HashMap<NeighbourId, NeighbourUse>,
    /// Caches the targets of on-link routes, by device, whether they are IPv4, and the route's MTU.
    links: HashMap<(u32, bool, u16), Target>,
    /// Whether multipath hashes the TCP and UDP ports: first for IPv6, then for IPv4.
    by_ports: [bool; 2],
}

impl<'a> Resolver<'a> {
    pub fn new(view: &'a View, egress_devices: &'a EgressDevices, tunnels: &'a [u32]) -> Self {
        Self {
            view,
            egress_devices,
            tunnels,
            usage: HashMap::new(),
            links: HashMap::new(),
            by_ports: [false, true].map(sysctl::multipath_by_ports),
        }
    }

    /// Returns the table and the neighbours in it. The caller sets the non-routing fields.
    pub fn resolve(
        mut self,
        table: &Table,
    ) -> (ForwardingTable, HashMap<NeighbourId, NeighbourUse>) {
        let target = |route: &Option<Arc<Route>>| {
            route.as_ref().map_or(Target::Kernel, |it| self.target(it))
        };
        let sources = &table.policy.sources;
        let targets = table.infos.iter().map(target).collect();
        let mtus = self.tunnels.iter().map(|&device| table.least_mtu(device));
        let next_hops = ForwardingTable {
            narrowest_route: mtus.min().filter(|&mtu| mtu < u16::MAX),
            routes: Arc::clone(&table.routes),
            targets,
            policy_sources: (!sources.is_empty())
                .then(|| sources.iter().map(|&net| (net, ())).collect()),
            ..ForwardingTable::default()
        };
        (next_hops, self.usage)
    }

    fn target(&mut self, route: &Route) -> Target {
        match &route.via {
            &Via::Device { index, gateway } => self.through(route, index, gateway),
            Via::Multipath(members) => self.multipath(route, members),
            Via::Local => Target::Local,
            Via::Unreachable | Via::Other => Target::Kernel,
        }
    }

    /// A dead next hop's share of the hash goes to the live next hops, so that no other flow moves.
    fn multipath(&mut self, route: &Route, members: &[Member]) -> Target {
        let by_ports = self.by_ports[usize::from(is_ipv4(route))];
        let live = |member: &Member| {
            let target = member.is_live.then(|| self.member(route, member));
            (member.weight, target)
        };
        let members: Vec<_> = members.iter().map(live).collect();
        let survivors = members
            .iter()
            .filter_map(|(weight, it)| Some((*weight, it.clone()?)));
        let survivors = Multipath::over(survivors, by_ports);
        let shares = members.into_iter();
        Multipath::over(
            shares.map(|(weight, target)| (weight, target.unwrap_or_else(|| survivors.clone()))),
            by_ports,
        )
    }

    fn member(&mut self, route: &Route, member: &Member) -> Target {
        let (device, gateway) = (member.device, member.gateway);
        match (self.through(route, device, gateway), gateway) {
            (Target::Kernel, Some(address)) if self.egress_devices.contains_key(&device) => {
                let usage = self.usage_of(NeighbourId { device, address });
                // Resolve at once, so that no flow starts on the next hop that Linux would choose.
                usage.note();
                Target::Unresolved(usage)
            }
            (target, _) => target,
        }
    }

    fn through(&mut self, route: &Route, device: u32, gateway: Option<IpAddr>) -> Target {
        let target = match (self.tunnels.iter().position(|&own| own == device), gateway) {
            (Some(tunnel), _) => self.view.links.get(&device).map(|link| Target::Tunnel {
                id: TunnelId(tunnel as u16),
                mtu: mtu_of(route).min(link.mtu.try_into().unwrap_or(u16::MAX)),
            }),
            _ if !self.egress_devices.contains_key(&device) => None,
            (None, Some(address)) => self.neighbour(route, NeighbourId { device, address }),
            (None, None) => Some(self.on_link(route, device)),
        };
        target.unwrap_or(Target::Kernel)
    }

    fn on_link(&mut self, route: &Route, device: u32) -> Target {
        let key = (device, is_ipv4(route), mtu_of(route));
        if let Some(known) = self.links.get(&key) {
            return known.clone();
        }
        let neighbours = self.view.neighbours_on(device);
        let of_family = neighbours.filter(|id| id.address.is_ipv4() == is_ipv4(route));
        let targets =
            of_family.filter_map(|id| Some((id.address.into(), self.neighbour(route, id)?)));
        let target = Target::OnLink(Arc::new(targets.collect()));
        self.links.insert(key, target.clone());
        target
    }

    /// Returns `None` unless the neighbour is resolved and a lane can send to it.
    fn neighbour(&mut self, route: &Route, id: NeighbourId) -> Option<Target> {
        let egress = self.egress_devices.get(&id.device)?;
        let mac = self.view.neighbours.get(&id)?.mac;
        let nics = egress.nics_towards(mac, self.view)?;
        let usage = self.usage_of(id);
        let hops = nics.ports.iter().map(|&port| NextHop {
            port,
            device: id.device,
            ethernet: ethernet::Header::new(egress.mac, mac, is_ipv4(route)).in_vlan(nics.vlan),
            mtu: egress.limits(route, nics).mtu,
            is_filtered: egress.is_filtered,
            usage: usage.clone(),
        });
        let hops = hops.map(|hop| (1, Target::NextHop(hop)));
        Some(Multipath::over(hops, nics.by_ports))
    }

    fn usage_of(&mut self, id: NeighbourId) -> NeighbourUse {
        self.usage.entry(id).or_default().clone()
    }
}

fn is_ipv4(route: &Route) -> bool {
    route.destination.addr().is_ipv4()
}
