//! Medians, spreads and ratios.

use super::contender::Contender;
use super::idle::Idle;
use super::rate::Sample;

/// One contender's samples at one size; never empty when printed.
pub struct Series {
    pub contender: Contender,
    pub samples: Vec<Sample>,
}

struct Spread {
    least: f64,
    median: f64,
    most: f64,
}

impl Series {
    pub fn new(contender: Contender) -> Self {
        Self {
            contender,
            samples: Vec::new(),
        }
    }

    fn delivered(&self) -> Spread {
        Spread::of(self.samples.iter().map(|sample| sample.delivered))
    }
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Self {
            least: values[0],
            median,
            most: values[last],
        }
    }
}

pub fn print_rates(size: u16, all: &[Series]) {
    let title = format!("{size} B frames");
    println!(
        "\n{title:<14}{:>8}{:>16}{:>9}{:>15}",
        "Mpps", "least..most", "Gbit/s", "offered Mpps"
    );
    for series in all {
        let Spread {
            least,
            median,
            most,
        } = series.delivered();
        let offered = Spread::of(series.samples.iter().map(|sample| sample.offered)).median;
        println!(
            "{:<14}{:>8.3}{:>16}{:>9.2}{:>15.3}",
            series.contender,
            median / 1e6,
            format!("{:.3}..{:.3}", least / 1e6, most / 1e6),
            median * f64::from(size) * 8.0 / 1e9,
            offered / 1e6,
        );
    }

    let (ours, peers): (Vec<_>, Vec<_>) = all
        .iter()
        .partition(|series| series.contender == Contender::Tightwire);
    let median = |series: &Series| series.delivered().median;
    let best = peers
        .into_iter()
        .max_by(|a, b| median(a).total_cmp(&median(b)));
    if let Some((ours, best)) = ours.first().zip(best) {
        let pairs = ours.samples.iter().zip(&best.samples);
        let rounds = Spread::of(pairs.map(|(ours, best)| ours.delivered / best.delivered));
        println!(
            "Tightwire over the best peer, {}: {:.2}× (single rounds {:.2}..{:.2})",
            best.contender,
            median(ours) / median(best),
            rounds.least,
            rounds.most
        );
    }
}

pub fn print_idle(idle: &Idle) {
    println!(
        "\nIdle Tightwire (one peer, two ports of one queue, threading {}): \
         {:.3}% of a core over {:.0} s, {:.1} MiB resident",
        idle.threading,
        100.0 * idle.cpu_time.div_duration_f64(idle.watched),
        idle.watched.as_secs_f64(),
        idle.resident_kib as f64 / 1024.0
    );
}
