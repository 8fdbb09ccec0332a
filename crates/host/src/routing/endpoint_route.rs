//! The route of encrypted packets to a peer's endpoint.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use tightwire_dataplane::{Path, PortRoute};
use tightwire_packet::UdpTemplate;

use super::{EgressDevices, Mirror, View};
use crate::netlink::{Flow, NeighbourId, Route, Via};

/// Linux's route for a flow. It is valid until the routes change or Linux learns a path MTU.
#[derive(Clone, Debug)]
pub struct EndpointRoute {
    flow: Flow,
    route: Option<Route>,
}

impl EndpointRoute {
    pub fn ask(mirror: &mut Mirror, flow: Flow) -> Self {
        let route = mirror.route_for(&flow);
        Self { flow, route }
    }

    pub fn flow(&self) -> Flow {
        self.flow
    }

    pub fn neighbour(&self) -> Option<NeighbourId> {
        let Via::Device { index, gateway } = self.route.as_ref()?.via else {
            return None;
        };
        Some(NeighbourId {
            device: index,
            address: gateway.unwrap_or(self.flow.destination.ip()),
        })
    }

    pub fn path(&self, view: &View, egress_devices: &EgressDevices) -> Path {
        self.port_route(view, egress_devices)
            .map_or(Path::Socket, Path::Port)
    }

    fn port_route(&self, view: &View, egress_devices: &EgressDevices) -> Option<PortRoute> {
        let route = self.route.as_ref().filter(|route| !route.is_conditional)?;
        let next = self.neighbour()?;
        let egress = egress_devices.get(&next.device)?;
        let mac = view.neighbours.get(&next)?.mac;
        let nics = egress.nics_towards(mac, view)?;
        let limits = egress.limits(route, nics);
        let source = (egress.mac, (route.source?, self.flow.source_port).into());
        let destination = (mac, self.flow.destination);
        // A peer stays on one member of a bond, so that its packets keep their order.
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(self.flow.destination);
        let port = nics.ports[(hash as usize).checked_rem(nics.ports.len())?];
        Some(PortRoute {
            port,
            device: next.device,
            template: UdpTemplate::new(source, destination, limits.ttl)?.in_vlan(nics.vlan),
            mtu: limits.mtu,
            is_filtered: egress.is_filtered,
            is_translated: false,
        })
    }
}
