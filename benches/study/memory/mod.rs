//! Measures the data plane in memory, on real threads.

mod load;
mod model;
mod sweeps;
mod targets;

use anyhow::Result;
use tightwire_benches::Progress;
use tightwire_dataplane::Threads;
use tightwire_meter::{Direction, Outcome, Rig, Workload, cpus, on_first_cpu};

use crate::report::Study;

#[derive(clap::Args)]
#[group(id = "memory")]
pub struct Options {
    /// In memory, check the targets and draw no curves
    #[arg(long)]
    targets_only: bool,
    /// In memory, measure only the offloaded flows
    #[arg(long, conflicts_with = "targets_only")]
    offload_only: bool,
}

/// The bursts of each case for a target, and for a point of a curve.
const TARGET_ROUNDS: usize = 41;
const CURVE_ROUNDS: usize = 9;

type Step = (&'static str, fn(&mut Study, Direction) -> Result<()>);

const OFFLOAD: Step = ("offloaded flows", targets::offloaded_flows);
const TARGETS: &[Step] = &[
    ("one core", targets::one_core),
    OFFLOAD,
    ("two cores", targets::two_cores),
    ("twice the load", load::target),
    ("the cost model", model::compare),
];
const CURVES: &[Step] = &[
    ("designs", targets::designs),
    ("sizes", sweeps::sizes),
    ("flows", sweeps::flows),
    ("peers", sweeps::peers),
    ("cores", sweeps::cores),
    ("stages", sweeps::stages),
    ("offered load", load::curves),
];

pub fn run(study: &mut Study, options: &Options) -> Result<()> {
    let steps = match (options.offload_only, options.targets_only) {
        (true, _) => vec![OFFLOAD],
        (_, true) => TARGETS.to_vec(),
        _ => [TARGETS, CURVES].concat(),
    };
    let mut progress = Progress::new("in memory", 2 * steps.len());
    for (name, step) in steps {
        for direction in Direction::BOTH {
            progress.step(format_args!("{name}, {direction}"));
            on_first_cpu(|| step(study, direction))?;
        }
    }
    Ok(())
}

/// The threading designs on `cores` cores. `single` always comes first.
fn designs(cores: usize) -> Vec<(&'static str, Threads)> {
    let mut all = vec![("single", Threads::SINGLE)];
    if cores > 1 {
        all.extend([
            ("pipeline", Threads::pipeline(1, cores - 1)),
            ("inline", Threads::inline(cores)),
            ("rss", Threads::rss(cores)),
            ("auto", Threads::auto(cores)),
        ]);
    }
    all
}

/// The number of cores that a gateway uses by default.
fn max_cores() -> usize {
    cpus().len().min(16)
}

/// Measures the cases in turn. Returns the bursts by case.
fn compare_bursts(
    cases: impl IntoIterator<Item = (Threads, Workload)>,
    rounds: usize,
) -> Result<Vec<Vec<Outcome>>> {
    let rigs = cases.into_iter().map(|(threads, it)| Rig::new(threads, it));
    let mut rigs: Vec<_> = rigs.collect::<Result<_>>()?;
    let mut outcomes: Vec<_> = rigs.iter().map(|_| Vec::new()).collect();
    for _ in 0..rounds {
        for (rig, outcomes) in rigs.iter_mut().zip(&mut outcomes) {
            // The first burst only warms the caches, which the other cases have evicted.
            rig.burst()?;
            outcomes.push(rig.burst()?);
        }
    }
    Ok(outcomes)
}

fn rates(outcomes: &[Outcome]) -> Vec<f64> {
    outcomes.iter().map(Outcome::mpps).collect()
}
