//! Tells the thread that judges the rules that the lanes have datagrams to merge.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tightwire_sys::EventFd;

/// With fewer datagrams at once, merging is not worth reading the rules.
pub(super) const MIN_BURST: usize = 8;

pub struct Bursts {
    has_any: AtomicBool,
    /// Wakes the thread that judges the rules.
    pub waker: Arc<EventFd>,
}

impl Bursts {
    pub(super) fn new(waker: Arc<EventFd>) -> Self {
        let has_any = AtomicBool::new(false);
        Self { has_any, waker }
    }

    /// Whether a lane has had a burst since the last call.
    pub fn take(&self) -> bool {
        self.has_any.swap(false, Relaxed)
    }

    pub(super) fn note(&self) {
        // A store for each burst would take the cache line from the other lanes.
        if !self.has_any.load(Relaxed) {
            self.has_any.store(true, Relaxed);
            self.waker.notify();
        }
    }
}
