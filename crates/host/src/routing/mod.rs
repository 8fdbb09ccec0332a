//! Follows the host's routing, and turns it into what a lane needs to send without Linux.
//!
//! The control thread has a [`Mirror`] of what is small: devices, addresses and neighbours. Routes
//! can be a million, so a [`Feed`] follows them on a thread of its own.

mod expiry;
mod feed;
mod fib;
mod mirror;
mod next_hops;
mod path;
mod policy;

use tightwire_dataplane::PortId;
use tightwire_packet::ethernet::Mac;

use crate::netlink::Route;
pub use feed::{Feed, News};
pub use fib::Table;
pub use mirror::{Changes, Mirror, View};
pub use next_hops::Resolver;
pub use path::EndpointRoute;
pub use policy::all_addresses;

/// A device that a lane can send on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exit {
    /// The NIC beneath it, or a bond's active members.
    pub ports: Vec<PortId>,
    /// Whether the flows between two hosts are spread over those.
    pub by_ports: bool,
    pub vlan: Option<u16>,
    pub mac: Mac,
    pub ipv4: Limits,
    pub ipv6: Limits,
    /// The firewall must see what leaves through it.
    pub is_filtered: bool,
}

/// By device.
pub type Exits = std::collections::BTreeMap<u32, Exit>;

/// What holds for a packet whose route says nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub mtu: u16,
    pub ttl: u8,
}

impl Exit {
    fn limits(&self, route: &Route) -> Limits {
        let own = if route.destination.addr().is_ipv4() {
            self.ipv4
        } else {
            self.ipv6
        };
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
