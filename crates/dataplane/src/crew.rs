//! Has a lane's batches run through the cipher, and gives them back in order.
//!
//! Workers do that if there are any. Else the lane does, and under `auto` it lends batches to idle
//! lanes for as long as it has a backlog.

use std::sync::Arc;
use std::time::Duration;

use tightwire_crypto::Cipher;
use tightwire_protocol::Instant;

use crate::Threads;
use crate::batch::Batch;
use crate::team::Team;

/// One batch in the works, one waiting, and slack for uneven batches. More would only add delay.
const BATCHES_PER_WORKER: usize = 4;
/// The lender takes what is left over, so it needs no slack.
const BATCHES_PER_HELPER: usize = 2;
const MAX_BATCHES: usize = 64;
/// How long a lane goes on lending after its backlog is gone. Without that, a load just above
/// one core's would put the helper to sleep and wake it all the time.
const LENDING_LINGERS: Duration = Duration::from_millis(1);

pub(crate) struct Crew {
    team: Arc<Team>,
    lane: usize,
    cipher: Cipher,
    spare: Vec<Box<Batch>>,
    /// By their numbers.
    done: [Option<Box<Batch>>; MAX_BATCHES],
    dealt: usize,
    collected: usize,
    /// Batches that are on offer, or with another thread.
    away: usize,
    /// How many may be under way. If only one, the lane runs it at once.
    depth: usize,
    lends_until: Instant,
    /// From a backlog until the next turn without work.
    is_pressed: bool,
    last_helped: usize,
}

impl Crew {
    /// How many batches a lane has.
    pub fn batches(threads: Threads) -> usize {
        let lent = usize::from(threads.lends()) * threads.lanes * BATCHES_PER_HELPER;
        (threads.workers * BATCHES_PER_WORKER + lent).clamp(1, MAX_BATCHES)
    }

    pub fn new(team: Arc<Team>, lane: usize) -> Self {
        let batches = Self::batches(team.threads);
        Self {
            lane,
            cipher: Cipher::new(),
            spare: (0..batches).map(|_| Box::default()).collect(),
            done: [const { None }; MAX_BATCHES],
            dealt: 0,
            collected: 0,
            away: 0,
            depth: if team.threads.lends() { 1 } else { batches },
            lends_until: Instant::default(),
            is_pressed: false,
            last_helped: 0,
            team,
        }
    }

    /// Decides whether to lend, and how much.
    #[inline]
    pub(crate) fn note_backlog(&mut self, now: Instant, has_backlog: bool) {
        if has_backlog && self.team.threads.lends() {
            self.lends_until = now + LENDING_LINGERS;
            self.set_pressed(true);
            self.depth = match self.team.boards.helpers().count_ones() as usize {
                0 => 1,
                helpers => (helpers + 1) * BATCHES_PER_HELPER,
            };
        } else if now >= self.lends_until && self.team.threads.lends() {
            self.depth = 1;
        }
    }

    /// An empty batch, unless enough are under way.
    pub(crate) fn take_spare(&mut self) -> Option<Box<Batch>> {
        self.has_spare().then(|| self.spare.pop())?
    }

    pub(crate) fn has_spare(&self) -> bool {
        self.dealt - self.collected < self.depth
    }

    pub fn is_idle(&self) -> bool {
        self.collected == self.dealt
    }

    /// The batches that have been dealt, and those that have been collected.
    pub fn progress(&self) -> (usize, usize) {
        (self.dealt, self.collected)
    }

    /// Takes back a batch whose packets are gone.
    pub(crate) fn recycle(&mut self, batch: Box<Batch>) {
        self.spare.push(batch);
    }

    pub fn deal(&mut self, mut batch: Box<Batch>) {
        if batch.is_empty() {
            return self.recycle(batch);
        }
        batch.number = self.dealt;
        self.dealt += 1;
        if self.depth == 1 {
            self.run(batch);
        } else {
            self.away += 1;
            self.team.boards.offer(self.lane, batch);
        }
    }

    /// Runs the oldest batch that no helper has taken. Returns whether there was one.
    #[inline]
    pub(crate) fn take_back(&mut self) -> bool {
        let may = self.away > 0 && self.team.threads.workers == 0;
        let Some(batch) = may.then(|| self.team.boards.take(self.lane)).flatten() else {
            return false;
        };
        self.away -= 1;
        self.run(batch);
        true
    }

    /// The oldest batch, if it is done.
    #[inline]
    pub fn collect(&mut self) -> Option<Box<Batch>> {
        while self.away > 0
            && let Some(batch) = self.team.boards.collect(self.lane)
        {
            self.away -= 1;
            self.shelve(batch);
        }
        let batch = self.done[self.collected % MAX_BATCHES].take()?;
        self.collected += 1;
        Some(batch)
    }

    /// For a turn without work: runs one batch of another lane. Returns whether there was one.
    #[inline]
    pub fn help(&mut self) -> bool {
        if self.is_idle() {
            self.set_pressed(false);
        }
        let work = |batch: &mut Box<Batch>| batch.run_from_afar(&mut self.cipher);
        let boards = &self.team.boards;
        let is_fit = self.team.threads.lends() && boards.helpers() >> self.lane & 1 == 1;
        is_fit && boards.serve(&mut self.last_helped, work)
    }

    /// A lane may sleep for longer than any key lives.
    pub(crate) fn forget_keys(&mut self) {
        self.cipher.forget_keys();
    }

    pub(crate) fn can_collect(&self) -> bool {
        self.team.boards.has_done(self.lane)
    }

    #[inline]
    fn set_pressed(&mut self, is_pressed: bool) {
        if std::mem::replace(&mut self.is_pressed, is_pressed) != is_pressed {
            self.team.boards.set_pressed(self.lane, is_pressed);
        }
    }

    fn run(&mut self, mut batch: Box<Batch>) {
        batch.run(&mut self.cipher);
        self.shelve(batch);
    }

    fn shelve(&mut self, batch: Box<Batch>) {
        let place = batch.number % MAX_BATCHES;
        self.done[place] = Some(batch);
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.team.boards.note_lane_ended();
    }
}
