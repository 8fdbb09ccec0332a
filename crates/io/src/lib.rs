//! Packet I/O on Linux: AF_XDP, XDP, TUN and UDP. Internal to Tightwire: no stable API.
//!
//! A lane sends and receives through [`LanePorts`]. The control thread binds the NICs and keeps the
//! XDP program's maps through [`FastPath`].

mod binding;
mod fast_path;
pub mod forecast;
mod lane_ports;
mod ports;
mod tun;
pub mod udp;
pub mod xdp;
mod xsk;

pub use binding::{AttachedNic, NicsState};
pub use fast_path::{FastPath, Tuning};
pub use lane_ports::{Bursts, KernelPath, KernelPaths, LaneNics, LanePorts, UdpGro};
pub use ports::{Filters, PortStatus};
use xsk::Nic;
pub use xsk::{FramePool, Mode, MtuLimit};
