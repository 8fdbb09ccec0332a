//! Namespaces and traffic for `tightwire demo`. The tests and benchmarks build on them. Internal to
//! Tightwire: no stable API.
//!
//! - [`network`] makes namespaces and joins them into sites.
//! - [`Gateway`] runs Tightwire on a [`Tunnel`].
//! - [`traffic`] sends packets and checks what arrives.
//!
//! The machine's own network is never touched. Namespaces have no names and children die with this
//! process, so not even SIGKILL leaves either behind. Every wait is bounded.

mod demo;
mod gateway;
pub mod machine;
pub mod network;
mod process;
mod status;
pub mod traffic;
mod tunnel;
mod tunnel_name;
mod wait;

pub use demo::demo;
pub use gateway::{Dataplane, Gateway};
pub use process::{Finished, Process};
pub use status::{
    Counts, FramePool, Frames, Handshakes, Interrupt, OffloadStatus, Packets, PeerStatus,
    PortStatus, SlowRule, Status, ThreadStatus,
};
pub use tunnel::{Peer, Tunnel};
pub use tunnel_name::TunnelName;
pub use wait::{TIMEOUT, run_time_limit, wait_for, wait_up_to};
