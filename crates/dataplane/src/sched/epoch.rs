//! A barrier at which no lane blocks: each goes on with its packets, and looks again later.

use super::sync::{AtomicUsize, Ordering};

pub(crate) struct EpochBarrier {
    lanes: usize,
    arrivals: AtomicUsize,
}

impl EpochBarrier {
    pub fn new(lanes: usize) -> Self {
        Self {
            lanes,
            arrivals: AtomicUsize::new(0),
        }
    }

    /// A lane may finish an epoch only after all lanes have finished the one before. Returns
    /// whether the caller was the last to arrive, and must wake the others.
    pub fn arrive(&self) -> bool {
        (self.arrivals.fetch_add(1, Ordering::AcqRel) + 1).is_multiple_of(self.lanes)
    }

    /// How many epochs all lanes have finished. The caller then sees all that they did in them.
    pub fn finished(&self) -> usize {
        self.arrivals.load(Ordering::Acquire) / self.lanes
    }
}
