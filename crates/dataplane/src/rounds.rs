//! A barrier at which no lane waits: each goes on with its packets, and looks again.

use crate::sync::{AtomicUsize, Ordering};

pub(crate) struct Rounds {
    lanes: usize,
    finishes: AtomicUsize,
}

impl Rounds {
    pub fn new(lanes: usize) -> Self {
        Self {
            lanes,
            finishes: AtomicUsize::new(0),
        }
    }

    /// A lane finishes a round only after all have finished the one before. Returns whether it
    /// was the last to do so, and must wake the others.
    pub fn finish_one(&self) -> bool {
        (self.finishes.fetch_add(1, Ordering::AcqRel) + 1).is_multiple_of(self.lanes)
    }

    /// The rounds that all lanes have finished. The caller then sees all that they did in those.
    pub fn finished(&self) -> usize {
        self.finishes.load(Ordering::Acquire) / self.lanes
    }
}
