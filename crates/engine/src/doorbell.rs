//! Wakes a sleeping lane, and costs no system call while the lane is awake.

use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::task::Waker;

use crossbeam::utils::CachePadded;

pub(crate) struct Doorbell {
    asleep: CachePadded<AtomicBool>,
    waker: Waker,
}

impl Doorbell {
    pub fn new(waker: Waker) -> Self {
        Self {
            asleep: CachePadded::default(),
            waker,
        }
    }

    /// To be called after work has been queued for the lane.
    pub fn ring(&self) {
        // Pairs with the fence below: either we see the flag, or the lane sees the work.
        fence(Ordering::SeqCst);
        if self.asleep.load(Ordering::Relaxed) && self.asleep.swap(false, Ordering::Relaxed) {
            self.waker.wake_by_ref();
        }
    }

    /// Runs `sleep`, which must first look for queued work once more.
    pub fn while_armed(&self, sleep: impl FnOnce()) {
        self.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        sleep();
        self.asleep.store(false, Ordering::Relaxed);
    }
}
