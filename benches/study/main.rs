//! The performance study. Each part fills tables and checks targets, and [`report`] writes them
//! out.

mod memory;
mod network;
mod report;
mod sharing;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use tightwire_benches::exit_code;

use report::Study;

/// The parts, in the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// Tightwire beside other gateways on veth, as root
    Veth,
    /// The data plane in memory, and the cost model
    Memory,
    /// What a shared send counter and copied keys would cost
    Sharing,
    /// Like `veth`, but over the NICs of two machines; run this on the machine under test
    Gateway,
    /// Run this on the other machine, which sends and counts the traffic
    Load,
}

/// Measures Tightwire, and writes tables, plots and a report.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
#[command(
    after_help = "Instead of parts, name `instructions`, `cipher`, `engine`, `xdp` or `all`."
)]
struct Options {
    /// The parts to run [default: all that need one machine]
    parts: Vec<Part>,
    /// Where the results go [default: target/study]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Added by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
    #[command(flatten)]
    network: network::Options,
    #[command(flatten)]
    memory: memory::Options,
}

fn main() -> ExitCode {
    exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    if options.parts.contains(&Part::Load) {
        ensure!(options.parts.len() == 1, "`load` runs alone");
        return network::run_as_load(&options.network);
    }
    let mut study = Study::new(options.out.as_deref())?;
    let is_wanted = |part: &&Part| match options.parts.is_empty() {
        true => !matches!(part, Part::Gateway | Part::Load),
        false => options.parts.contains(part),
    };
    let mut parts = Part::value_variants().iter().filter(is_wanted);
    let outcome = parts.try_for_each(|part| match part {
        Part::Veth => network::run_on_veth(&mut study, &options.network),
        Part::Memory => memory::run(&mut study, &options.memory),
        Part::Sharing => sharing::run(&mut study),
        Part::Gateway => network::run_as_gateway(&mut study, &options.network),
        Part::Load => unreachable!("it runs alone"),
    });
    // What was measured before a failure is still worth its report.
    study.finish(outcome.as_ref().err())?;
    outcome
}
