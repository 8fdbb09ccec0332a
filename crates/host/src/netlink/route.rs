//! Reads, adds and deletes routes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use netlink_packet_core::{Emitable, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{DelRoute, GetRoute, NewRoute};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteNextHop,
    RouteNextHopFlags, RouteScope, RouteType, RouteVia,
};

use super::connection::MAX_BATCH;
use super::{KERNEL_PROTOCOL, Netlink, PROTOCOL, family_of, unspecified};

pub const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;
pub(crate) const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;
pub(crate) const MIN_GUARD_METRIC: u32 = 0xff00_0000;
/// The dummy gateway of a tunnel in an IPv6 multipath route. Linux refuses a next hop without a
/// gateway, or with the device's own address. A TUN device never resolves its gateway.
pub(crate) const MEMBER_GATEWAY: Ipv6Addr =
    Ipv6Addr::new(0xfe80, 0, 0, 0, 0x7469, 0x6768, 0x7477, 0x6972);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub table: u32,
    pub destination: IpNet,
    pub metric: u32,
    pub via: Via,
    /// The route applies only to some sources, or to one TOS.
    pub is_selective: bool,
    /// The route encapsulates, or Linux may skip it because it has expired or its link is down.
    pub is_conditional: bool,
    /// Linux has marked the route neither `dead` nor `linkdown`.
    pub is_live: bool,
    /// The time until the route expires, which is zero afterwards.
    pub lifetime: Option<Duration>,
    pub source: Option<IpAddr>,
    pub mtu: Option<u32>,
    pub hop_limit: Option<u8>,
    /// The id of the nexthop object that the route refers to.
    pub object: Option<u32>,
    /// A hash of the other attributes that distinguish routes with the same metric.
    pub variant: u64,
    pub protocol: u8,
    pub is_ours: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Via {
    /// Without a gateway, the destination is on the link.
    Device {
        index: u32,
        gateway: Option<IpAddr>,
    },
    /// The next hops, sorted.
    Multipath(Vec<Member>),
    /// Delivered to this host, by one of its addresses or by broadcast.
    Local,
    Unreachable,
    Other,
}

/// One next hop of a multipath route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Member {
    pub device: u32,
    pub gateway: Option<IpAddr>,
    pub weight: u16,
    pub is_live: bool,
}

/// The routes to dump. The kernel applies the filter, which can spare us a million messages.
#[derive(Clone, Copy)]
pub enum RouteFilter {
    All,
    Ipv6,
    Protocol(u8),
    Through(u32),
}

/// The fields that decide the route of a UDP datagram that this host sends.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub source: Option<IpAddr>,
    pub source_port: u16,
    pub destination: SocketAddr,
    pub mark: Option<u32>,
}

impl Route {
    /// Returns a route with our protocol and no optional attributes.
    pub fn new(table: u32, destination: IpNet, metric: u32, via: Via) -> Self {
        Self {
            table,
            destination,
            metric,
            protocol: match via {
                Via::Device { .. } => PROTOCOL,
                _ => KERNEL_PROTOCOL,
            },
            via,
            is_selective: false,
            is_conditional: false,
            is_live: true,
            lifetime: None,
            source: None,
            mtu: None,
            hop_limit: None,
            object: None,
            variant: 0,
            is_ours: true,
        }
    }

    pub fn device(&self) -> Option<u32> {
        match self.via {
            Via::Device { index, .. } => Some(index),
            _ => None,
        }
    }

    /// The devices of all next hops.
    pub fn devices(&self) -> impl Iterator<Item = u32> {
        let members = match &self.via {
            Via::Multipath(members) => members.as_slice(),
            _ => &[],
        };
        members.iter().map(|it| it.device).chain(self.device())
    }

    pub fn read(message: RouteMessage) -> Option<Self> {
        let header = message.header;
        let mut destination = unspecified(header.address_family)?;
        let is_live = !(header.flags).intersects(RouteFlags::Dead | RouteFlags::Linkdown);
        let mut route = Self {
            is_selective: header.tos != 0,
            is_conditional: !is_live,
            is_live,
            protocol: header.protocol.into(),
            ..Self::new(header.table.into(), destination.into(), 0, Via::Other)
        };
        let mut variant = DefaultHasher::new();
        let kind = [
            header.protocol.into(),
            header.scope.into(),
            header.kind.into(),
        ];
        (kind as [u8; 3], header.tos, header.source_prefix_length).hash(&mut variant);
        let (mut device, mut members) = (None, Vec::new());
        for attribute in &message.attributes {
            match attribute {
                &RouteAttribute::Table(table) => route.table = table,
                RouteAttribute::Destination(address) => destination = ip(address)?,
                &RouteAttribute::Priority(metric) => route.metric = metric,
                &RouteAttribute::Oif(index) => device = Some(index),
                &RouteAttribute::NhId(id) => route.object = Some(id),
                RouteAttribute::PrefSource(address) => route.source = ip(address),
                RouteAttribute::Metrics(metrics) => route.read_metrics(metrics),
                RouteAttribute::CacheInfo(info) if info.expires != 0 => {
                    // `expires` counts hundredths of a second, and is negative after the expiry.
                    let left = u64::try_from(info.expires.cast_signed()).unwrap_or(0);
                    route.lifetime = Some(Duration::from_millis(10 * left));
                    route.is_conditional |= left == 0;
                }
                RouteAttribute::Source(_) => route.is_selective = true,
                RouteAttribute::MultiPath(hops) => {
                    members = hops.iter().map(Member::read).collect();
                    route.is_conditional |= hops.iter().any(|hop| encapsulates(&hop.attributes));
                }
                _ => {}
            }
            hash_attribute(attribute, &mut variant);
        }
        route.is_conditional |= encapsulates(&message.attributes);
        route.variant = variant.finish();
        route.destination = IpNet::new(destination, header.destination_prefix_length).ok()?;
        members.sort_unstable();
        let gateway = gateway(&message.attributes);
        route.via = match (header.kind, device) {
            (RouteType::Unicast, _) if !members.is_empty() => Via::Multipath(members),
            (RouteType::Unicast, Some(index)) => Via::Device { index, gateway },
            (RouteType::Local | RouteType::Broadcast | RouteType::Anycast, _) => Via::Local,
            (RouteType::Unreachable, _) => Via::Unreachable,
            _ => Via::Other,
        };
        route.is_ours = route.protocol == PROTOCOL
            || route.protocol == KERNEL_PROTOCOL && route.is_guard_or_shared();
        Some(route)
    }

    /// Whether this looks like a leak guard or our multipath route. Linux itself creates neither.
    fn is_guard_or_shared(&self) -> bool {
        match self.via {
            Via::Unreachable => self.metric >= MIN_GUARD_METRIC,
            Via::Multipath(_) => true,
            // This is what remains of an IPv6 multipath route whose other devices were deleted.
            Via::Device { gateway, .. } => gateway == Some(MEMBER_GATEWAY.into()),
            Via::Local | Via::Other => false,
        }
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

    /// Encodes the fields that [`Self::new`] sets.
    fn message(&self) -> RouteMessage {
        let mut message = message_for(self.destination);
        message.header.protocol = self.protocol.into();
        let attributes = &mut message.attributes;
        attributes.push(RouteAttribute::Table(self.table));
        attributes.push(RouteAttribute::Priority(self.metric));
        attributes.extend(self.device().map(RouteAttribute::Oif));
        if let Via::Multipath(members) = &self.via {
            let hops = members.iter().map(Member::next_hop).collect();
            attributes.push(RouteAttribute::MultiPath(hops));
        }
        (message.header.kind, message.header.scope) = match self.via {
            Via::Device { .. } | Via::Multipath(_) => (RouteType::Unicast, RouteScope::Link),
            _ => (RouteType::Unreachable, RouteScope::Universe),
        };
        message
    }
}

impl Member {
    /// Encodes the next hop with a weight of 1.
    fn next_hop(&self) -> RouteNextHop {
        let mut hop = RouteNextHop::default();
        hop.interface_index = self.device;
        let gateway = self.gateway.map(|it| RouteAttribute::Gateway(it.into()));
        hop.attributes.extend(gateway);
        hop
    }

    fn read(hop: &RouteNextHop) -> Self {
        Self {
            device: hop.interface_index,
            gateway: gateway(&hop.attributes),
            weight: u16::from(hop.hops) + 1,
            is_live: !(hop.flags).intersects(RouteNextHopFlags::Dead | RouteNextHopFlags::Linkdown),
        }
    }
}

fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        &RouteAttribute::Via(RouteVia::Inet6(address)) => Some(address.into()),
        _ => None,
    })
}

fn encapsulates(attributes: &[RouteAttribute]) -> bool {
    (attributes.iter()).any(|attribute| matches!(attribute, RouteAttribute::EncapType(_)))
}

fn hash_attribute(attribute: &RouteAttribute, variant: &mut impl Hasher) {
    use RouteAttribute::{Encap, Metrics, Realm, Source};
    if matches!(attribute, Encap(_) | Metrics(_) | Realm(_) | Source(_)) {
        let mut bytes = vec![0; attribute.buffer_len()];
        attribute.emit(&mut bytes);
        variant.write(&bytes);
    }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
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
    pub fn routes(&mut self, filter: RouteFilter) -> io::Result<Vec<Route>> {
        let mut routes = Vec::new();
        self.for_each_route(filter, |route| routes.push(route))?;
        Ok(routes)
    }

    /// Visits the IPv4 and IPv6 routes of all tables, but no cached exceptions such as a path MTU.
    pub(crate) fn for_each_route(
        &mut self,
        filter: RouteFilter,
        mut visit: impl FnMut(Route),
    ) -> io::Result<()> {
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut request = RouteMessage::default();
            request.header.address_family = family;
            match filter {
                RouteFilter::Ipv6 if family == AddressFamily::Inet => continue,
                RouteFilter::All | RouteFilter::Ipv6 => {}
                RouteFilter::Protocol(protocol) => request.header.protocol = protocol.into(),
                RouteFilter::Through(index) => request.attributes.push(RouteAttribute::Oif(index)),
            }
            self.dump_filtered(GetRoute(request), |reply| {
                // A kernel without IPv6 answers with the other families.
                if let NewRoute(route) = reply
                    && route.header.address_family == family
                    && let Some(route) = Route::read(route)
                {
                    visit(route);
                }
            })?;
        }
        Ok(())
    }

    /// Like `ip route get` for UDP, with any learnt path MTU. `None` without a route.
    pub fn route_for(&mut self, flow: &Flow) -> Option<Route> {
        self.route_of(flow, libc::IPPROTO_UDP as u8, None).ok()
    }

    /// Like `ip route get` for any protocol, optionally for a packet that arrives on a device. The
    /// error is Linux's reason for having no route.
    pub fn route_of(
        &mut self,
        flow: &Flow,
        protocol: u8,
        arrival: Option<u32>,
    ) -> io::Result<Route> {
        let mut request = message_for(flow.destination.ip().into());
        let attributes = &mut request.attributes;
        attributes.push(RouteAttribute::IpProto(protocol));
        attributes.push(RouteAttribute::Sport(flow.source_port));
        attributes.push(RouteAttribute::Dport(flow.destination.port()));
        attributes.extend(flow.mark.map(RouteAttribute::Mark));
        attributes.extend(arrival.map(RouteAttribute::Iif));
        if let SocketAddr::V6(destination) = flow.destination
            && destination.scope_id() != 0
        {
            attributes.push(RouteAttribute::Oif(destination.scope_id()));
        }
        if let Some(source) = flow.source {
            attributes.push(RouteAttribute::Source(source.into()));
            request.header.source_prefix_length = IpNet::from(source).prefix_len();
        }
        let route = match self.request(GetRoute(request), 0)? {
            Some(NewRoute(reply)) => Route::read(reply),
            _ => None,
        };
        let route = route.ok_or(io::ErrorKind::NetworkUnreachable)?;
        let source = flow.source.or(route.source);
        Ok(Route { source, ..route })
    }

    pub(crate) fn add_route(&mut self, route: &Route) -> io::Result<()> {
        self.change(NewRoute(route.message()), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Adds all routes, in order and many with each system call, or else none. An error comes with
    /// the route that has failed first.
    pub(crate) fn add_routes<'a>(
        &mut self,
        routes: &[&'a Route],
    ) -> Result<(), (&'a Route, io::Error)> {
        for (batch, start) in routes.chunks(MAX_BATCH).zip((0..).step_by(MAX_BATCH)) {
            let messages = batch.iter().map(|route| NewRoute(route.message()));
            let outcome = self.change_all(messages, NLM_F_CREATE | NLM_F_EXCL);
            // Without Linux's answer, no route of the batch is known to be ours to delete.
            let sent = if outcome.is_ok() { batch.len() } else { 0 };
            let failures = outcome.unwrap_or_else(|error| vec![(0, error)]);
            let failed = Vec::from_iter(failures.iter().map(|it| start + it.0));
            if let Some((first, error)) = failures.into_iter().next() {
                for added in (0..start + sent).rev().filter(|it| !failed.contains(it)) {
                    // Report the first error, not the rollback's.
                    let _ = self.delete_route(routes[added]);
                }
                return Err((batch[first], error));
            }
        }
        Ok(())
    }

    /// Replaces the route that has the same table, destination and metric.
    pub(crate) fn replace_route(&mut self, route: &Route) -> io::Result<()> {
        self.change(NewRoute(route.message()), NLM_F_CREATE | NLM_F_REPLACE)
    }

    /// Deletes only a route with the same protocol.
    pub(crate) fn delete_route(&mut self, route: &Route) -> io::Result<()> {
        self.delete(DelRoute(route.message()))
    }
}
