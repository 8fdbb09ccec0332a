//! Detects a transmit ring that has stopped draining.
//!
//! The lane publishes counts and reads no clock. The control thread compares them once a second.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A lane retries a blocked ring at least five times in this interval.
const INTERVAL: Duration = Duration::from_millis(900);
/// A stall is this many intervals in a row without progress. A single one could be a NIC's reset.
const STALL_INTERVALS: u32 = 2;

/// The counts of one transmit ring. Only its lane writes them.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct TxProgress {
    /// Descriptors that the driver has taken, plus those that it has completed. Some drivers
    /// complete only after many more frames, so completions alone would not show progress.
    moved: AtomicU64,
    /// Attempts to send that ended with frames left in the ring, or with no room in it.
    blocked: AtomicU64,
    /// Descriptors that the driver has yet to take.
    untaken: AtomicUsize,
}

impl TxProgress {
    /// Records the result of an attempt to send.
    #[inline]
    pub(super) fn publish(&self, moved: usize, untaken: usize, is_blocked: bool) {
        // There is one writer, so a load and a store replace the slower atomic addition.
        let add = |sum: &AtomicU64, more: u64| sum.store(sum.load(Relaxed) + more, Relaxed);
        add(&self.moved, moved as u64);
        add(&self.blocked, is_blocked.into());
        self.untaken.store(untaken, Relaxed);
    }
}

/// The control thread's view of one transmit ring.
pub(crate) struct StallWatch {
    pub queue: u32,
    progress: Arc<TxProgress>,
    /// The counts at `checked_at`.
    moved: u64,
    blocked: u64,
    checked_at: Instant,
    stalled_intervals: u32,
}

impl StallWatch {
    pub(super) fn new(queue: u32, progress: Arc<TxProgress>) -> Self {
        Self {
            queue,
            progress,
            moved: 0,
            blocked: 0,
            checked_at: Instant::now(),
            stalled_intervals: 0,
        }
    }

    /// Updates the verdict. A NIC without a carrier is not expected to send.
    pub fn check(&mut self, now: Instant, has_carrier: bool) {
        let moved = self.progress.moved.load(Relaxed);
        let blocked = self.progress.blocked.load(Relaxed);
        if moved != self.moved || !has_carrier {
            self.stalled_intervals = 0;
        } else if now < self.checked_at + INTERVAL {
            return;
        } else if blocked != self.blocked {
            self.stalled_intervals = self.stalled_intervals.saturating_add(1);
        }
        (self.moved, self.blocked, self.checked_at) = (moved, blocked, now);
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled_intervals >= STALL_INTERVALS
    }

    /// The frames that are lost if the socket closes now. Each fragment of a jumbo frame counts.
    pub fn untaken(&self) -> u64 {
        self.progress.untaken.load(Relaxed) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the ring counts as stalled after each second. `None` is a second without sending.
    fn verdicts<const N: usize>(seconds: [Option<usize>; N], has_carrier: bool) -> [bool; N] {
        let progress = Arc::<TxProgress>::default();
        let mut watch = StallWatch::new(0, Arc::clone(&progress));
        let mut now = Instant::now();
        seconds.map(|moved| {
            moved.inspect(|&moved| progress.publish(moved, 5, true));
            now += Duration::from_secs(1);
            watch.check(now, has_carrier);
            watch.is_stalled()
        })
    }

    #[test]
    fn a_ring_is_stalled_from_two_seconds_without_progress_until_it_moves() {
        let seconds = [Some(9), Some(0), Some(0), None, Some(1)];
        assert_eq!(verdicts(seconds, true), [false, false, true, true, false]);
    }

    #[test]
    fn a_slow_link_an_idle_lane_and_a_lost_carrier_are_no_stall() {
        assert_eq!(verdicts([Some(1); 4], true), [false; 4]);
        assert_eq!(verdicts([Some(0), None, None, None], true), [false; 4]);
        assert_eq!(verdicts([Some(0); 4], false), [false; 4]);
    }
}
