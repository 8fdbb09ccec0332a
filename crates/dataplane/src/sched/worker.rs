//! A thread that only runs the cipher.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Instant;

use crossbeam::sync::{Parker, Unparker};
use tightwire_crypto::Cipher;

use super::{SPIN, Shared};

struct Unpark(Unparker);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub fn waker_of(parker: &Parker) -> Waker {
    Arc::new(Unpark(parker.unparker().clone())).into()
}

pub struct Worker {
    shared: Arc<Shared>,
    thread: usize,
    parker: Parker,
    cipher: Cipher,
    last_lane: usize,
}

impl Worker {
    pub(crate) fn new(shared: Arc<Shared>, thread: usize, parker: Parker) -> Self {
        Self {
            shared,
            thread,
            parker,
            cipher: Cipher::new(),
            last_lane: 0,
        }
    }

    /// Makes a sleeping worker poll once.
    pub fn waker(&self) -> Waker {
        waker_of(&self.parker)
    }

    /// Returns when all lanes are gone.
    pub fn run(mut self, before_poll: impl Fn()) {
        let mut idle_since = None;
        while !self.shared.work_queues.have_lanes_ended() {
            before_poll();
            if self.poll() {
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() < SPIN {
                std::hint::spin_loop();
            } else {
                if self.fall_asleep() {
                    self.parker.park();
                    self.wake_up();
                }
                idle_since = None;
            }
        }
    }

    /// Runs the cipher on one batch. Returns whether there was one.
    pub fn poll(&mut self) -> bool {
        let load = &self.shared.load[self.thread];
        self.shared.work_queues.serve(&mut self.last_lane, |batch| {
            let start = Instant::now();
            batch.crypt_elsewhere(&mut self.cipher);
            load.helping_nanos.add(start.elapsed().as_nanos() as u64);
            load.batches_helped.add(1);
        })
    }

    /// Prepares to sleep after a poll without work. Returns false if work has come since.
    /// Otherwise the caller waits while [`Self::is_asleep`], and then calls [`Self::wake_up`].
    pub fn fall_asleep(&mut self) -> bool {
        self.cipher.forget_keys();
        self.shared.work_queues.arm_worker(self.thread)
    }

    /// Whether no thread has woken the worker since [`Self::fall_asleep`].
    pub fn is_asleep(&self) -> bool {
        self.shared.work_queues.waker(self.thread).is_armed()
    }

    pub fn wake_up(&mut self) {
        self.shared.work_queues.waker(self.thread).disarm();
    }
}
