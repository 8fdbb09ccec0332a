//! WireGuard without I/O or clock. Internal to Tightwire: no stable API.
//!
//! The protocol has two halves, so that a flood of handshakes costs the data path nothing:
//!
//! ```text
//!                     Command ->
//! Tunnel                                    Transport, one for each peer
//! handshakes, cookies, rate limits,         keypairs, send counter, replay windows,
//! indices, timers                           staged packets, roaming on data
//!                     <- Event, Activity
//! ```
//!
//! The halves may run on different threads. Messages between them may be delayed, but must stay in
//! order and must not be lost. Inputs are named `handle_*` and outputs `poll_*`. Both halves read
//! the same clock. The caller encrypts and decrypts data, and checks the inner packets.
//!
//! # Where this differs from Linux
//!
//! No difference changes a message's format, and each avoids a stall or a lost packet.
//!
//! - Answering an initiation does not cancel our own, so two crossing handshakes both complete.
//! - A rotation keeps the keypair that the peer last sent with, even if that makes four keypairs.
//! - An initiator stops sending with a keypair after 170 s, so that no packet arrives expired.
//! - An initiation that the 5 s limit holds back is sent later, unless it is needless by then.
//! - When our source address changes under a session, a keepalive tells the peer at once.

mod cookie;
pub mod data;
mod endpoint;
mod events;
#[cfg(test)]
mod fuzz;
mod handover;
mod keys;
pub mod limits;
mod message;
mod noise;
mod primitives;
#[cfg(test)]
mod recorded_tests;
mod replay;
mod session;
mod time;
mod timestamp;
mod transport;
mod tunnel;

pub use endpoint::{Endpoint, SourceAddresses};
pub use events::{Activity, Command, Event, Volume};
pub use handover::{EndpointState, KeyBytes, PeerState};
pub use keys::{KeyError, PresharedKey, PrivateKey, PublicKey};
pub use message::Message;
pub use session::Session;
pub use time::Instant;
pub use transport::{
    DetachedTransport, Refusal, Resumption, StagingBudget, Ticket, Transport, Window,
};
pub use tunnel::{
    Action, HandshakeCounters, HandshakeFault, MessageCounts, Notice, PeerConfig, PeerError,
    PeerHealth, PeerStatus, ProbeError, RefusedHandshake, RoundTrip, Tunnel,
};

/// Identifies a peer within a tunnel. The caller chooses the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub u32);
