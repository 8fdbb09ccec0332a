//! What the tests and benchmarks share. The testbed of `tightwire demo` is re-exported here.
//!
//! Most tests start from [`rig::Setup`], and check their traffic with [`checks`].

pub mod affinity;
pub mod checks;
pub mod cluster;
mod crowd;
pub mod doctor;
mod files;
pub mod firewall;
mod guest;
pub mod icmp;
pub mod iperf;
mod ipsec;
pub mod jumbo;
mod leak_detector;
pub mod machine;
pub mod memory_dump;
pub mod network;
pub mod offload;
pub mod operator;
pub mod overload;
pub mod podman;
mod raw_peer;
mod relay;
pub mod restart;
pub mod rig;
mod stock;
pub mod terminal;
pub mod traffic;
mod wait;
pub mod xdp;

pub use crowd::{Attendance, Crowd, Junk};
pub use files::{BINARY_VARIABLE, binary, in_repository, relative_binary};
pub use guest::{Guest, kernel_is_at_least, slowdown};
pub use ipsec::{Ipsec, IpsecEnd};
pub use leak_detector::{LeakDetector, wait_for_no_carrier};
pub use raw_peer::{RawPeer, UdpPath};
pub use relay::Relay;
pub use stock::{Implementation, Stock};
pub use tightwire_testbed::*;
pub use wait::{wait_for_log, wait_until};
