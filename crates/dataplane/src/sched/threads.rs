//! The threading designs, as settings of one loop.

/// The limit lets a set of lanes be one word.
pub const MAX_LANES: usize = u32::BITS as usize;

/// How many threads an engine has, and how peers are assigned to its lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Threads {
    /// From 1 to [`MAX_LANES`].
    pub lanes: usize,
    /// Threads that only run the cipher, for all lanes. Without any, the lanes run it.
    pub workers: usize,
    pub ownership: Ownership,
}

/// Who owns a peer's send counter and replay window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// One lane, to which the others hand the peer's packets.
    Fixed,
    /// One lane at a time. Peers migrate to even the load, and lanes lend batches to idle ones.
    Balanced,
    /// All lanes, under a lock that a lane takes once for a run of packets.
    Shared,
}

impl Threads {
    pub const SINGLE: Self = Self::inline(1);

    pub const fn inline(lanes: usize) -> Self {
        Self::pipeline(lanes, 0)
    }

    pub const fn pipeline(lanes: usize, workers: usize) -> Self {
        Self {
            lanes,
            workers,
            ownership: Ownership::Fixed,
        }
    }

    pub const fn rss(lanes: usize) -> Self {
        Self {
            ownership: Ownership::Shared,
            ..Self::inline(lanes)
        }
    }

    pub const fn auto(lanes: usize) -> Self {
        Self {
            ownership: Ownership::Balanced,
            ..Self::inline(lanes)
        }
    }

    /// The lane that owns this queue of each port, or reads this tunnel's device and sockets.
    pub fn lane_of(self, number: usize) -> usize {
        number % self.lanes
    }

    /// The queue on which a lane's packets leave a port. It never changes, which keeps their order.
    pub fn sending_queue(lane: usize, queues: usize) -> usize {
        lane % queues
    }

    pub(crate) fn lends(self) -> bool {
        self.ownership == Ownership::Balanced && self.lanes > 1 && self.workers == 0
    }
}
