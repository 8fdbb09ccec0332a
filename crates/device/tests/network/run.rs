//! Runs seeds, and sums up their results.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Duration;
use std::{fmt, thread};

use crate::scenario;
use crate::tally::Tally;
use crate::world::World;

const LIFE: Duration = Duration::from_hours(1);
/// No further seed is begun after so many have failed.
const MAX_FAILURES: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum History {
    Hashed,
    Printed,
}

#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    seeds: u64,
    /// On the network's clock, however many gateways it has.
    time: Duration,
    pub tally: Tally,
    /// A hash of every datagram and delivery, with its time.
    pub history: u64,
}

impl Outcome {
    /// The result does not depend on the order of merging.
    fn merge(&mut self, other: &Outcome) {
        self.seeds += other.seeds;
        self.time += other.time;
        self.tally.merge(&other.tally);
        self.history ^= other.history;
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seeds, hours, history) = (self.seeds, self.time.as_secs() / 3600, self.history);
        write!(f, "{}", self.tally)?;
        write!(
            f,
            "passed: {seeds} seeds, {hours} simulated hours, history {history:016x}"
        )
    }
}

/// A check that fails and a panic in the product both come back as a report.
pub fn simulate(seed: u64, history: History) -> Result<Outcome, String> {
    let mut world = World::new(seed, history);
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| scenario::play(&mut world, seed, LIFE))) {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(panic.downcast_ref().copied());
        return Err(format!(
            "seed {seed} failed at {:?}: {}\n{}\nreplay: cargo xtask simulate --seed {seed}",
            world.age(),
            message.unwrap_or("a panic"),
            world.notes.join("\n"),
        ));
    }
    Ok(Outcome {
        seeds: 1,
        time: world.age(),
        history: world.audit.history(),
        tally: world.tally,
    })
}

/// Runs one seed on each core at a time. Returns the sum of the passing seeds, and the failures.
pub fn simulate_all(seeds: Range<u64>) -> (Outcome, Vec<String>) {
    let (seeds, results) = (Mutex::new(seeds), Mutex::<(Outcome, Vec<_>)>::default());
    let next_seed = || seeds.lock().unwrap().next();
    let work = || {
        while let Some(seed) = next_seed() {
            let result = simulate(seed, History::Hashed);
            let (sum, failures) = &mut *results.lock().unwrap();
            match result {
                Ok(outcome) => sum.merge(&outcome),
                Err(failure) => failures.push((seed, failure)),
            }
            if failures.len() >= MAX_FAILURES {
                return;
            }
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(work)));
    let (sum, mut failures) = results.into_inner().unwrap();
    failures.sort();
    (
        sum,
        failures.into_iter().map(|(_, report)| report).collect(),
    )
}
