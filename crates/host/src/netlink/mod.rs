//! What Tightwire learns from the kernel, and asks of it, over route netlink.
//!
//! Each kind of object has a plain record with just the fields that we use.

mod address;
mod channel;
mod elsewhere;
#[cfg(test)]
pub(crate) mod fuzz;
mod link;
mod neighbour;
pub mod netdev;
mod route;
mod rule;
mod socket;
pub(crate) mod wire;

use std::net::IpAddr;

use netlink_packet_route::AddressFamily;

pub use address::Address;
pub(crate) use channel::Channel;
pub use elsewhere::Elsewhere;
pub(crate) use link::IPV6_MIN_MTU;
pub use link::{Link, LinkKind};
pub use neighbour::{Neighbour, NeighbourId};
pub use route::{Flow, MAIN_TABLE, Member, Route, RouteFilter, Via};
pub(crate) use route::{LEAST_GUARD_METRIC, LOCAL_TABLE, MEMBER_GATEWAY};
pub use rule::{Rule, Selector};
pub(crate) use socket::Event;
pub use socket::Netlink;

/// Marks our addresses, and our routes into a single device. `ip` shows it as `proto 116`.
pub(crate) const PROTOCOL: u8 = 116;
/// By default systemd-networkd deletes every rule, and every route without a single device, that it
/// did not make, unless the protocol is `kernel`. So leak guards, multipath routes and rules have
/// that protocol, and are recognised by other marks. In version 0.1.0 they have [`PROTOCOL`].
pub(crate) const SPARED_PROTOCOL: u8 = libc::RTPROT_KERNEL;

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
