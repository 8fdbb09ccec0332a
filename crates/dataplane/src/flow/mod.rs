//! The offloaded flows: connections that Linux has judged, and that the lanes carry and translate.
//!
//! All lanes read one table, because a packet for a peer is translated before its peer is known,
//! and because the two directions of a flow between peers belong to two lanes. One other thread
//! fills the table through the [`FlowWriter`]. Nothing is locked. The packets of one direction come
//! through one lane, so each direction's counters and TCP state have one writer too.

mod entry;
mod huge_page;
mod table;
mod tcp;
mod writer;

pub(crate) use entry::Entry;
pub use entry::{Egress, Sender};
pub use huge_page::HugePageAdvice;
pub(crate) use table::{FlowTable, Found, SharedFlows};
pub(crate) use tcp::Check;
pub use tcp::{TcpProgress, TcpSide};
pub use writer::{FlowWriter, Traffic};

/// The most flows in the table. Each takes 256 bytes.
pub const MAX_FLOWS: usize = 1 << 18;

/// A flow's place in the table, below [`MAX_FLOWS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowId(pub u32);

/// As in conntrack, the original direction is that of the flow's first packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Original,
    Reply,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Original, Self::Reply];

    #[must_use]
    pub fn opposite(self) -> Self {
        match self {
            Self::Original => Self::Reply,
            Self::Reply => Self::Original,
        }
    }
}
