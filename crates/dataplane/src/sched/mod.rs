//! Which lane owns a peer, which thread runs the cipher, and how threads pass work to each other.

mod assignment;
mod balance;
mod crypto;
mod epoch;
mod grace_period;
mod handoff;
mod load;
mod sync;
mod threads;
mod waker;
mod work_queues;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use crossbeam::utils::CachePadded;
use tightwire_protocol::StagingBudget;

pub(crate) use assignment::Assignment;
pub(crate) use balance::{Balancer, Demand, LaneTimes};
pub(crate) use crypto::CryptoScheduler;
pub(crate) use grace_period::{GracePeriod, GraceProgress};
pub(crate) use handoff::{CONGESTED, Inbox, Outbox, mesh};
pub use load::Work;
pub(crate) use load::{Load, LoadMeter, Occupation};
pub use threads::{MAX_LANES, Ownership, Threads};
use waker::IdleWaker;
use work_queues::WorkQueues;
pub use worker::{Worker, waker_of};

use crate::pipeline::Batch;

/// How long a thread without work looks for more before it sleeps: about what a wake-up costs.
pub(crate) const SPIN: Duration = Duration::from_micros(20);

/// The state that all lanes and workers share.
pub(crate) struct Shared {
    pub threads: Threads,
    pub work_queues: WorkQueues<Box<Batch>>,
    /// By thread.
    pub load: Vec<CachePadded<Load>>,
    /// Only packets that wait for a handshake need this lock. A peer's lock is taken before it.
    pub staging: Mutex<StagingBudget>,
}

impl Shared {
    /// `wakers` has those of the lanes, and then those of the workers.
    pub fn new(threads: Threads, wakers: impl Iterator<Item = Waker>) -> Self {
        let wakers: Vec<_> = wakers.map(IdleWaker::new).collect();
        let batches = CryptoScheduler::max_in_flight(threads);
        Self {
            threads,
            load: wakers.iter().map(|_| Default::default()).collect(),
            work_queues: WorkQueues::new(threads.lanes, batches, wakers),
            staging: Mutex::default(),
        }
    }
}

/// A panic ends the process, so no lock is ever found poisoned.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
