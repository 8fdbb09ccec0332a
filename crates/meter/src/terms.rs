//! Measures the terms of the cost model.

use anyhow::Result;
use serde::Serialize;
use tightwire_dataplane::Threads;

use crate::{Direction, Outcome, Rig, Workload, cpus, median, on_first_cpu};

/// These differ from the lengths at which the model is tested.
const LENGTHS: [usize; 2] = [96, 1200];
const TUNNELS: usize = 24;
const ROUNDS: usize = 21;

/// A cost that grows with a packet's length.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Line {
    pub ns: f64,
    pub ns_per_byte: f64,
}

impl Line {
    fn through([short, long]: [f64; 2]) -> Self {
        let ns_per_byte = (long - short) / (LENGTHS[1] - LENGTHS[0]) as f64;
        let ns = short - ns_per_byte * LENGTHS[0] as f64;
        Self { ns, ns_per_byte }
    }

    pub fn at(self, len: usize) -> f64 {
        self.ns + self.ns_per_byte * len as f64
    }
}

/// What one packet costs, in one direction.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Terms {
    pub direction: Direction,
    /// Rings, lookups, counter or replay window, and next hop.
    pub lane: Line,
    /// The cipher, with the outer headers.
    pub batch: Line,
    /// The extra cost if consecutive packets belong to different peers.
    pub mixing: Line,
    /// Whether the terms below are measured. If not, nothing is predicted for several cores.
    pub has_two_cores: bool,
    /// `lane` and `batch`, when another core runs the batch.
    pub lending_lane: Line,
    pub lent_batch: Line,
    /// The extra cost, to both lanes together, if a packet arrives on another lane than its peer's.
    pub hand_over: Line,
    /// A core's rate beside another busy core, over its rate alone.
    pub core_share: f64,
}

/// Nanoseconds a packet, at one length.
#[derive(Clone, Copy)]
struct Sample {
    whole: f64,
    batch: f64,
    mixed: f64,
    lending_lane: f64,
    lent_batch: f64,
    /// The cost to two lanes together, if each keeps its packets and if each hands over half.
    apart: f64,
    handing: f64,
}

impl Terms {
    /// Takes about two seconds.
    pub fn measure(direction: Direction) -> Result<Self> {
        let has_two_cores = cpus().len() > 1;
        let sample = |len| samples(Workload::new(direction, &[len]), has_two_cores);
        let [short, long] = on_first_cpu(|| LENGTHS.map(sample));
        let (short, long) = (short?, long?);
        let middle = |samples: &[Sample], term: &dyn Fn(&Sample) -> f64| {
            median(samples.iter().map(term).collect()).max(0.0)
        };
        let line =
            |term: fn(&Sample) -> f64| Line::through([&short, &long].map(|it| middle(it, &term)));
        // With long packets, what `rss` does beyond `single` weighs nothing.
        let core_share = middle(&long, &|it| it.mixed / it.apart).min(1.0);
        // Only headers change cores. With long packets, noise would hide that.
        let hand_over = middle(&short, &|it| 2.0 * (it.handing * core_share - it.mixed));
        Ok(Self {
            direction,
            lane: line(|it| it.whole - it.batch),
            batch: line(|it| it.batch),
            mixing: line(|it| it.mixed - it.whole),
            has_two_cores,
            lending_lane: line(|it| it.lending_lane),
            lent_batch: line(|it| it.lent_batch),
            hand_over: Line::through([hand_over; 2]),
            core_share,
        })
    }
}

/// The rigs take turns, so that a slow spell of the machine affects all of them alike.
fn samples(workload: Workload, has_two_cores: bool) -> Result<Vec<Sample>> {
    let mixed = workload.clone().with_tunnels(TUNNELS);
    let mut staged = Rig::new(Threads::pipeline(1, 1), workload.clone())?;
    let mut alone = Rig::new(Threads::SINGLE, workload)?;
    let mut mixing = Rig::new(Threads::SINGLE, mixed.clone())?;
    let on_two = |threads| {
        has_two_cores
            .then(|| Rig::new(threads, mixed.clone()))
            .transpose()
    };
    let mut pair = on_two(Threads::rss(2))?.zip(on_two(Threads::inline(2))?);

    let both = |outcome: Outcome| outcome.busy_ns(0) + outcome.busy_ns(1);
    let sample = |_| {
        let (whole, batch) = (1e3 / alone.burst()?.mpps(), staged.stages()?.batch);
        let mixed = 1e3 / mixing.burst()?.mpps();
        let mut sample = Sample {
            whole,
            batch,
            mixed,
            lending_lane: whole - batch,
            lent_batch: batch,
            apart: mixed,
            handing: mixed,
        };
        if let Some((apart, handing)) = &mut pair {
            let lent = staged.burst()?;
            (sample.lending_lane, sample.lent_batch) = (lent.busy_ns(0), lent.busy_ns(1));
            (sample.apart, sample.handing) = (both(apart.burst()?), both(handing.burst()?));
        }
        Ok(sample)
    };
    (0..ROUNDS).map(sample).collect()
}
