//! A thread that only seals and opens.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Instant;

use crossbeam::sync::{Parker, Unparker};
use tightwire_crypto::Cipher;

use crate::lane::SPIN;
use crate::team::Team;

struct Alarm(Unparker);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(crate) fn waker_of(parker: &Parker) -> Waker {
    Arc::new(Alarm(parker.unparker().clone())).into()
}

pub struct Worker {
    team: Arc<Team>,
    thread: usize,
    parker: Parker,
    cipher: Cipher,
    last_lane: usize,
}

impl Worker {
    pub(crate) fn new(team: Arc<Team>, thread: usize, parker: Parker) -> Self {
        Self {
            team,
            thread,
            parker,
            cipher: Cipher::new(),
            last_lane: 0,
        }
    }

    /// It makes a sleeping worker take a turn.
    pub fn waker(&self) -> Waker {
        waker_of(&self.parker)
    }

    /// Returns when all lanes are gone.
    pub fn run(mut self, before_turn: impl Fn()) {
        let mut idle_since = None;
        while !self.team.boards.have_lanes_ended() {
            before_turn();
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

    /// Runs one batch. Returns whether there was one.
    pub fn poll(&mut self) -> bool {
        let gauges = &self.team.gauges[self.thread];
        self.team.boards.serve(&mut self.last_lane, |batch| {
            let start = Instant::now();
            batch.run_from_afar(&mut self.cipher);
            gauges.helping_nanos.add(start.elapsed().as_nanos() as u64);
            gauges.batches_helped.add(1);
        })
    }

    /// For a worker whose last turn found nothing. Unless that has changed, it returns true, and
    /// the caller waits while it [is asleep](Self::is_asleep) and then [wakes it](Self::wake_up).
    pub fn fall_asleep(&mut self) -> bool {
        self.cipher.forget_keys();
        self.team.boards.arm_worker(self.thread)
    }

    /// Until another thread rings for it.
    pub fn is_asleep(&self) -> bool {
        self.team.boards.doorbell(self.thread).is_armed()
    }

    pub fn wake_up(&mut self) {
        self.team.boards.doorbell(self.thread).disarm();
    }
}
