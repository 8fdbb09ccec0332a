//! Throw-away networks, made by system calls alone so that no tool need be installed.

mod cable;
mod ethtool;
mod link;
mod namespace;
mod nic;
mod site;

pub use cable::{Cabling, Offloads, Veth};
pub use link::Link;
pub use namespace::Namespace;
pub use nic::Nic;
pub use site::{Family, Host, LAN, Router, Site, WAN};
