//! A network of gateways under faults, on simulated time. It runs the real device, protocol and
//! dataplane, with one thread taking the turns of all their threads.
//!
//! A seed decides everything, and stands for one network that runs for an hour. The checks are in
//! `audit` (nonces, deliveries), `scheduler` (frames) and `scenario` (traffic resumes).
//! `cargo xtask simulate` runs the long form.

mod audit;
mod config;
mod control;
mod faults;
mod host;
mod random;
mod restart;
mod run;
mod scenario;
mod scheduler;
mod tally;
mod umems;
mod wan;
mod world;

use std::env;

use run::{History, simulate, simulate_all};

const SHORT_HOURS: u64 = 50;
/// Any run of this length is sure to meet everything that `tally` requires.
const THOROUGH_HOURS: u64 = 500;

fn setting(name: &str) -> Option<u64> {
    let number = env::var(name).ok()?.parse();
    Some(number.unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

#[test]
fn the_network_outlives_every_fault() {
    if let Some(seed) = setting("TIGHTWIRE_SIMULATE_SEED") {
        let outcome = simulate(seed, History::Printed);
        return println!("{}", outcome.unwrap_or_else(|failure| panic!("{failure}")));
    }
    let first = setting("TIGHTWIRE_SIMULATE_FIRST_SEED").unwrap_or(0);
    let hours = setting("TIGHTWIRE_SIMULATE_HOURS");
    let count = hours.unwrap_or(SHORT_HOURS);
    let (outcome, failures) = simulate_all(first..first.saturating_add(count));
    println!("{outcome}");
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    if hours.is_none_or(|hours| hours >= THOROUGH_HOURS) {
        assert_eq!(
            outcome.tally.missing(hours.is_some()),
            [""; 0],
            "these never happened"
        );
    }
}

#[test]
fn one_seed_gives_one_history() {
    let [one, again, other] = [1, 1, 2].map(|seed| simulate(seed, History::Hashed).unwrap());
    assert_eq!(one, again);
    assert_ne!(one.history, other.history);
}
