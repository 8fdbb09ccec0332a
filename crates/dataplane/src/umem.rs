//! The memory behind frames, and the depot through which lanes share the spare ones.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crossbeam::queue::ArrayQueue;

use crate::BATCH;

/// The offsets of free frames, in units of the largest power of two that divides their size.
pub(crate) type Bundle = [u32; BATCH];

pub(crate) struct Umem {
    pub base: NonNull<u8>,
    pub count: usize,
    pub depot: ArrayQueue<Bundle>,
    /// By frame, in debug builds: it catches a ring that returns what it does not have.
    pub is_lent: Vec<AtomicBool>,
    /// The frames that were free or lent in pools that are gone. It wraps on the way.
    pub settled: AtomicUsize,
    owner: Option<Box<dyn Send>>,
}

// SAFETY: `base` is only followed by whoever has a frame, and `owner` is `Send`.
unsafe impl Send for Umem {}
// SAFETY: as above, and nothing touches `owner` before the drop.
unsafe impl Sync for Umem {}

impl Umem {
    pub fn new(base: NonNull<u8>, count: usize, owner: Box<dyn Send>) -> Self {
        let checked = if cfg!(debug_assertions) { count } else { 0 };
        Self {
            base,
            count,
            depot: ArrayQueue::new(count / BATCH + 1),
            is_lent: (0..checked).map(|_| AtomicBool::new(false)).collect(),
            settled: AtomicUsize::new(0),
            owner: Some(owner),
        }
    }

    pub(crate) fn in_depot(&self) -> usize {
        self.depot.len() * BATCH
    }
}

impl Drop for Umem {
    fn drop(&mut self) {
        // A frame that is still held somewhere must never dangle.
        let settled = self.settled.load(Ordering::Relaxed);
        if settled.wrapping_add(self.in_depot()) != self.count {
            std::mem::forget(self.owner.take());
        }
    }
}
