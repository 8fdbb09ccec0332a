//! Follows the host's routing, and turns it into what a lane needs to send without Linux.

mod mirror;
mod next_hops;
mod path;

use tightwire_engine::{ArenaId, PortId};
use tightwire_packet::ethernet::Mac;

use crate::netlink::Route;
pub use mirror::{Changes, Mirror, View};
pub use next_hops::next_hops;
pub use path::EndpointRoute;

/// A port that a lane can send on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exit {
    pub device: u32,
    pub port: PortId,
    pub arena: ArenaId,
    pub mac: Mac,
    pub ipv4: Limits,
    pub ipv6: Limits,
}

/// What holds for a packet whose route says nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub mtu: u16,
    pub ttl: u8,
}

impl Exit {
    fn find(exits: &[Self], device: u32) -> Option<&Self> {
        exits.iter().find(|exit| exit.device == device)
    }

    fn limits(&self, route: &Route) -> Limits {
        let own = if route.destination.addr().is_ipv4() {
            self.ipv4
        } else {
            self.ipv6
        };
        let route_mtu = route.mtu.and_then(|mtu| mtu.try_into().ok());
        Limits {
            mtu: own.mtu.min(route_mtu.unwrap_or(u16::MAX)),
            ttl: route.hop_limit.unwrap_or(own.ttl),
        }
    }
}
