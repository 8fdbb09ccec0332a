//! Measures speed as ratios within one run, for the table that ends a Criterion benchmark.
//!
//! Criterion times one function after another, so a machine that slows down in between distorts
//! their ratio. Here the baseline and the contender alternate in short trials, and each pair of
//! trials gives one ratio.

use std::fmt;
use std::time::{Duration, Instant};

use tightwire_testbed::machine;

use crate::Quartiles;

/// The pairs of trials for each row. The number is odd, so that the median is a measured value.
const ROUNDS: usize = 101;

/// A trial is long enough to warm the caches, and short enough that it seldom meets an interrupt.
const TRIAL_TIME: Duration = Duration::from_millis(1);

/// The time that some packets took, without any set-up or checking around them.
pub struct Sample {
    pub elapsed: Duration,
    pub packets: usize,
}

impl Sample {
    /// Times `work`, which handles `packets` packets.
    pub fn of(packets: usize, work: impl FnOnce()) -> Sample {
        let start = Instant::now();
        work();
        Sample {
            elapsed: start.elapsed(),
            packets,
        }
    }
}

/// Compares contenders with one baseline. Print it with `{}`.
pub struct RatioTable {
    baseline: String,
    rows: Vec<Row>,
}

struct Row {
    label: String,
    baseline_ns: Quartiles,
    contender_ns: Quartiles,
    ratio: Quartiles,
}

impl RatioTable {
    /// `baseline` is the baseline's name in the heading.
    pub fn new(baseline: &str) -> RatioTable {
        RatioTable {
            baseline: baseline.to_owned(),
            rows: Vec::new(),
        }
    }

    /// Measures one row, in about a fifth of a second.
    pub fn compare(
        &mut self,
        label: impl Into<String>,
        mut baseline: impl FnMut() -> Sample,
        mut contender: impl FnMut() -> Sample,
    ) {
        let rounds: Vec<(f64, f64)> = (0..ROUNDS)
            .map(|_| (ns_per_packet(&mut baseline), ns_per_packet(&mut contender)))
            .collect();
        self.rows.push(Row {
            label: label.into(),
            baseline_ns: Quartiles::of(rounds.iter().map(|round| round.0)),
            contender_ns: Quartiles::of(rounds.iter().map(|round| round.1)),
            ratio: Quartiles::of(rounds.iter().map(|round| round.0 / round.1)),
        });
    }
}

impl fmt::Display for RatioTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels = self.rows.iter().map(|row| row.label.len());
        let width = labels.max().unwrap_or(0);
        let baseline = &self.baseline;
        let machine = machine::describe().unwrap_or_default();
        writeln!(f, "Measured in memory, on one core. Machine: {machine}.")?;
        writeln!(f, "Medians of {ROUNDS} interleaved rounds, in ns a packet.")?;
        writeln!(
            f,
            "{:width$}  {baseline:>12}  {:>9}  {:>6}  quartiles",
            "", "tightwire", "ratio"
        )?;
        self.rows.iter().try_for_each(|row| {
            writeln!(
                f,
                "{:width$}  {:12.1}  {:9.1}  {:5.2}x  {:.2} to {:.2}",
                row.label,
                row.baseline_ns.median,
                row.contender_ns.median,
                row.ratio.median,
                row.ratio.lower,
                row.ratio.upper,
            )
        })
    }
}

/// Runs one trial.
fn ns_per_packet(sample: &mut impl FnMut() -> Sample) -> f64 {
    let (mut elapsed, mut packets) = (Duration::ZERO, 0);
    while elapsed < TRIAL_TIME {
        let sample = sample();
        elapsed += sample.elapsed;
        packets += sample.packets;
    }
    elapsed.as_nanos() as f64 / packets as f64
}
