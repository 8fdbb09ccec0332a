//! Rate, loss and latency at a given offered load, with receive rings of the real size.

use anyhow::Result;
use tightwire_benches::Quartiles;
use tightwire_dataplane::Threads;
use tightwire_meter::{BURST, Direction, Outcome, Rig, Workload, median};

use super::{CURVE_ROUNDS, TARGET_ROUNDS, designs, max_cores};
use crate::report::{Axis, Basis, Goal, Study};

/// The offered loads, as multiples of each design's own peak rate.
const LOADS: [f64; 6] = [0.1, 0.5, 0.8, 1.0, 1.5, 2.0];

type Metric = fn(&Outcome) -> f64;

pub fn target(study: &mut Study, direction: Direction) -> Result<()> {
    for len in [48, 1420] {
        let mut rig = Rig::new(Threads::SINGLE, Workload::new(direction, &[len]))?;
        let share = |_| {
            let peak = rig.burst()?.mpps();
            let overloaded = rig.paced_burst(2.0 * peak)?;
            Ok(overloaded.steady_mpps.unwrap_or(overloaded.mpps()) / peak)
        };
        let shares: Vec<_> = (0..TARGET_ROUNDS).map(share).collect::<Result<_>>()?;
        let measure = format!("{direction} {len} B: at twice the saturating load over the peak");
        let ratio = Quartiles::of(shares);
        study.add_target(Basis::InMemory, measure, Goal::AtLeast(0.95), ratio);
    }
    Ok(())
}

pub fn curves(study: &mut Study, direction: Direction) -> Result<()> {
    let metrics: [(_, _, _, Metric); 5] = [
        ("load", "Rate", "Mpps", Outcome::mpps),
        ("loss", "Loss", "%", |it| percent(BURST - it.delivered)),
        ("reordering", "Reordered within a flow", "%", |it| {
            percent(it.reordered)
        }),
        ("latency-50", "Median latency", "µs", |it| latency(it, 50)),
        ("latency-99", "99th percentile of latency", "µs", |it| {
            latency(it, 99)
        }),
    ];
    let mut tables = metrics.map(|(name, title, unit, _)| {
        let title = format!("{title}, to {direction} 576 B in 64 flows of one tunnel");
        let axis = Axis::Linear("offered load, over the design's peak");
        Basis::InMemory.table(&format!("memory-{name}-{direction}"), &title, axis, unit)
    });
    tables[1].note(format!(
        "A burst has {BURST} packets, and a ring holds a quarter of them. A longer overload loses more."
    ));
    for (design, threads) in designs(max_cores()) {
        let mut rig = Rig::new(threads, Workload::new(direction, &[576]).with_flows(64))?;
        let peaks = (0..CURVE_ROUNDS).map(|_| Ok(rig.burst()?.mpps()));
        let peak = median(peaks.collect::<Result<_>>()?);
        for load in LOADS {
            let bursts = (0..CURVE_ROUNDS).map(|_| rig.paced_burst(load * peak));
            let bursts: Vec<_> = bursts.collect::<Result<_>>()?;
            for (table, (.., metric)) in tables.iter_mut().zip(metrics) {
                table.add(design, load, Quartiles::of(bursts.iter().map(metric)));
            }
        }
    }
    tables.iter().try_for_each(|table| study.publish(table))
}

fn percent(packets: usize) -> f64 {
    100.0 * packets as f64 / BURST as f64
}

fn latency(outcome: &Outcome, percentile: usize) -> f64 {
    outcome.latencies[outcome.latencies.len() * percentile / 100].as_secs_f64() * 1e6
}
