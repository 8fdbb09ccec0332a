//! Joins a table's ways with exits and neighbours, into what a lane does with opened packets.
//!
//! Whatever this does not model exactly becomes [`Target::Kernel`].

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use tightwire_dataplane::{ForwardingTable, Multipath, NeighbourUse, NextHop, Target, TunnelId};
use tightwire_packet::ethernet;

use super::{Exits, Table, View, mtu_of};
use crate::netlink::{Member, NeighbourId, Route, Via};
use crate::sysctl;

pub struct Resolver<'a> {
    view: &'a View,
    exits: &'a Exits,
    /// Each tunnel's device.
    tunnels: &'a [u32],
    usage: HashMap<NeighbourId, NeighbourUse>,
    /// By device, whether the packets are IPv4, and the route's MTU.
    links: HashMap<(u32, bool, u16), Target>,
    /// For IPv6 and for IPv4.
    by_ports: [bool; 2],
}

impl<'a> Resolver<'a> {
    pub fn new(view: &'a View, exits: &'a Exits, tunnels: &'a [u32]) -> Self {
        Self {
            view,
            exits,
            tunnels,
            usage: HashMap::new(),
            links: HashMap::new(),
            by_ports: [false, true].map(sysctl::multipath_by_ports),
        }
    }

    /// The caller fills in what does not follow from routes. Also returns the neighbours that the
    /// lane may use.
    pub fn resolve(
        mut self,
        table: &Table,
    ) -> (ForwardingTable, HashMap<NeighbourId, NeighbourUse>) {
        let target =
            |way: &Option<Arc<Route>>| way.as_ref().map_or(Target::Kernel, |it| self.way(it));
        let sources = &table.policy.sources;
        let targets = table.ways.iter().map(target).collect();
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

    fn way(&mut self, way: &Route) -> Target {
        match &way.via {
            &Via::Device { index, gateway } => self.through(way, index, gateway),
            Via::Multipath(members) => self.multipath(way, members),
            Via::Local => Target::Local,
            Via::Unreachable | Via::Other => Target::Kernel,
        }
    }

    /// Dead members keep their shares and pass them on, so that the flows of the others stay put.
    fn multipath(&mut self, way: &Route, members: &[Member]) -> Target {
        let by_ports = self.by_ports[usize::from(is_ipv4(way))];
        let live = |member: &Member| {
            (
                member.weight,
                member.is_live.then(|| self.member(way, member)),
            )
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

    fn member(
        &mut self,
        way: &Route,
        &Member {
            device, gateway, ..
        }: &Member,
    ) -> Target {
        match (self.through(way, device, gateway), gateway) {
            (Target::Kernel, Some(address)) if self.exits.contains_key(&device) => {
                let usage = self.usage_of(NeighbourId { device, address });
                // At once, so that no flow starts on the member that Linux would choose.
                usage.note();
                Target::Unresolved(usage)
            }
            (target, _) => target,
        }
    }

    fn through(&mut self, way: &Route, device: u32, gateway: Option<IpAddr>) -> Target {
        let target = match (self.tunnels.iter().position(|&own| own == device), gateway) {
            (Some(tunnel), _) => self.view.links.get(&device).map(|link| Target::Tunnel {
                id: TunnelId(tunnel as u16),
                mtu: mtu_of(way).min(link.mtu.try_into().unwrap_or(u16::MAX)),
            }),
            _ if !self.exits.contains_key(&device) => None,
            (None, Some(address)) => self.neighbour(way, NeighbourId { device, address }),
            (None, None) => Some(self.on_link(way, device)),
        };
        target.unwrap_or(Target::Kernel)
    }

    fn on_link(&mut self, way: &Route, device: u32) -> Target {
        let key = (device, is_ipv4(way), mtu_of(way));
        if let Some(known) = self.links.get(&key) {
            return known.clone();
        }
        let neighbours = self.view.neighbours_on(device);
        let of_family = neighbours.filter(|id| id.address.is_ipv4() == is_ipv4(way));
        let targets =
            of_family.filter_map(|id| Some((id.address.into(), self.neighbour(way, id)?)));
        let target = Target::OnLink(Arc::new(targets.collect()));
        self.links.insert(key, target.clone());
        target
    }

    /// `None` unless the device is an exit and the neighbour is resolved.
    fn neighbour(&mut self, way: &Route, id: NeighbourId) -> Option<Target> {
        let exit = self.exits.get(&id.device)?;
        let mac = self.view.neighbours.get(&id)?.mac;
        let usage = self.usage_of(id);
        let hops = exit.ports.iter().map(|&port| NextHop {
            port,
            ethernet: ethernet::Header::new(exit.mac, mac, is_ipv4(way)).in_vlan(exit.vlan),
            mtu: exit.limits(way).mtu,
            is_filtered: exit.is_filtered,
            usage: usage.clone(),
        });
        Some(Multipath::over(
            hops.map(|hop| (1, Target::NextHop(hop))),
            exit.by_ports,
        ))
    }

    fn usage_of(&mut self, id: NeighbourId) -> NeighbourUse {
        self.usage.entry(id).or_default().clone()
    }
}

fn is_ipv4(way: &Route) -> bool {
    way.destination.addr().is_ipv4()
}
