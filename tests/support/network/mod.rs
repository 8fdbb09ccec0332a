//! The testbed's networks, with routers and the NICs of a guest.

mod nic;
mod pppoe;
mod router;

pub use nic::{Nic, borrow_nic, defer_receiving};
pub use pppoe::Pppoe;
pub use router::Router;
pub use tightwire_testbed::network::*;
