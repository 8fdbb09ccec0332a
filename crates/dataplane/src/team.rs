//! All that an engine's threads have in common.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crossbeam::utils::CachePadded;
use tightwire_protocol::StagingBudget;

use crate::Threads;
use crate::batch::Batch;
use crate::boards::Boards;
use crate::gauges::Gauges;

pub(crate) struct Team {
    pub threads: Threads,
    pub boards: Boards<Box<Batch>>,
    /// By thread.
    pub gauges: Vec<CachePadded<Gauges>>,
    /// Only packets that wait for a handshake need it. A peer's lock comes before this one.
    pub staging: Mutex<StagingBudget>,
}

/// A panic ends the process, so no lock is found poisoned.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
