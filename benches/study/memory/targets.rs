//! The ratios that the engine is held to.

use anyhow::Result;
use tightwire_dataplane::Threads;
use tightwire_meter::{Direction, Outcome, Payloads, Rig, Workload};

use super::{FEW_ROUNDS, ROUNDS, most_cores, race, rates};
use crate::frame::{Axis, Basis, Goal, Quartiles, Study, Table, Target};

pub fn judge(study: &mut Study, measure: String, goal: Goal, ratio: Quartiles) {
    study.judge(Target {
        measure,
        goal,
        ratio,
        basis: Basis::InMemory,
    });
}

/// The first's rate over the second's.
fn ratio(cases: [(Threads, Workload); 2]) -> Result<Quartiles> {
    let outcomes = race(cases, ROUNDS)?;
    Ok(Quartiles::of_ratios(
        &rates(&outcomes[0]),
        &rates(&outcomes[1]),
    ))
}

/// `compare` gets a burst, and bare seal's nanoseconds a packet right after it.
fn against_bare_seal(
    threads: Threads,
    workload: Workload,
    compare: fn(Outcome, f64) -> f64,
) -> Result<Quartiles> {
    let mut payloads = Payloads::new(&workload.lengths);
    let mut rig = Rig::new(threads, workload)?;
    let ratios = (0..ROUNDS).map(|_| Ok(compare(rig.burst()?, payloads.bare_seal())));
    Ok(Quartiles::of(ratios.collect::<Result<Vec<_>>>()?))
}

pub fn one_core(study: &mut Study, direction: Direction) -> Result<()> {
    for (len, goal) in [(48, 3.5), (1420, 2.2)] {
        let (one, name) = (
            Workload::new(direction, &[len]),
            format!("{direction} {len} B"),
        );
        let speed_up =
            against_bare_seal(Threads::SINGLE, one.clone(), |it, ns| it.mpps() * ns / 1e3)?;
        judge(
            study,
            format!("{name}: one core over bare seal"),
            Goal::AtLeast(goal),
            speed_up,
        );
        for (measure, goal, workload) in [
            (
                "10,000 peers over one",
                0.5,
                one.clone().with_peers(10_000, 100_000),
            ),
            ("1024 flows over one", 0.95, one.clone().with_flows(1024)),
        ] {
            let share = ratio([workload, one.clone()].map(|it| (Threads::SINGLE, it)))?;
            judge(
                study,
                format!("{name}: {measure}"),
                Goal::AtLeast(goal),
                share,
            );
        }
    }
    Ok(())
}

pub fn two_cores(study: &mut Study, direction: Direction) -> Result<()> {
    if most_cores() < 2 {
        return Ok(());
    }
    for (tunnels, goal) in [(1, 1.6), (32, 1.8)] {
        let workload = Workload::new(direction, &[1420]).with_tunnels(tunnels);
        let speed_up = ratio([2, 1].map(|lanes| (Threads::auto(lanes), workload.clone())))?;
        let measure = format!("{direction} 1420 B: auto, two cores over one, tunnels: {tunnels}");
        judge(study, measure, Goal::AtLeast(goal), speed_up);
    }
    let (pipeline, short) = (Threads::pipeline(1, 1), Workload::new(direction, &[48]));
    let share = against_bare_seal(pipeline, short, |burst, ns| burst.busy_ns(0) / ns)?;
    let measure = format!("{direction} 48 B: a pipeline's lane over bare seal's time");
    judge(study, measure, Goal::AtMost(0.2), share);
    Ok(())
}

pub fn designs(study: &mut Study, direction: Direction) -> Result<()> {
    let designs = super::designs(most_cores());
    for len in [48, 1420] {
        let one = Workload::new(direction, &[len]);
        let skewed = Workload {
            heavy_share: 0.8,
            ..one.clone().with_tunnels(32)
        };
        let workloads = [
            ("one flow", one.clone()),
            ("1024 flows", one.clone().with_flows(1024)),
            ("32 tunnels", one.with_tunnels(32)),
            ("one heavy of 32", skewed),
        ];
        let name = format!("memory-designs-{direction}-{len}");
        let title = format!("Designs on {} cores, to {direction} {len} B", most_cores());
        let mut table = Table::new(&name, &title, Axis::Names("workload"), "Mpps");
        for (name, workload) in workloads {
            let cases = designs.iter().map(|&(_, it)| (it, workload.clone()));
            let all: Vec<_> = race(cases, 2 * FEW_ROUNDS)?
                .iter()
                .map(|it| rates(it))
                .collect();
            for ((design, _), rates) in designs.iter().zip(&all) {
                table.add(design, name, Quartiles::of(rates.clone()), Basis::InMemory);
            }
            let (auto, fixed) = all.split_last().expect("there is a design");
            let ratios = fixed.iter().map(|it| Quartiles::of_ratios(auto, it));
            if let Some(least) = ratios.min_by(|a, b| a.median.total_cmp(&b.median)) {
                let measure = format!("{direction} {len} B: auto over the best design, {name}");
                judge(study, measure, Goal::AtLeast(0.9), least);
            }
        }
        study.publish(&table)?;
    }
    Ok(())
}
