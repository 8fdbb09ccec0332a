//! The long form of the simulation in `crates/device/tests/network`.

use anyhow::Result;

use crate::command::{Run, cargo};
use crate::packages;

#[derive(clap::Args)]
pub struct Options {
    /// Simulated hours of the whole network; each seed covers one
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(1..))]
    hours: u64,
    /// The seed to begin with
    #[arg(long, default_value_t = 0)]
    first_seed: u32,
    /// Run only this seed, and print its history
    #[arg(long, conflicts_with_all = ["hours", "first_seed"])]
    seed: Option<u64>,
}

/// Runs in the test profile, for its debug assertions and overflow checks.
pub fn run(options: Options) -> Result<()> {
    packages::install(&[packages::BUILD])?;
    let mut test =
        cargo("test --workspace --locked --test simulated_network -- --nocapture outlives");
    test.env("TIGHTWIRE_SIMULATE_HOURS", options.hours.to_string());
    test.env(
        "TIGHTWIRE_SIMULATE_FIRST_SEED",
        options.first_seed.to_string(),
    );
    if let Some(seed) = options.seed {
        test.env("TIGHTWIRE_SIMULATE_SEED", seed.to_string());
    }
    test.run()
}
