//! Decides which thread runs the cipher on a lane's batches, and returns the batches in order.
//!
//! Workers run it if there are any. Otherwise the lane does, and under `auto` it lends batches to
//! idle lanes for as long as it cannot keep up.

use std::sync::Arc;
use std::time::Duration;

use tightwire_crypto::Cipher;
use tightwire_protocol::Instant;

use super::{IdleWaker, Shared};
use crate::pipeline::{Batch, Peers};
use crate::{BATCH, Threads};

/// One batch being processed, one waiting, and slack for uneven batches. More would only add delay.
const BATCHES_PER_WORKER: usize = 4;
/// A lending lane processes what its helpers leave, so it needs no slack.
const BATCHES_PER_HELPER: usize = 2;
const MAX_IN_FLIGHT: usize = 64;
/// How long a lane goes on lending after it has caught up. Without this, a load just above one
/// core's would put the helper to sleep and wake it all the time.
const LENDING_HOLD_DOWN: Duration = Duration::from_millis(1);

pub(crate) struct CryptoScheduler {
    shared: Arc<Shared>,
    lane: usize,
    cipher: Cipher,
    #[expect(clippy::vec_box, reason = "batches travel between threads as pointers")]
    empty: Vec<Box<Batch>>,
    /// Finished batches by sequence number, since threads may finish them out of order.
    finished: [Option<Box<Batch>>; MAX_IN_FLIGHT],
    submitted: usize,
    returned: usize,
    /// Batches that are in the work queue or with another thread.
    elsewhere: usize,
    /// How many batches may be in flight. If it is one, the lane runs the cipher itself at once.
    depth: usize,
    /// Polls in a row that found a full batch to receive.
    full_polls: usize,
    lends_until: Instant,
    /// True from falling behind until the next poll without work.
    is_busy: bool,
    last_helped: usize,
}

impl CryptoScheduler {
    /// The most batches that one lane has in flight.
    pub fn max_in_flight(threads: Threads) -> usize {
        let lent = usize::from(threads.lends()) * threads.lanes * BATCHES_PER_HELPER;
        (threads.workers * BATCHES_PER_WORKER + lent).clamp(1, MAX_IN_FLIGHT)
    }

    pub fn new(shared: Arc<Shared>, lane: usize) -> Self {
        let in_flight = Self::max_in_flight(shared.threads);
        Self {
            lane,
            cipher: Cipher::new(),
            empty: (0..=in_flight).map(|_| Box::new(Batch::new())).collect(),
            finished: [const { None }; MAX_IN_FLIGHT],
            submitted: 0,
            returned: 0,
            elsewhere: 0,
            depth: if shared.threads.lends() { 1 } else { in_flight },
            full_polls: 0,
            lends_until: Instant::default(),
            is_busy: false,
            last_helped: 0,
            shared,
        }
    }

    /// The batch must come back through [`Self::submit`], empty unless [`Self::has_room`].
    #[inline]
    pub fn empty_batch(&mut self) -> Box<Batch> {
        self.empty.pop().expect("one more than can be in flight")
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.submitted - self.returned < self.depth
    }

    #[inline]
    pub fn note_received(&mut self, packets: usize) {
        self.full_polls = if packets >= BATCH {
            self.full_polls + 1
        } else {
            0
        };
    }

    /// `waiting` counts the packets for this lane's own peers. A lane that only hands its packets
    /// to others has nothing to lend, and has time to help.
    #[inline]
    pub fn decide_lending(&mut self, now: Instant, waiting: impl FnOnce() -> usize) {
        if !self.shared.threads.lends() {
            return;
        }
        if self.is_behind() && waiting() >= BATCH / 2 {
            self.lends_until = now + LENDING_HOLD_DOWN;
            self.set_busy(true);
            self.depth = match self.shared.work_queues.helpers().count_ones() as usize {
                0 => 1,
                helpers => (helpers + 1) * BATCHES_PER_HELPER,
            };
        } else if now >= self.lends_until {
            self.depth = 1;
        }
    }

    /// Whether [`Self::submit`] will run the cipher itself, before any peer's state changes.
    #[inline]
    pub fn runs_on_lane(&self) -> bool {
        self.depth == 1
    }

    /// Runs the cipher on the batch, or queues it for another thread. Returns whether there was work.
    #[inline]
    pub fn submit(&mut self, now: Instant, mut batch: Box<Batch>, peers: &Peers) -> bool {
        if batch.packets.is_empty() {
            self.recycle(batch);
            return self.take_back();
        }
        batch.sequence = self.submitted;
        self.submitted += 1;
        if self.runs_on_lane() {
            batch.crypt_on_lane(now, &mut self.cipher, peers);
            self.finish(batch);
        } else {
            self.elsewhere += 1;
            self.shared.work_queues.push(self.lane, batch);
        }
        // The queue is filled first, or the helpers would run dry while this lane runs the cipher.
        if !(self.is_behind() && self.has_room()) {
            self.take_back();
        }
        true
    }

    /// Returns the oldest batch, if it is finished. The caller must [recycle](Self::recycle) it.
    #[inline]
    pub fn next_finished(&mut self) -> Option<Box<Batch>> {
        while self.elsewhere > 0
            && let Some(batch) = self.shared.work_queues.pop_finished(self.lane)
        {
            self.elsewhere -= 1;
            batch.prefetch_decrypted();
            self.finish(batch);
        }
        let batch = self.finished[self.returned % MAX_IN_FLIGHT].take()?;
        self.returned += 1;
        Some(batch)
    }

    #[inline]
    pub fn recycle(&mut self, batch: Box<Batch>) {
        self.empty.push(batch);
    }

    /// Runs the cipher on one batch of another lane. Returns whether there was one.
    #[inline]
    pub fn help_another_lane(&mut self) -> bool {
        if self.is_idle() {
            self.set_busy(false);
        }
        let work = |batch: &mut Box<Batch>| batch.crypt_elsewhere(&mut self.cipher);
        let queues = &self.shared.work_queues;
        let is_helper = self.shared.threads.lends() && queues.helpers() >> self.lane & 1 == 1;
        is_helper && queues.serve(&mut self.last_helped, work)
    }

    pub fn is_idle(&self) -> bool {
        self.returned == self.submitted
    }

    /// Returns how many batches have ever been submitted, and how many have come back.
    pub fn progress(&self) -> (usize, usize) {
        (self.submitted, self.returned)
    }

    pub fn has_finished_elsewhere(&self) -> bool {
        self.shared.work_queues.has_finished(self.lane)
    }

    pub fn forget_keys(&mut self) {
        self.cipher.forget_keys();
    }

    /// Spinning on a contended core would take it from a thread that has work.
    pub fn may_spin(&self) -> bool {
        !self.shared.work_queues.is_contended(self.lane)
    }

    pub fn waker(&self) -> &IdleWaker {
        self.shared.work_queues.waker(self.lane)
    }

    pub fn wake_lanes(&self) {
        self.shared.work_queues.wake_lanes();
    }

    /// One full batch may be a burst, for which waking a helper does not pay.
    fn is_behind(&self) -> bool {
        self.full_polls > 1
    }

    /// Runs the oldest lent batch that no helper has taken. Returns whether there was one.
    #[inline]
    fn take_back(&mut self) -> bool {
        if self.elsewhere > 0
            && self.shared.threads.workers == 0
            && let Some(mut batch) = self.shared.work_queues.pop(self.lane)
        {
            self.elsewhere -= 1;
            batch.crypt(&mut self.cipher);
            self.finish(batch);
            return true;
        }
        false
    }

    #[inline]
    fn set_busy(&mut self, is_busy: bool) {
        if std::mem::replace(&mut self.is_busy, is_busy) != is_busy {
            self.shared.work_queues.set_busy(self.lane, is_busy);
        }
    }

    fn finish(&mut self, batch: Box<Batch>) {
        let index = batch.sequence % MAX_IN_FLIGHT;
        self.finished[index] = Some(batch);
    }
}

impl Drop for CryptoScheduler {
    fn drop(&mut self) {
        self.shared.work_queues.note_lane_ended();
    }
}
