//! How much each thread has worked, for any thread to read.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tightwire_protocol::Instant;

use super::Shared;

/// A thread's work since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// Wall-clock time, which includes any time for which the thread was preempted.
    pub own_time: Duration,
    pub helping_time: Duration,
    /// The packets of the lane's own peers, in both directions.
    pub packets: u64,
    /// Packets that the lane handed to the lane that owns their peer.
    pub handed_over: u64,
    /// Batches that the thread encrypted or decrypted for another lane.
    pub batches_helped: u64,
}

/// Only one thread writes a counter, so adding needs no atomic operation.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.read() + amount, Ordering::Relaxed);
    }

    #[inline]
    fn read(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Default)]
pub(crate) struct Load {
    pub own_nanos: Counter,
    pub helping_nanos: Counter,
    pub packets: Counter,
    pub handed_over: Counter,
    pub batches_helped: Counter,
}

impl Load {
    pub fn read(&self) -> Work {
        Work {
            own_time: Duration::from_nanos(self.own_nanos.read()),
            helping_time: Duration::from_nanos(self.helping_nanos.read()),
            packets: self.packets.read(),
            handed_over: self.handed_over.read(),
            batches_helped: self.batches_helped.read(),
        }
    }
}

/// What a poll was spent on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occupation {
    Own,
    Helping,
    Idle,
}

/// Adds up a lane's time. The length of a poll is known when the next one begins.
pub(crate) struct LoadMeter {
    shared: Arc<Shared>,
    lane: usize,
    last_poll: (Instant, Occupation),
}

impl LoadMeter {
    pub fn new(shared: Arc<Shared>, lane: usize) -> Self {
        Self {
            shared,
            lane,
            last_poll: (Instant::default(), Occupation::Idle),
        }
    }

    #[inline(always)]
    pub fn note(&mut self, now: Instant, occupation: Occupation) {
        let (since, last) = std::mem::replace(&mut self.last_poll, (now, occupation));
        let nanos = now.as_nanos().saturating_sub(since.as_nanos());
        let load = &self.shared.load[self.lane];
        match last {
            Occupation::Own => load.own_nanos.add(nanos),
            Occupation::Helping => load.helping_nanos.add(nanos),
            Occupation::Idle => {}
        }
        if occupation == Occupation::Helping {
            load.batches_helped.add(1);
        }
    }
}
