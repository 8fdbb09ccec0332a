//! Routes.

use std::io;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{DelRoute, GetRoute, NewRoute};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteScope, RouteType,
    RouteVia,
};

use super::{Netlink, PROTOCOL, family_of, unspecified};

pub const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;
pub const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub table: u32,
    pub destination: IpNet,
    pub metric: u32,
    pub via: Via,
    /// Its next hop, its encapsulation, or whether it applies at all depends on more than the
    /// destination.
    pub is_conditional: bool,
    pub source: Option<IpAddr>,
    pub mtu: Option<u32>,
    pub hop_limit: Option<u8>,
    pub is_ours: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// Without a gateway, the destination is on the link.
    Device {
        index: u32,
        gateway: Option<IpAddr>,
    },
    Local,
    Unreachable,
    Other,
}

/// What decides the route of a UDP datagram that this host sends.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub source: Option<IpAddr>,
    pub source_port: u16,
    pub destination: SocketAddr,
    pub mark: Option<u32>,
}

impl Route {
    /// One of ours, in its simplest form.
    pub fn new(table: u32, destination: IpNet, metric: u32, via: Via) -> Self {
        Self {
            table,
            destination,
            metric,
            via,
            is_conditional: false,
            source: None,
            mtu: None,
            hop_limit: None,
            is_ours: true,
        }
    }

    pub fn device(&self) -> Option<u32> {
        match self.via {
            Via::Device { index, .. } => Some(index),
            _ => None,
        }
    }

    fn read(message: RouteMessage) -> Option<Self> {
        let header = message.header;
        let mut destination = unspecified(header.address_family)?;
        let mut route = Self {
            is_conditional: header.tos != 0
                || header
                    .flags
                    .intersects(RouteFlags::Dead | RouteFlags::Linkdown),
            is_ours: header.protocol == PROTOCOL.into(),
            ..Self::new(header.table.into(), destination.into(), 0, Via::Other)
        };
        let (mut device, mut gateway) = (None, None);
        for attribute in message.attributes {
            match attribute {
                RouteAttribute::Table(table) => route.table = table,
                RouteAttribute::Destination(address) => destination = ip(address)?,
                RouteAttribute::Priority(metric) => route.metric = metric,
                RouteAttribute::Oif(index) => device = Some(index),
                RouteAttribute::Gateway(address) => gateway = ip(address),
                RouteAttribute::Via(RouteVia::Inet6(address)) => gateway = Some(address.into()),
                RouteAttribute::PrefSource(address) => route.source = ip(address),
                RouteAttribute::Metrics(metrics) => route.read_metrics(&metrics),
                RouteAttribute::Source(_)
                | RouteAttribute::Via(_)
                | RouteAttribute::MultiPath(_)
                | RouteAttribute::EncapType(_) => route.is_conditional = true,
                _ => {}
            }
        }
        route.destination = IpNet::new(destination, header.destination_prefix_length).ok()?;
        route.via = match (header.kind, device) {
            (RouteType::Unicast, Some(index)) => Via::Device { index, gateway },
            (RouteType::Local, _) => Via::Local,
            (RouteType::Unreachable, _) => Via::Unreachable,
            _ => Via::Other,
        };
        Some(route)
    }

    fn read_metrics(&mut self, metrics: &[RouteMetric]) {
        for metric in metrics {
            match *metric {
                RouteMetric::Mtu(mtu) => self.mtu = Some(mtu),
                RouteMetric::Hoplimit(limit) => self.hop_limit = limit.try_into().ok(),
                _ => {}
            }
        }
    }

    /// Covers what [`Self::new`] sets.
    fn message(&self) -> RouteMessage {
        let mut message = message_for(self.destination);
        message.header.protocol = PROTOCOL.into();
        message.attributes.push(RouteAttribute::Table(self.table));
        message
            .attributes
            .push(RouteAttribute::Priority(self.metric));
        message
            .attributes
            .extend(self.device().map(RouteAttribute::Oif));
        (message.header.kind, message.header.scope) = match self.via {
            Via::Device { .. } => (RouteType::Unicast, RouteScope::Link),
            _ => (RouteType::Unreachable, RouteScope::Universe),
        };
        message
    }
}

fn ip(address: RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}

fn message_for(destination: IpNet) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family_of(destination.addr());
    message.header.destination_prefix_length = destination.prefix_len();
    message.attributes = vec![RouteAttribute::Destination(destination.addr().into())];
    message
}

impl Netlink {
    /// Those of IPv4 and IPv6 in all tables, without the exceptions that Linux has learnt.
    pub fn routes(&mut self) -> io::Result<Vec<Route>> {
        self.dump(GetRoute(RouteMessage::default()), |answer| match answer {
            NewRoute(route) if !route.header.flags.contains(RouteFlags::Cloned) => {
                Route::read(route)
            }
            _ => None,
        })
    }

    /// What `ip route get` says, with the path MTU if one has been learnt. `None` without a route.
    pub fn route_for(&mut self, flow: &Flow) -> Option<Route> {
        let mut request = message_for(flow.destination.ip().into());
        let attributes = &mut request.attributes;
        attributes.push(RouteAttribute::IpProto(libc::IPPROTO_UDP as u8));
        attributes.push(RouteAttribute::Sport(flow.source_port));
        attributes.push(RouteAttribute::Dport(flow.destination.port()));
        attributes.extend(flow.mark.map(RouteAttribute::Mark));
        if let SocketAddr::V6(destination) = flow.destination
            && destination.scope_id() != 0
        {
            attributes.push(RouteAttribute::Oif(destination.scope_id()));
        }
        if let Some(source) = flow.source {
            attributes.push(RouteAttribute::Source(source.into()));
            request.header.source_prefix_length = IpNet::from(source).prefix_len();
        }
        let Ok(Some(NewRoute(mut answer))) = self.request(GetRoute(request), 0) else {
            return None;
        };
        // The answer repeats the source that we asked for, which is no condition.
        answer
            .attributes
            .retain(|attribute| !matches!(attribute, RouteAttribute::Source(_)));
        let route = Route::read(answer)?;
        let source = flow.source.or(route.source);
        Some(Route { source, ..route })
    }

    pub(crate) fn add_route(&mut self, route: &Route) -> io::Result<()> {
        self.request(NewRoute(route.message()), NLM_F_CREATE | NLM_F_EXCL)
            .map(drop)
    }

    /// Deletes only a route of ours.
    pub(crate) fn delete_route(&mut self, route: &Route) -> io::Result<()> {
        self.delete(DelRoute(route.message()))
    }
}
