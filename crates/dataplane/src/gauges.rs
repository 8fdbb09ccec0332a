//! How much each thread has worked, for any thread to read.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// A thread's work since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// By the clock, so with any time for which the thread lost its core meanwhile.
    pub own_time: Duration,
    pub helping_time: Duration,
    /// Those of its peers, into a tunnel or out of one.
    pub packets: u64,
    /// Packets that it handed to the lane that has their peer.
    pub handed_over: u64,
    /// Batches that it sealed or opened for a lane other than itself.
    pub batches_helped: u64,
}

/// Only its own thread writes it.
#[derive(Default)]
pub(crate) struct Gauge(AtomicU64);

impl Gauge {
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
pub(crate) struct Gauges {
    pub own_nanos: Gauge,
    pub helping_nanos: Gauge,
    pub packets: Gauge,
    pub handed_over: Gauge,
    pub batches_helped: Gauge,
}

impl Gauges {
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
