//! The way of sealed packets to a peer's endpoint.

use tightwire_engine::{Path, PortRoute};
use tightwire_packet::UdpTemplate;

use super::{Exit, Mirror, View};
use crate::netlink::{Flow, NeighbourId, Route, Via};

/// What Linux has said about a flow. It holds until routes change or a path MTU is learnt.
#[derive(Clone, Copy, Debug)]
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
        let Via::Device { index, gateway } = self.route?.via else {
            return None;
        };
        Some(NeighbourId {
            device: index,
            address: gateway.unwrap_or(self.flow.destination.ip()),
        })
    }

    /// `tunnel` is the device of the peer's own tunnel.
    pub fn path(&self, view: &View, exits: &[Exit], tunnel: u32) -> Path {
        if self.neighbour().is_some_and(|next| next.device == tunnel) {
            return Path::Loop;
        }
        self.port_route(view, exits)
            .map_or(Path::Socket, Path::Port)
    }

    fn port_route(&self, view: &View, exits: &[Exit]) -> Option<PortRoute> {
        let route = self.route.filter(|route| !route.is_conditional)?;
        let next = self.neighbour()?;
        let exit = Exit::find(exits, next.device)?;
        let limits = exit.limits(&route);
        let source = (exit.mac, (route.source?, self.flow.source_port).into());
        let destination = (view.neighbours.get(&next)?.mac, self.flow.destination);
        Some(PortRoute {
            port: exit.port,
            arena: exit.arena,
            template: UdpTemplate::new(source, destination, limits.ttl)?,
            mtu: limits.mtu,
        })
    }
}
