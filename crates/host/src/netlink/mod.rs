//! Talks to the kernel over netlink: links, bridges, addresses, neighbours, routes and rules.
//!
//! Each kind of object has a plain record with just the fields that we use.

mod address;
mod backlog;
mod bridge;
mod channel;
pub(crate) mod connection;
mod events;
mod fdb;
mod foreign;
#[cfg(test)]
pub(crate) mod fuzz;
mod link;
mod module;
mod namespace;
mod neighbour;
pub mod netdev;
mod route;
mod rtnetlink;
mod rule;

use std::net::IpAddr;

use netlink_packet_core::{NLA_HEADER_SIZE, Nla, NlasIterator};
use netlink_packet_route::AddressFamily;

pub use address::Address;
pub use backlog::Backlogs;
pub(crate) use bridge::RTNLGRP_BRVLAN;
pub use bridge::{BridgePortSettings, BridgeSettings, BridgeVlans};
pub(crate) use channel::Channel;
pub(crate) use events::{Event, Events};
pub use fdb::{FdbEntry, FdbKey};
pub use foreign::ForeignUppers;
pub(crate) use link::IPV6_MIN_MTU;
pub use link::{Link, LinkKind};
pub(crate) use module::{Module, NFNETLINK_MISSING};
pub use neighbour::{Neighbour, NeighbourId};
pub use route::{Flow, MAIN_TABLE, Member, Route, RouteFilter, Via};
pub(crate) use route::{LOCAL_TABLE, MEMBER_GATEWAY, MIN_GUARD_METRIC};
pub use rtnetlink::Netlink;
pub(crate) use rule::{Rule, Selector};

/// Marks our addresses, and our routes into a single device. `ip` shows it as `proto 116`.
pub(crate) const PROTOCOL: u8 = 116;
/// By default systemd-networkd deletes foreign rules, and foreign routes without a single device,
/// unless their protocol is `kernel`. So leak guards, multipath routes and rules have that
/// protocol, and are recognised by other marks. In version 0.1.0 they have [`PROTOCOL`].
pub(crate) const KERNEL_PROTOCOL: u8 = libc::RTPROT_KERNEL;

/// Returns the value of the first netlink attribute of this kind.
pub(crate) fn find_nla(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut attributes = NlasIterator::new(attributes).map_while(Result::ok);
    let found = attributes.find(|it| it.kind() == kind)?;
    let length = usize::from(found.length());
    found.into_inner().get(NLA_HEADER_SIZE..length)
}

/// Returns the bytes of an attribute that the netlink crates leave undecoded.
pub(crate) fn nla_value(attribute: &impl Nla) -> Vec<u8> {
    let mut bytes = vec![0; attribute.value_len()];
    attribute.emit_value(&mut bytes);
    bytes
}

fn family_of(address: IpAddr) -> AddressFamily {
    family(address.is_ipv4())
}

fn family(ipv4: bool) -> AddressFamily {
    if ipv4 {
        AddressFamily::Inet
    } else {
        AddressFamily::Inet6
    }
}

/// The unspecified address of a family, if that is IPv4 or IPv6.
fn unspecified(family: AddressFamily) -> Option<IpAddr> {
    match family {
        AddressFamily::Inet => Some([0u8; 4].into()),
        AddressFamily::Inet6 => Some([0u8; 16].into()),
        _ => None,
    }
}
