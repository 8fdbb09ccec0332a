//! Measures the terms of the cost model.

use anyhow::Result;
use serde::Serialize;
use tightwire_engine::Threads;

use crate::{Direction, Outcome, Rig, Workload, cpus, median};

/// Not those that the model is judged at.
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
    /// Rings, lookups, counter or replay window.
    pub lane: Line,
    /// The cipher, with the outer headers or the next hop.
    pub batch: Line,
    /// What it adds that the next packet is another peer's.
    pub mixing: Line,
    /// Whether the terms below are measured. With one CPU they are not, and sharing seems free.
    pub has_two_cores: bool,
    /// `lane` and `batch`, when another core runs the batch.
    pub lending_lane: Line,
    pub lent_batch: Line,
    /// What it adds, to both lanes together, that a packet arrives on another lane than its peer's.
    pub hand_over: Line,
    /// What a busy core does beside another, over what it does alone.
    pub core_share: f64,
}

/// At one length: lane, batch, mixing, lending lane, lent batch, hand-over and core share.
type Sample = [f64; 7];

impl Terms {
    /// Takes about two seconds.
    pub fn measure(direction: Direction) -> Result<Self> {
        let has_two_cores = cpus().len() > 1;
        let [short, long] =
            LENGTHS.map(|len| sample(Workload::new(direction, &[len]), has_two_cores));
        let (short, long) = (short?, long?);
        let line = |term: usize| Line::through([short[term], long[term]]);
        Ok(Self {
            direction,
            lane: line(0),
            batch: line(1),
            mixing: line(2),
            has_two_cores,
            lending_lane: line(3),
            lent_batch: line(4),
            // Only headers change cores. With long packets, noise would hide that.
            hand_over: Line::through([short[5]; 2]),
            core_share: long[6].min(1.0),
        })
    }
}

/// The rigs take turns, so that a slow spell of the machine bends no difference.
fn sample(workload: Workload, has_two_cores: bool) -> Result<Sample> {
    let mixed = workload.clone().with_tunnels(TUNNELS);
    let mut staged = Rig::new(Threads::pipeline(1, 1), workload.clone())?;
    let mut alone = Rig::new(Threads::SINGLE, workload)?;
    let mut mixing = Rig::new(Threads::SINGLE, mixed.clone())?;
    // The same packets on two cores: without any hand-over, and with one for about every other.
    let pair = || {
        anyhow::Ok([
            Rig::new(Threads::rss(2), mixed.clone())?,
            Rig::new(Threads::inline(2), mixed.clone())?,
        ])
    };
    let mut pair = has_two_cores.then(pair).transpose()?;

    let both = |outcome: Outcome| outcome.busy_ns(0) + outcome.busy_ns(1);
    let mut samples = Vec::new();
    for _ in 0..ROUNDS {
        let (whole, batch) = (1e3 / alone.burst()?.mpps(), staged.stages()?.batch);
        let mixed = 1e3 / mixing.burst()?.mpps();
        let mut sample = [
            whole - batch,
            batch,
            mixed - whole,
            whole - batch,
            batch,
            0.0,
            1.0,
        ];
        if let Some([apart, handing]) = &mut pair {
            let (lent, apart) = (staged.burst()?, both(apart.burst()?));
            let hand_over = 2.0 * (both(handing.burst()?) - mixed);
            sample[3..].copy_from_slice(&[
                lent.busy_ns(0),
                lent.busy_ns(1),
                hand_over,
                mixed / apart,
            ]);
        }
        samples.push(sample);
    }
    let term = |term: usize| median(samples.iter().map(|it| it[term]).collect()).max(0.0);
    Ok(std::array::from_fn(term))
}
