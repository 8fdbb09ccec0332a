//! Wakes a sleeping thread, and costs no system call while that thread is awake.

use std::task::Waker;

use crossbeam::utils::CachePadded;

use super::sync::{AtomicBool, Ordering, fence};

pub(crate) struct IdleWaker {
    asleep: CachePadded<AtomicBool>,
    waker: Waker,
}

impl IdleWaker {
    pub fn new(waker: Waker) -> Self {
        Self {
            asleep: CachePadded::new(AtomicBool::new(false)),
            waker,
        }
    }

    /// Call this after work has been queued for the thread.
    pub fn wake(&self) {
        // Pairs with the fence below: either we see the flag, or the thread sees the work.
        fence(Ordering::SeqCst);
        if self.is_armed() && self.asleep.swap(false, Ordering::Relaxed) {
            self.waker.wake_by_ref();
        }
    }

    /// If this is false after work was queued and a fence, the thread will see that work.
    pub fn is_armed(&self) -> bool {
        self.asleep.load(Ordering::Relaxed)
    }

    /// Looks for queued work once more. Returns whether the thread may sleep. It must then call
    /// [`Self::disarm`] when it wakes.
    pub fn arm_unless(&self, has_work: impl FnOnce() -> bool) -> bool {
        // This is a swap because loom does not order a plain store against the swap above.
        self.asleep.swap(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let has_work = has_work();
        if has_work {
            self.disarm();
        }
        !has_work
    }

    pub fn disarm(&self) {
        self.asleep.swap(false, Ordering::Relaxed);
    }
}
