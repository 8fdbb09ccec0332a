//! The host's devices, routes, firewall and topology. Internal to Tightwire: no stable API.
//!
//! [`provision`] sets up a tunnel's device and routes. [`routing`] and [`firewall`] follow the
//! host's configuration. [`driver`] and [`topology`] describe its NICs, CPUs and memory. No packet
//! passes through this crate.

pub mod conntrack;
pub mod driver;
pub mod ethtool;
pub mod firewall;
pub mod netlink;
pub mod provision;
pub mod routing;
pub mod sysctl;
pub mod topology;

pub use provision::tun::Tun;
pub use routing::routed_nics::{routed_devices, routed_nics};
