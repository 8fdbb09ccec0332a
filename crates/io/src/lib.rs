//! Packet I/O on Linux: AF_XDP, XDP, TUN and UDP. Internal to Tightwire: no stable API.
//!
//! A lane sends and receives through [`LanePorts`]. The control thread binds the NICs and keeps the
//! XDP program's maps through [`FastPath`].

mod driver;
mod fast_path;
pub mod forecast;
mod lane_ports;
pub mod udp;
pub mod xdp;
mod xsk;

pub use fast_path::{FastPath, Filters, PortStatus, Tuning};
use lane_ports::{Handover, NicSet};
pub use lane_ports::{KernelPath, KernelPaths, LanePorts, NicSupply};
pub use xsk::{FramePool, Mode, Nic};
