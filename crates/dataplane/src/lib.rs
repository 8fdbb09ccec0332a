//! The packet path, without system calls. Internal to Tightwire: no stable API.
//!
//! A [`Lane`] is a run-to-completion thread. It receives a batch from its [`Ports`], encrypts or
//! decrypts each packet in its frame, and transmits it. Start reading at [`Lane::poll`].
//!
//! | Module | Answers |
//! |---|---|
//! | `pipeline` | What does each stage do to a batch? |
//! | `forward` | Where does a packet go, and may it stay on the fast path? |
//! | `flow` | Which connections may skip the firewall, and how are they translated? |
//! | `buffer` | Who owns a frame? |
//! | `sched` | Which thread handles a peer, and which runs the cipher? |
//! | `control` | How do the control thread and the lanes talk? |

mod buffer;
mod control;
mod counters;
mod engine;
mod flow;
mod forward;
mod lane;
mod pipeline;
mod ports;
mod sched;
mod tap;

pub use buffer::{Frame, FrameCounts, Pool, Pools, UmemId, geometry};
pub use control::{Lanes, PendingStatus, PendingTransports, Report, Status, Update};
pub use counters::{Counters, Directions, DropReason, SourceViolations};
pub use engine::{Engine, TunnelSetup};
pub use flow::{
    Direction, Egress, FlowId, FlowWriter, HugePageAdvice, MAX_FLOWS, Sender, TcpProgress, TcpSide,
    Traffic,
};
pub use forward::{
    Fallback, Forwarder, Forwarding, ForwardingTable, Multipath, NeighbourUse, NextHop, Path,
    PeerPath, PortRoute, Routes, Shard, Target, Verdict,
};
pub use lane::{Lane, Sleep};
pub use pipeline::Slots;
pub use ports::{
    Ingress, KernelDrops, PortId, PortSet, Ports, QueueCounters, RxPacket, TunnelId, TxQueue,
};
pub use sched::{MAX_LANES, Ownership, Threads, Work, Worker, waker_of};
pub use tap::{CapturedPacket, Tap};

/// The most packets in a batch.
pub const BATCH: usize = tightwire_crypto::MAX_BATCH;

/// Identifies a peer among those of all tunnels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerRef {
    pub tunnel: TunnelId,
    pub peer: tightwire_protocol::PeerId,
}

impl PeerRef {
    pub fn new(tunnel: TunnelId, peer: tightwire_protocol::PeerId) -> Self {
        Self { tunnel, peer }
    }
}
