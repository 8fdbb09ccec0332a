//! Follows the host's routing, and turns it into what a lane needs to send without Linux.
//!
//! The control thread has a [`Mirror`] of the small tables: devices, addresses and neighbours.
//! There can be a million routes, so a [`Feed`] follows them on a thread of its own.

mod changes;
mod endpoint_route;
mod expiry;
mod feed;
mod fib;
mod mirror;
mod next_hops;
mod policy;
pub(crate) mod routed_nics;

use tightwire_dataplane::PortId;
use tightwire_packet::ethernet::Mac;

use crate::netlink::Route;
pub use changes::{Concerned, RoutingChanges};
pub use endpoint_route::EndpointRoute;
pub use feed::{Feed, RouteUpdate};
pub use fib::{Correction, Corrections, Table};
pub use mirror::{Changes, Mirror, View};
pub use next_hops::Resolver;
pub use policy::all_addresses;

/// A device that a lane can send on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EgressDevice {
    /// The NIC beneath the device, or a bond's active members.
    pub ports: Vec<PortId>,
    /// Whether the choice among `ports` hashes the TCP and UDP ports too.
    pub by_ports: bool,
    pub vlan: Option<u16>,
    pub mac: Mac,
    pub ipv4: Limits,
    pub ipv6: Limits,
    /// The firewall must see the packets that leave through the device.
    pub is_filtered: bool,
}

/// The egress devices, by interface index.
pub type EgressDevices = std::collections::BTreeMap<u32, EgressDevice>;

/// A device's defaults, which a route's own MTU or hop limit overrides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub mtu: u16,
    pub ttl: u8,
}

impl EgressDevice {
    fn limits(&self, route: &Route) -> Limits {
        let is_ipv4 = route.destination.addr().is_ipv4();
        let own = if is_ipv4 { self.ipv4 } else { self.ipv6 };
        Limits {
            mtu: own.mtu.min(mtu_of(route)),
            ttl: route.hop_limit.unwrap_or(own.ttl),
        }
    }
}

fn mtu_of(route: &Route) -> u16 {
    let mtu = route.mtu.and_then(|mtu| mtu.try_into().ok());
    mtu.unwrap_or(u16::MAX)
}
