//! Throw-away networks, made by system calls alone so that no tool need be installed.

mod cable;
mod ethtool;
mod link;
mod namespace;
mod site;

pub use cable::{Cabling, Offloads, Veth};
pub use link::{Link, link_message};
pub use namespace::Namespace;
pub use site::{Family, Host, LAN, ROUTER, Site, WAN, WAN_GATEWAY};
