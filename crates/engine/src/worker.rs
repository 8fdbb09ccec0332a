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

    /// Returns when all lanes are gone.
    pub fn run(mut self) {
        let mut idle_since = None;
        while !self.team.boards.have_lanes_ended() {
            if self.turn() {
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() < SPIN {
                std::hint::spin_loop();
            } else {
                self.sleep();
                idle_since = None;
            }
        }
    }

    /// Runs one batch. Returns whether there was one.
    pub fn turn(&mut self) -> bool {
        let gauges = &self.team.gauges[self.thread];
        self.team.boards.serve(&mut self.last_lane, |batch| {
            let start = Instant::now();
            batch.run_from_afar(&mut self.cipher);
            gauges.helping_nanos.add(start.elapsed().as_nanos() as u64);
            gauges.batches_helped.add(1);
        })
    }

    fn sleep(&mut self) {
        self.cipher.forget_keys();
        self.team.boards.rest(self.thread, || self.parker.park());
    }
}
