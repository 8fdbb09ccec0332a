//! Follows the host's routing, and turns it into what a lane needs to send without Linux.
//!
//! The control thread has a [`Mirror`] of the small tables: devices, addresses and neighbours.
//! There can be a million routes, so a [`Feed`] follows them on a thread of its own.

mod changes;
mod endpoint_route;
mod expiry;
mod fdb;
mod feed;
mod fib;
mod mirror;
mod next_hops;
mod policy;
pub(crate) mod routed_nics;

use std::collections::BTreeMap;

use tightwire_dataplane::PortId;
use tightwire_packet::ethernet::Mac;

use crate::netlink::{FdbKey, Route};
pub use changes::{Concerned, RoutingChanges};
pub use endpoint_route::EndpointRoute;
pub use fdb::{Fdb, Station, fdb_key};
pub use feed::{Feed, RouteUpdate};
pub use fib::{Correction, Corrections, Table};
pub use mirror::{Changes, Mirror, View};
pub use next_hops::Resolver;
pub use policy::all_addresses;

/// A device that a lane can send on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EgressDevice {
    pub lower: Lower,
    pub mac: Mac,
    pub ipv4: Limits,
    pub ipv6: Limits,
    /// The firewall must see the packets that leave through the device.
    pub is_filtered: bool,
}

/// What is beneath an egress device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lower {
    Nics(EgressNics),
    /// A frame leaves by the member that the forwarding database has for its destination.
    Bridge {
        index: u32,
        /// As in [`FdbKey`].
        vlan: u16,
        /// The members that a lane can send on, by interface index.
        members: BTreeMap<u32, EgressNics>,
    },
}

/// A NIC, or a bond's active members.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EgressNics {
    pub ports: Vec<PortId>,
    /// Whether the choice among `ports` hashes the TCP and UDP ports too.
    pub by_ports: bool,
    pub vlan: Option<u16>,
    /// A bridge drops what exceeds the MTU of its member, whatever its own MTU is.
    pub mtu: u16,
}

/// The egress devices, by interface index.
pub type EgressDevices = BTreeMap<u32, EgressDevice>;

/// A device's defaults, which a route's own MTU or hop limit overrides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub mtu: u16,
    pub ttl: u8,
}

impl EgressDevice {
    /// Returns `None` if a bridge would flood the frame, or send it where a lane cannot.
    pub fn nics_towards(&self, mac: Mac, view: &View) -> Option<&EgressNics> {
        match &self.lower {
            Lower::Nics(nics) => Some(nics),
            &Lower::Bridge {
                index: bridge,
                vlan,
                ref members,
            } => members.get(&view.fdb.member(FdbKey { bridge, vlan, mac })?),
        }
    }

    fn limits(&self, route: &Route, nics: &EgressNics) -> Limits {
        let is_ipv4 = route.destination.addr().is_ipv4();
        let own = if is_ipv4 { self.ipv4 } else { self.ipv6 };
        Limits {
            mtu: own.mtu.min(nics.mtu).min(mtu_of(route)),
            ttl: route.hop_limit.unwrap_or(own.ttl),
        }
    }
}

fn mtu_of(route: &Route) -> u16 {
    let mtu = route.mtu.and_then(|mtu| mtu.try_into().ok());
    mtu.unwrap_or(u16::MAX)
}
