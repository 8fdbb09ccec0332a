//! The host's devices, routes, firewall and topology. Internal to Tightwire: no stable API.
//!
//! [`provision`] sets up a tunnel's device and routes. [`routing`] and [`firewall`] follow the
//! host's configuration. No packet passes through this crate.

pub mod ethtool;
pub mod firewall;
pub mod machine;
pub mod netlink;
pub mod provision;
mod routed_nics;
pub mod routing;
pub mod sysctl;
mod tun;

pub use routed_nics::routed_nics;
pub use tun::Tun;
