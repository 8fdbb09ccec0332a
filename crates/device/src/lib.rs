//! A tunnel's control logic without I/O. Internal to Tightwire: no stable API.
//!
//! A [`Device`] is what WireGuard calls a device: a private key, a UDP port and peers. It has no
//! socket, clock or thread. Changes and events go in, with the time as an argument, and [`Action`]s
//! come out. The daemon carries them out on Linux, and `tests/network` in a simulated network.
//!
//! # Calling order
//!
//! In each round of the event loop:
//!
//! 1. Call [`Device::set_wall_clock`].
//! 2. Pass in what has happened through the `handle_*` methods. The lanes' reports come before
//!    the datagrams, because they may complete a handshake.
//! 3. Call [`Device::handle_timeout`], which also processes the queued handshake messages.
//! 4. Carry out each [`Device::poll_action`] before polling the next.
//! 5. Start a DNS lookup for each [`Device::poll_name_query`].
//! 6. Call [`detect_loops`] on all devices, and repeat step 4.
//! 7. Sleep until [`Device::poll_timeout`], or until there is input.
//!
//! For a [`Change`], all that can fail comes first, so that a refused change leaves no trace:
//!
//! 1. Call [`Device::check_limits`].
//! 2. Bind [`Device::port_to_bind`], and set [`Device::mark_after`] on the sockets.
//! 3. Call [`Device::apply`], which cannot fail.
//! 4. Carry out all actions before taking another report from the lanes.

mod action;
mod allowed_ips;
mod change;
mod device;
mod dns;
mod failover;
mod file;
mod loops;
mod notices;
mod peers;
mod prefix_list;
mod routes;
mod snapshot;
pub mod state;

pub use action::Action;
pub use change::{Change, PeerChange, PrefixChange};
pub use device::{Device, Identity, handover};
pub use dns::{NameAnswer, NameQuery};
pub use file::{File, blank_tunnel, has_file};
pub use loops::detect_loops;
pub use notices::Diagnosis;
pub use peers::{Peer, Peers};
pub use routes::{Nat, Route, RouteQuery};
pub use snapshot::{PeerSnapshot, Snapshot};
