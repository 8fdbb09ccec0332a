//! The in-memory targets of the data plane.

use anyhow::Result;
use tightwire_benches::Quartiles;
use tightwire_crypto::Backend;
use tightwire_dataplane::Threads;
use tightwire_meter::{Direction, Outcome, Payloads, Rig, Workload};
use tightwire_packet::Transport;

use super::{CURVE_ROUNDS, TARGET_ROUNDS, compare_bursts, max_cores, rates};
use crate::report::{Axis, Basis, Goal, Study};

/// The rate of the first case over the rate of the second.
fn ratio(cases: [(Threads, Workload); 2]) -> Result<Quartiles> {
    let outcomes = compare_bursts(cases, TARGET_ROUNDS)?;
    let [first, second] = [0, 1].map(|case| rates(&outcomes[case]));
    Ok(Quartiles::of_ratios(&first, &second))
}

/// `compare` gets a burst, and the nanoseconds per packet that the bare cipher took right after it.
fn against_bare_seal(
    threads: Threads,
    workload: Workload,
    compare: fn(Outcome, f64) -> f64,
) -> Result<Quartiles> {
    let mut payloads = Payloads::new(&workload.lengths);
    let mut rig = Rig::new(threads, workload)?;
    let ratios = (0..TARGET_ROUNDS).map(|_| Ok(compare(rig.burst()?, payloads.bare_seal())));
    Ok(Quartiles::of(ratios.collect::<Result<Vec<_>>>()?))
}

pub fn one_core(study: &mut Study, direction: Direction) -> Result<()> {
    let goals = match Backend::best() {
        Backend::Avx512 => [(48, 4.3), (1420, 2.7)],
        _ => [(48, 1.8), (1420, 1.05)],
    };
    for (len, goal) in goals {
        let mut add = |measure, goal, ratio| {
            let measure = format!("{direction} {len} B: {measure}");
            study.add_target(Basis::InMemory, measure, Goal::AtLeast(goal), ratio);
        };
        let one = Workload::new(direction, &[len]);
        let speed_up =
            against_bare_seal(Threads::SINGLE, one.clone(), |it, ns| it.mpps() * ns / 1e3)?;
        add("one core over bare seal", goal, speed_up);
        let over_one = |workload| ratio([workload, one.clone()].map(|it| (Threads::SINGLE, it)));
        let many_peers = one.clone().with_peers(10_000, 100_000);
        add("10,000 peers over one", 0.6, over_one(many_peers)?);
        let many_flows = one.clone().with_flows(1024);
        add("1024 flows over one", 0.95, over_one(many_flows)?);
    }
    Ok(())
}

pub fn offloaded_flows(study: &mut Study, direction: Direction) -> Result<()> {
    let name = format!("memory-offload-{direction}");
    let title = format!("One core with masqueraded flows, to {direction}");
    let mut table = Basis::InMemory.table(&name, &title, Axis::Names("packets"), "Mpps");
    for (name, transport) in [("UDP", Transport::Udp), ("TCP", Transport::Tcp)] {
        for len in [48, 1420] {
            let (packets, plain) = (format!("{name}, {len} B"), Workload::new(direction, &[len]));
            let one = plain.clone().masqueraded(transport);
            let cases = [plain, one.clone(), one.with_flows(100_000)];
            let outcomes = compare_bursts(cases.map(|it| (Threads::SINGLE, it)), TARGET_ROUNDS)?;
            let rates = Vec::from_iter(outcomes.iter().map(|it| rates(it)));
            for (series, rates) in ["without rules", "one flow", "100,000 flows"]
                .iter()
                .zip(&rates)
            {
                table.add(series, packets.clone(), Quartiles::of(rates.clone()));
            }
            let measure = format!("{direction} {packets}: 100,000 offloaded flows over one");
            let ratio = Quartiles::of_ratios(&rates[2], &rates[1]);
            study.add_target(Basis::InMemory, measure, Goal::AtLeast(0.6), ratio);
        }
    }
    study.publish(&table)
}

pub fn two_cores(study: &mut Study, direction: Direction) -> Result<()> {
    if max_cores() < 2 {
        return Ok(());
    }
    for (tunnels, goal) in [(1, 1.6), (32, 1.8)] {
        let workload = Workload::new(direction, &[1420]).with_tunnels(tunnels);
        let speed_up = ratio([2, 1].map(|lanes| (Threads::auto(lanes), workload.clone())))?;
        let measure = format!("{direction} 1420 B: auto, two cores over one, tunnels: {tunnels}");
        study.add_target(Basis::InMemory, measure, Goal::AtLeast(goal), speed_up);
    }
    let (pipeline, short) = (Threads::pipeline(1, 1), Workload::new(direction, &[48]));
    let share = against_bare_seal(pipeline, short, |burst, ns| burst.busy_ns(0) / ns)?;
    let measure = format!("{direction} 48 B: a pipeline's lane over bare seal's time");
    study.add_target(Basis::InMemory, measure, Goal::AtMost(0.2), share);
    Ok(())
}

pub fn designs(study: &mut Study, direction: Direction) -> Result<()> {
    let designs = super::designs(max_cores());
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
        let title = format!("Designs on {} cores, to {direction} {len} B", max_cores());
        let mut table = Basis::InMemory.table(&name, &title, Axis::Names("workload"), "Mpps");
        for (name, workload) in workloads {
            let cases = designs.iter().map(|&(_, it)| (it, workload.clone()));
            let all: Vec<_> = compare_bursts(cases, 2 * CURVE_ROUNDS)?
                .iter()
                .map(|it| rates(it))
                .collect();
            for ((design, _), rates) in designs.iter().zip(&all) {
                table.add(design, name, Quartiles::of(rates.clone()));
            }
            let (auto, fixed) = all.split_last().expect("there is a design");
            let ratios = fixed.iter().map(|it| Quartiles::of_ratios(auto, it));
            if let Some(least) = ratios.min_by(|a, b| a.median.total_cmp(&b.median)) {
                let measure = format!("{direction} {len} B: auto over the best design, {name}");
                study.add_target(Basis::InMemory, measure, Goal::AtLeast(0.9), least);
            }
        }
        study.publish(&table)?;
    }
    Ok(())
}
