//! The long form of the soak test, and the tests of flow offload and restarts that are too long for CI.

use anyhow::Result;

use crate::command::{Run, cargo_as_root};
use crate::test;

pub fn run(minutes: u32) -> Result<()> {
    test::install_tools()?;
    cargo_as_root("test --workspace --locked --test gateway -- resources::soak:: --nocapture")?
        .env("TIGHTWIRE_SOAK_MINUTES", minutes.to_string())
        .run()?;
    let ignored = "offload:: control::restart:: --ignored --nocapture --test-threads 1";
    cargo_as_root(&format!(
        "test --workspace --locked --test gateway -- {ignored}"
    ))?
    .run()
}
