//! A UMEM's memory, and the pool of its free frames that all lanes share.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crossbeam::queue::ArrayQueue;

use crate::BATCH;

/// The offsets of free frames, in units of the largest power of two that divides their size.
pub(crate) type FrameGroup = [u32; BATCH];

pub(crate) struct Umem {
    pub base: NonNull<u8>,
    pub count: usize,
    pub shared_free: ArrayQueue<FrameGroup>,
    /// By frame. Debug builds use it to catch a ring that returns a frame which it does not have.
    pub is_lent: Vec<AtomicBool>,
    /// Counts the frames that were free or lent when their pool was dropped. Partial sums may wrap.
    pub accounted: AtomicUsize,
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
            shared_free: ArrayQueue::new(count / BATCH + 1),
            is_lent: (0..checked).map(|_| AtomicBool::new(false)).collect(),
            accounted: AtomicUsize::new(0),
            owner: Some(owner),
        }
    }

    pub(crate) fn shared_free_count(&self) -> usize {
        self.shared_free.len() * BATCH
    }
}

impl Drop for Umem {
    fn drop(&mut self) {
        // A frame that is still held somewhere must never dangle.
        let accounted = self.accounted.load(Ordering::Relaxed);
        if accounted.wrapping_add(self.shared_free_count()) != self.count {
            std::mem::forget(self.owner.take());
        }
    }
}
