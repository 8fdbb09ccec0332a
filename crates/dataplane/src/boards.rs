//! Where lanes offer batches, and workers or idle lanes take them.
//!
//! A batch goes to whoever is free first. So none waits for a thread that has yet to wake, and a
//! lane can take back what nobody has begun.

use crossbeam::utils::CachePadded;

use crate::doorbell::Doorbell;
use crate::sync::{AtomicU32, AtomicUsize, Ordering, Queue, fence};

struct Board<T> {
    offered: Queue<T>,
    done: Queue<T>,
}

/// Threads are numbered from zero: first the lanes, then the workers.
pub(crate) struct Boards<T> {
    /// By lane.
    boards: Vec<Board<T>>,
    /// By thread.
    doorbells: Vec<Doorbell>,
    /// A bit for each lane that has more than enough work of its own.
    pressed: CachePadded<AtomicU32>,
    /// A bit for each lane that may lose its core at any time, and would hold up a batch.
    crowded: AtomicU32,
    running_lanes: AtomicUsize,
}

impl<T> Boards<T> {
    /// A lane never has more than `batches` on offer or in the works.
    pub fn new(lanes: usize, batches: usize, doorbells: Vec<Doorbell>) -> Self {
        let board = |_| Board {
            offered: Queue::new(batches),
            done: Queue::new(batches),
        };
        Self {
            boards: (0..lanes).map(board).collect(),
            doorbells,
            pressed: CachePadded::new(AtomicU32::new(0)),
            crowded: AtomicU32::new(0),
            running_lanes: AtomicUsize::new(lanes),
        }
    }

    pub fn doorbell(&self, thread: usize) -> &Doorbell {
        &self.doorbells[thread]
    }

    pub fn ring_lanes(&self) {
        (self.doorbells[..self.boards.len()].iter()).for_each(Doorbell::ring);
    }

    /// A worker is sure to take the batch. Without workers, the lane must be ready to.
    pub fn offer(&self, lane: usize, batch: T) {
        let board = &self.boards[lane];
        assert!(board.offered.push(batch).is_ok(), "a board has room");
        fence(Ordering::SeqCst);
        let workers = &self.doorbells[self.boards.len()..];
        // Always the first, so that light traffic keeps one thread warm and lets the others sleep.
        let sleeper = if board.offered.len() <= 1 {
            workers
                .first()
                .filter(|_| workers.iter().all(Doorbell::is_armed))
        } else if workers.is_empty() {
            let helpers = self.helpers();
            let lanes = self.doorbells.iter().enumerate();
            let mut lanes = lanes.filter_map(|(it, bell)| (helpers >> it & 1 == 1).then_some(bell));
            lanes.find(|bell| bell.is_armed())
        } else {
            workers.iter().find(|bell| bell.is_armed())
        };
        sleeper.into_iter().for_each(Doorbell::ring);
    }

    /// The oldest batch that `lane` has on offer.
    pub fn take(&self, lane: usize) -> Option<T> {
        let offered = &self.boards[lane].offered;
        // Unlike a `pop` that fails, this needs no fence.
        (!offered.is_empty()).then(|| offered.pop())?
    }

    /// Takes a batch of the first lane after `last` that offers one, and returns it after `work`.
    pub fn serve(&self, last: &mut usize, work: impl FnOnce(&mut T)) -> bool {
        let mut lanes = (*last + 1..self.boards.len()).chain(0..=*last);
        let Some((lane, mut batch)) = lanes.find_map(|lane| Some((lane, self.take(lane)?))) else {
            return false;
        };
        *last = lane;
        work(&mut batch);
        assert!(
            self.boards[lane].done.push(batch).is_ok(),
            "a board has room"
        );
        self.doorbells[lane].ring();
        true
    }

    /// Arms a worker's doorbell, unless it has work or must end. Returns whether it may sleep.
    pub fn arm_worker(&self, worker: usize) -> bool {
        self.doorbells[worker].arm_unless(|| {
            self.boards.iter().any(|board| !board.offered.is_empty()) || self.have_lanes_ended()
        })
    }

    /// In any order.
    pub fn collect(&self, lane: usize) -> Option<T> {
        self.has_done(lane).then(|| self.boards[lane].done.pop())?
    }

    pub fn has_done(&self, lane: usize) -> bool {
        !self.boards[lane].done.is_empty()
    }

    /// A bit for each lane that takes other lanes' batches.
    pub fn helpers(&self) -> u32 {
        let unfit = self.pressed.load(Ordering::Relaxed) | self.crowded.load(Ordering::Relaxed);
        !unfit & (u32::MAX >> (u32::BITS as usize - self.boards.len()))
    }

    pub fn set_pressed(&self, lane: usize, is_pressed: bool) {
        if is_pressed {
            self.pressed.fetch_or(1 << lane, Ordering::Relaxed);
        } else {
            self.pressed.fetch_and(!(1 << lane), Ordering::Relaxed);
        }
    }

    pub(crate) fn is_crowded(&self, lane: usize) -> bool {
        self.crowded.load(Ordering::Relaxed) >> lane & 1 == 1
    }

    pub(crate) fn set_crowded(&self, lanes: u32) {
        self.crowded.store(lanes, Ordering::Relaxed);
    }

    pub fn note_lane_ended(&self) {
        self.running_lanes.fetch_sub(1, Ordering::Relaxed);
        (self.doorbells[self.boards.len()..].iter()).for_each(Doorbell::ring);
    }

    pub fn have_lanes_ended(&self) -> bool {
        self.running_lanes.load(Ordering::Relaxed) == 0
    }
}
