//! Frames, lanes and crypto workers. Internal to Tightwire: no stable API.
//!
//! A [`Lane`] takes packets from its [`Ports`], finds their peers, has a batch sealed or opened,
//! and sends each packet on in the frame that it came in. It owns all the state that it touches.
//! The control thread reaches it only by messages, through a [`LaneHandle`].

mod batch;
mod counters;
mod crew;
mod doorbell;
mod frame;
pub mod geometry;
mod lane;
pub mod memory;
mod messages;
mod next_hop;
mod pool;
mod ports;
mod routes;

pub use counters::{Cause, Counters, Directions};
pub use crew::Worker;
pub use frame::{ArenaId, Frame};
pub use lane::{Engine, Lane, TunnelSetup};
pub use messages::{LaneHandle, Report, Status, Stray, Update};
pub use next_hop::{Forwarding, Hop, NextHops, Path, PeerPath, PortRoute, Spread, Target, Usage};
pub use pool::{FrameCounts, Pool, Pools};
pub use ports::{Arrival, Arrivals, PortId, Ports, QueueCounters, TunnelId, Via};
pub use routes::{Routes, Shard};

/// The most packets that a lane handles in one turn.
pub const BATCH: usize = tightwire_crypto::MAX_BATCH;
