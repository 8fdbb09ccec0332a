//! Header views, checksums and prefix tables. Internal to Tightwire: no stable API.
//!
//! A view checks lengths once, in `parse`; after that none of its methods can panic.

pub mod checksum;
mod ecn;
pub mod ethernet;
mod flow;
#[cfg(test)]
mod fuzz;
pub mod icmp;
mod ip;
pub mod offload;
mod prefix;
pub mod tcp;
mod tuple;
mod udp;

pub use ecn::Ecn;
pub use flow::{FlowHeaders, FlowKey};
pub use ip::{IpPacket, claims_ipv4};
pub use prefix::{PrefixTable, Probe};
pub use tuple::{Transport, Tuple};
pub use udp::{Datagram, UdpTemplate};
