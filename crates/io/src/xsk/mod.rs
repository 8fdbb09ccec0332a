//! AF_XDP sockets: one on every receive queue of a port.

mod descriptor;
mod gather;
mod group;
mod mtu_limit;
mod nic;
mod queue;
mod reuse_guard;
mod settings;
mod tx_progress;
mod umem;

use std::fmt;

pub(crate) use group::{BindError, Group, QueuePlan};
pub use mtu_limit::MtuLimit;
pub(crate) use mtu_limit::MultiBuffer;
pub use nic::Nic;
pub(crate) use queue::Queue;
pub(crate) use reuse_guard::ReuseGuard;
pub(crate) use settings::{FrameClass, UmemClass, UmemSettings, fill_level};
pub(crate) use tx_progress::StallWatch;
pub use umem::FramePool;
pub(crate) use umem::Placement;

/// How frames pass between a driver and a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    ZeroCopy,
    Copy,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ZeroCopy => "zero-copy",
            Self::Copy => "copy",
        })
    }
}
