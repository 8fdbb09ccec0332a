//! WireGuard without I/O or clock. Internal to Tightwire: no stable API.

mod endpoint;
mod keys;
mod time;

pub use endpoint::Endpoint;
pub use keys::{KeyError, PresharedKey, PrivateKey, PublicKey};
pub use time::Instant;

/// Names a peer within a tunnel. The caller chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub u32);
