//! The queues from which workers and idle lanes take batches for the cipher.
//!
//! A batch goes to the first thread that is free. So no batch waits for a thread that has yet to
//! wake, and a lane can take back what no thread has begun.

use crossbeam::utils::CachePadded;

use super::sync::{AtomicU32, AtomicUsize, Ordering, Queue, fence};
use super::waker::IdleWaker;

struct LaneQueues<T> {
    pending: Queue<T>,
    finished: Queue<T>,
}

/// Threads are numbered from zero: first the lanes, then the workers.
pub(crate) struct WorkQueues<T> {
    lanes: Vec<LaneQueues<T>>,
    /// By thread.
    wakers: Vec<IdleWaker>,
    /// A bit for each lane that has more than enough work of its own.
    busy: CachePadded<AtomicU32>,
    /// A bit for each lane that shares its core with another process. Such a lane may be preempted
    /// at any time, and would hold up a batch.
    contended: AtomicU32,
    running_lanes: AtomicUsize,
}

impl<T> WorkQueues<T> {
    /// A lane never has more than `batches` in flight.
    pub fn new(lanes: usize, batches: usize, wakers: Vec<IdleWaker>) -> Self {
        let queues = |_| LaneQueues {
            pending: Queue::new(batches),
            finished: Queue::new(batches),
        };
        Self {
            lanes: (0..lanes).map(queues).collect(),
            wakers,
            busy: CachePadded::new(AtomicU32::new(0)),
            contended: AtomicU32::new(0),
            running_lanes: AtomicUsize::new(lanes),
        }
    }

    pub fn waker(&self, thread: usize) -> &IdleWaker {
        &self.wakers[thread]
    }

    pub fn wake_lanes(&self) {
        (self.wakers[..self.lanes.len()].iter()).for_each(IdleWaker::wake);
    }

    /// A worker is sure to take the batch. Without workers, the lane must be ready to take it back.
    pub fn push(&self, lane: usize, batch: T) {
        let pending = &self.lanes[lane].pending;
        assert!(pending.push(batch).is_ok(), "the queue has room");
        fence(Ordering::SeqCst);
        let workers = &self.wakers[self.lanes.len()..];
        // The first sleeper is chosen, so that light traffic keeps one thread warm and lets the
        // others sleep.
        let sleeper = if pending.len() <= 1 {
            (workers.first()).filter(|_| workers.iter().all(IdleWaker::is_armed))
        } else if workers.is_empty() {
            let helpers = self.helpers();
            let lanes = self.wakers.iter().enumerate();
            let mut lanes =
                lanes.filter_map(|(it, waker)| (helpers >> it & 1 == 1).then_some(waker));
            lanes.find(|waker| waker.is_armed())
        } else {
            workers.iter().find(|waker| waker.is_armed())
        };
        sleeper.into_iter().for_each(IdleWaker::wake);
    }

    /// Takes the oldest pending batch of `lane`.
    pub fn pop(&self, lane: usize) -> Option<T> {
        let pending = &self.lanes[lane].pending;
        // Unlike a `pop` that fails, this test needs no fence.
        (!pending.is_empty()).then(|| pending.pop())?
    }

    /// Does `work` on a batch of the first lane after `last` that has one, and returns the batch to
    /// that lane. Returns whether there was a batch.
    pub fn serve(&self, last: &mut usize, work: impl FnOnce(&mut T)) -> bool {
        let mut lanes = (*last + 1..self.lanes.len()).chain(0..=*last);
        let Some((lane, mut batch)) = lanes.find_map(|lane| Some((lane, self.pop(lane)?))) else {
            return false;
        };
        *last = lane;
        work(&mut batch);
        let finished = &self.lanes[lane].finished;
        assert!(finished.push(batch).is_ok(), "the queue has room");
        self.wakers[lane].wake();
        true
    }

    /// Arms a worker's waker, unless the worker has work or must end. Returns whether it may sleep.
    pub fn arm_worker(&self, worker: usize) -> bool {
        self.wakers[worker].arm_unless(|| {
            self.lanes.iter().any(|it| !it.pending.is_empty()) || self.have_lanes_ended()
        })
    }

    /// The batches may come in any order.
    pub fn pop_finished(&self, lane: usize) -> Option<T> {
        self.has_finished(lane)
            .then(|| self.lanes[lane].finished.pop())?
    }

    pub fn has_finished(&self, lane: usize) -> bool {
        !self.lanes[lane].finished.is_empty()
    }

    /// A bit for each lane that takes other lanes' batches.
    pub fn helpers(&self) -> u32 {
        let unfit = self.busy.load(Ordering::Relaxed) | self.contended.load(Ordering::Relaxed);
        !unfit & (u32::MAX >> (u32::BITS as usize - self.lanes.len()))
    }

    pub fn set_busy(&self, lane: usize, is_busy: bool) {
        if is_busy {
            self.busy.fetch_or(1 << lane, Ordering::Relaxed);
        } else {
            self.busy.fetch_and(!(1 << lane), Ordering::Relaxed);
        }
    }

    pub fn is_contended(&self, lane: usize) -> bool {
        self.contended.load(Ordering::Relaxed) >> lane & 1 == 1
    }

    pub fn set_contended(&self, lanes: u32) {
        self.contended.store(lanes, Ordering::Relaxed);
    }

    pub fn note_lane_ended(&self) {
        self.running_lanes.fetch_sub(1, Ordering::Relaxed);
        (self.wakers[self.lanes.len()..].iter()).for_each(IdleWaker::wake);
    }

    pub fn have_lanes_ended(&self) -> bool {
        self.running_lanes.load(Ordering::Relaxed) == 0
    }
}
