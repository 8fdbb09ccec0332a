//! Frames, lanes and crypto workers. Internal to Tightwire: no stable API.
//!
//! A [`Lane`] takes packets from its [`Ports`], finds their peers, has a batch sealed or opened,
//! and sends each packet on in the frame that it came in. A packet whose peer belongs to another
//! lane is handed to that one. The control thread reaches lanes only by messages, through
//! [`Lanes`].

mod balance;
mod batch;
mod boards;
mod cache;
mod counters;
mod crew;
mod doorbell;
mod engine;
mod frame;
mod gauges;
pub mod geometry;
mod handoff;
mod lane;
mod lanes;
pub mod memory;
mod messages;
mod next_hop;
mod origin;
mod parcel;
mod policy;
mod pool;
mod ports;
mod roster;
mod rounds;
mod routes;
mod status;
mod sync;
mod tap;
mod team;
mod threads;
mod umem;
mod worker;

pub use counters::{Counters, Directions, DropReason};
pub use engine::{Engine, TunnelSetup};
pub use frame::{Frame, UmemId};
pub use gauges::Work;
pub use lane::{Lane, Sleep};
pub use lanes::Lanes;
pub use messages::{Report, Update};
pub use next_hop::{
    Forwarding, ForwardingTable, Multipath, NeighbourUse, NextHop, Onward, Path, PeerPath,
    PortRoute, Target,
};
pub use parcel::PeerRef;
pub use pool::{FrameCounts, Pool, Pools};
pub use ports::{
    Ingress, KernelDrops, PortId, PortSet, Ports, QueueCounters, RxPacket, Slots, TunnelId, TxQueue,
};
pub use routes::{Routes, Shard};
pub use status::{PendingStatus, SourceViolations, Status};
pub use tap::{CapturedPacket, Tap};
pub use threads::{MAX_LANES, Ownership, Threads};
pub use worker::Worker;

/// The most packets in a batch.
pub const BATCH: usize = tightwire_crypto::MAX_BATCH;
