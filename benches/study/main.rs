//! The performance study. Each part fills tables and judges targets; [`frame`] writes them out.

mod frame;
mod network;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use frame::Study;

/// In the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// Tightwire beside other gateways on veth, as root
    Veth,
}

/// Measures Tightwire, and writes tables, plots and a report.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// Where the results go [default: target/study]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    network: network::Options,
    /// Added by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let mut study = Study::new(options.out.as_deref())?;
    let is_wanted = |part: &&Part| options.parts.is_empty() || options.parts.contains(part);
    let mut parts = Part::value_variants().iter().filter(is_wanted);
    let outcome = parts.try_for_each(|part| match part {
        Part::Veth => network::run(&mut study, &options.network),
    });
    // What was measured before a failure is still worth its report.
    study.finish(outcome.as_ref().err())?;
    outcome
}
