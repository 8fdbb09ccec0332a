//! The engine in memory, on real threads.

mod load;
mod model;
mod sweeps;
mod targets;

use anyhow::Result;
use tightwire_dataplane::Threads;
use tightwire_meter::{Direction, Outcome, Rig, Workload, cpus, on_first_cpu};

use crate::frame::{Progress, Study};

#[derive(clap::Args)]
#[group(id = "memory")]
pub struct Options {
    /// In memory, judge the targets and draw no curves
    #[arg(long)]
    targets_only: bool,
}

/// Bursts of each rig, for a target and for a point of a curve.
const ROUNDS: usize = 41;
const FEW_ROUNDS: usize = 9;

type Step = (&'static str, fn(&mut Study, Direction) -> Result<()>);

const TARGETS: &[Step] = &[
    ("one core", targets::one_core),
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
    let steps = [TARGETS, if options.targets_only { &[] } else { CURVES }].concat();
    let mut progress = Progress::new("in memory", 2 * steps.len());
    for (name, step) in steps {
        for direction in Direction::BOTH {
            progress.step(format_args!("{name}, {direction}"));
            on_first_cpu(|| step(study, direction))?;
        }
    }
    Ok(())
}

/// Those that use so many cores, after `single`.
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

/// As many as a gateway takes by default.
fn most_cores() -> usize {
    cpus().len().min(16)
}

/// The rigs take turns. Returns each one's bursts.
fn race(
    cases: impl IntoIterator<Item = (Threads, Workload)>,
    rounds: usize,
) -> Result<Vec<Vec<Outcome>>> {
    let rigs = cases.into_iter().map(|(threads, it)| Rig::new(threads, it));
    let mut rigs: Vec<_> = rigs.collect::<Result<_>>()?;
    let mut outcomes: Vec<_> = rigs.iter().map(|_| Vec::new()).collect();
    for _ in 0..rounds {
        for (rig, outcomes) in rigs.iter_mut().zip(&mut outcomes) {
            // The first gets back the caches that the other rigs have had.
            rig.burst()?;
            outcomes.push(rig.burst()?);
        }
    }
    Ok(outcomes)
}

fn rates(outcomes: &[Outcome]) -> Vec<f64> {
    outcomes.iter().map(Outcome::mpps).collect()
}
