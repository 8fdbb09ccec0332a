//! What the tests and benchmarks share. The testbed of `tightwire demo` is re-exported here.
//!
//! Most tests start from [`rig::Setup`], and check their traffic with [`checks`].

pub mod affinity;
pub mod checks;
mod crowd;
pub mod doctor;
mod files;
pub mod firewall;
mod guest;
pub mod icmp;
mod ipsec;
pub mod jumbo;
pub mod network;
pub mod operator;
pub mod overload;
mod raw_peer;
pub mod rig;
mod stock;
pub mod traffic;
pub mod xdp;

pub use crowd::{Attendance, Crowd, Junk};
pub use files::{BINARY_VARIABLE, binary, in_repository, relative_binary};
pub use guest::Guest;
pub use ipsec::{Ipsec, IpsecEnd};
pub use raw_peer::{RawPeer, UdpPath};
pub use stock::{Implementation, Stock};
pub use tightwire_testbed::*;
