//! AF_XDP, XDP, TUN, UDP and netlink. Internal to Tightwire: no stable API.
//!
//! The lane's side is [`LanePorts`]. The control thread has the rest: [`FastPath`] for the ports,
//! [`provision`] for a tunnel's device and routes, and [`routing`] for next hops.

mod bell;
pub mod clock;
mod driver;
mod error;
mod ethtool;
mod fast_path;
pub mod firewall;
pub mod forecast;
mod lane_ports;
pub mod machine;
pub mod netlink;
mod patience;
mod poll;
pub mod provision;
mod reserve;
mod routed_nics;
pub mod routing;
pub mod secrets;
mod sockopt;
pub mod sysctl;
pub mod threads;
mod tun;
pub mod udp;
pub mod xdp;
mod xsk;

pub use bell::Bell;
pub use error::{Context, Error, cure_for_shortage};
pub use fast_path::{FastPath, Filters, PortStatus, Tuning};
use lane_ports::{Handover, NicSet};
pub use lane_ports::{KernelPath, KernelPaths, LanePorts, NicSupply};
pub use patience::retry_while;
pub use poll::PollSet;
pub use reserve::Reserve;
pub use routed_nics::routed_nics;
pub use tun::Tun;
pub use xsk::{FramePool, Mode, Nic};
