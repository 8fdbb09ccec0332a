//! Who runs a lane's batches through the cipher: its workers, or without any the lane itself.
//!
//! Batches are dealt to the workers in turn and collected in the same turn, which keeps their
//! order without sequence numbers.

use std::sync::Arc;
use std::time::Instant;

use crossbeam::sync::{Parker, Unparker};
use rtrb::{Consumer, Producer, RingBuffer};
use tightwire_crypto::Cipher;

use crate::batch::Batch;
use crate::doorbell::Doorbell;
use crate::lane::SPIN;

/// One batch in the works, one waiting, and slack for uneven batches. More would only add delay.
const BATCHES_PER_WORKER: usize = 4;

pub(crate) struct Crew {
    /// Serves when there are no workers.
    cipher: Cipher,
    done: Option<Box<Batch>>,
    links: Vec<Link>,
    spare: Vec<Box<Batch>>,
    dealt: usize,
    collected: usize,
}

/// The lane's end of a worker.
struct Link {
    todo: Producer<Box<Batch>>,
    done: Consumer<Box<Batch>>,
    /// Last, so that the worker wakes to find `todo` abandoned.
    alarm: Alarm,
}

struct Alarm(Unparker);

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.unpark();
    }
}

impl Crew {
    /// How many batches a lane with that many workers has.
    pub fn batches(workers: usize) -> usize {
        (workers * BATCHES_PER_WORKER).max(1)
    }

    pub fn new(workers: usize, lane: &Arc<Doorbell>) -> (Self, Vec<Worker>) {
        let spare = (0..Self::batches(workers)).map(|_| Box::default());
        let (links, workers) = (0..workers).map(|_| Worker::new(lane)).unzip();
        let crew = Self {
            cipher: Cipher::new(),
            done: None,
            links,
            spare: spare.collect(),
            dealt: 0,
            collected: 0,
        };
        (crew, workers)
    }

    /// An empty batch, unless all are in use.
    pub fn take_spare(&mut self) -> Option<Box<Batch>> {
        self.spare.pop()
    }

    pub fn has_spare(&self) -> bool {
        !self.spare.is_empty()
    }

    /// Whether no worker has a batch.
    pub fn is_idle(&self) -> bool {
        self.collected == self.dealt
    }

    /// To be called before the lane sleeps, which may be for longer than any key lives.
    pub fn forget_keys(&mut self) {
        self.cipher.forget_keys();
    }

    /// Takes back a batch whose packets are gone.
    pub fn recycle(&mut self, mut batch: Box<Batch>) {
        batch.keys.clear();
        self.spare.push(batch);
    }

    pub fn deal(&mut self, mut batch: Box<Batch>) {
        if batch.is_empty() {
            return self.recycle(batch);
        }
        let Some(turn) = self.dealt.checked_rem(self.links.len()) else {
            batch.run(&mut self.cipher);
            self.done = Some(batch);
            return;
        };
        let link = &mut self.links[turn];
        let pushed = link.todo.push(batch).is_ok();
        assert!(pushed, "a ring has room for its worker's share of batches");
        link.alarm.0.unpark();
        self.dealt += 1;
    }

    /// The oldest batch, if it is done.
    pub fn collect(&mut self) -> Option<Box<Batch>> {
        if self.is_idle() {
            return self.done.take();
        }
        let turn = self.collected % self.links.len();
        let batch = self.links[turn].done.pop().ok()?;
        self.collected += 1;
        // Starting over keeps light traffic on one warm worker, and lets the others sleep.
        if self.is_idle() {
            (self.collected, self.dealt) = (0, 0);
        }
        Some(batch)
    }

    pub fn can_collect(&self) -> bool {
        self.collected < self.dealt
            && !self.links[self.collected % self.links.len()]
                .done
                .is_empty()
    }
}

/// Seals and opens batches, on a thread of its own.
pub struct Worker {
    todo: Consumer<Box<Batch>>,
    done: Producer<Box<Batch>>,
    parker: Parker,
    lane: Arc<Doorbell>,
}

impl Worker {
    fn new(lane: &Arc<Doorbell>) -> (Link, Self) {
        let (deal, todo) = RingBuffer::new(BATCHES_PER_WORKER);
        let (done, collect) = RingBuffer::new(BATCHES_PER_WORKER);
        let parker = Parker::new();
        let link = Link {
            todo: deal,
            done: collect,
            alarm: Alarm(parker.unparker().clone()),
        };
        let worker = Self {
            todo,
            done,
            parker,
            lane: Arc::clone(lane),
        };
        (link, worker)
    }

    /// Returns when the lane is gone.
    pub fn run(mut self) {
        let mut cipher = Cipher::new();
        while let Some(mut batch) = self.next_batch(&mut cipher) {
            batch.run(&mut cipher);
            let pushed = self.done.push(batch).is_ok();
            assert!(pushed, "a ring has room for its worker's share of batches");
            self.lane.ring();
        }
    }

    fn next_batch(&mut self, cipher: &mut Cipher) -> Option<Box<Batch>> {
        let mut idle_since = None;
        loop {
            if let Ok(batch) = self.todo.pop() {
                return Some(batch);
            }
            if self.todo.is_abandoned() {
                return None;
            }
            if idle_since.get_or_insert_with(Instant::now).elapsed() < SPIN {
                std::hint::spin_loop();
            } else {
                cipher.forget_keys();
                self.parker.park();
            }
        }
    }
}
