//! Stands in for the engine's module of this name.

use std::collections::VecDeque;
use std::sync::Mutex;

pub use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering, fence};

/// A queue that orders no more than it must: a release for each push, and an acquire for each look.
/// Loom cannot see into the real rings. It does not see this mutex either.
pub struct Queue<T> {
    items: Mutex<VecDeque<T>>,
    capacity: usize,
    pushed: AtomicUsize,
    popped: AtomicUsize,
}

impl<T> Queue<T> {
    pub fn new(capacity: usize) -> Self {
        Self {
            items: Mutex::default(),
            capacity,
            pushed: AtomicUsize::new(0),
            popped: AtomicUsize::new(0),
        }
    }

    pub fn push(&self, item: T) -> Result<(), T> {
        if self.items.lock().unwrap().len() == self.capacity {
            return Err(item);
        }
        self.pushed.fetch_add(1, Ordering::Release);
        self.items.lock().unwrap().push_back(item);
        Ok(())
    }

    pub fn pop(&self) -> Option<T> {
        let pushed = self.pushed.load(Ordering::Acquire);
        let claim = |popped| (popped < pushed).then_some(popped + 1);
        (self
            .popped
            .fetch_update(Ordering::AcqRel, Ordering::Acquire, claim))
        .ok()?;
        self.items.lock().unwrap().pop_front()
    }

    pub fn len(&self) -> usize {
        let popped = self.popped.load(Ordering::Acquire);
        self.pushed.load(Ordering::Acquire).saturating_sub(popped)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}
