//! The cost model against measurements that it was not fitted to, and beyond this machine.

use anyhow::Result;
use tightwire_dataplane::Threads;
use tightwire_meter::{
    Design, Direction, Rig, Terms, Workload, XDP_PROGRAM_NS, ZERO_COPY_DRIVER_NS, median,
};
use tightwire_packet::ethernet;

use super::targets::judge;
use super::{FEW_ROUNDS, most_cores};
use crate::frame::{Axis, Basis, Goal, Quartiles, Study, Table, Target};

const GOAL: Goal = Goal::Within(0.15);

pub fn compare(study: &mut Study, direction: Direction) -> Result<()> {
    let designs = [
        (Design::Single, Threads::SINGLE, 1),
        (Design::Pipeline, Threads::pipeline(1, 1), 1),
        (Design::Inline, Threads::inline(2), 32),
        (Design::Rss, Threads::rss(2), 1),
        (Design::AutoOneTunnel, Threads::auto(2), 1),
        (Design::AutoManyTunnels, Threads::auto(2), 32),
    ];
    let mut cases = Vec::new();
    for (design, threads, tunnels) in designs
        .into_iter()
        .filter(|it| it.1.lanes + it.1.workers <= most_cores())
    {
        for len in [48, 1420] {
            let flows = if design == Design::Rss { 1024 } else { 1 };
            let workload = Workload::new(direction, &[len]).with_tunnels(tunnels);
            let rig = Rig::new(threads, workload.with_flows(flows))?;
            cases.push((
                design,
                threads.lanes + threads.workers,
                len,
                rig,
                Vec::new(),
            ));
        }
    }
    // Terms and measurements take turns, since the machine's speed varies.
    let mut all_terms = Vec::new();
    for _ in 0..FEW_ROUNDS {
        let terms = Terms::measure(direction)?;
        for (design, cores, len, rig, ratios) in &mut cases {
            let rates = (0..FEW_ROUNDS).map(|_| Ok(rig.burst()?.mpps()));
            let measured = median(rates.collect::<Result<_>>()?);
            let predicted = terms.predict(*design, *len, *cores, 0.0);
            ratios.extend(predicted.map(|it| it.mpps / measured));
        }
        all_terms.push(terms);
    }
    for (design, _, len, _, ratios) in cases {
        let (threading, traffic) = design.names();
        let measure =
            format!("{direction} {len} B: model over measurement, {threading}, {traffic}");
        judge(study, measure, GOAL, Quartiles::of(ratios));
    }
    let cost = |terms: &Terms| terms.lane.at(576) + terms.batch.at(576);
    all_terms.sort_by(|a, b| cost(a).total_cmp(&cost(b)));
    let terms = all_terms[FEW_ROUNDS / 2];
    if direction == Direction::Encrypt {
        compare_on_veth(study, &terms);
    }
    draw(study, &terms)
}

/// The floor's time for a packet stands for the driver's. The XDP program runs on the sender's core.
fn compare_on_veth(study: &mut Study, terms: &Terms) {
    for rate in study.veth_rates.clone() {
        let (len, driver_ns) = (
            rate.frame_length - ethernet::HEADER_LEN,
            1e9 / rate.floor.median,
        );
        let Some(predicted) = terms.predict(Design::Single, len, 1, driver_ns) else {
            continue;
        };
        let Quartiles {
            lower,
            median,
            upper,
        } = rate.tightwire;
        study.judge(Target {
            measure: format!(
                "encrypt {} B frames: model over measurement",
                rate.frame_length
            ),
            goal: GOAL,
            ratio: Quartiles::of(
                [lower, lower, median, upper, upper].map(|it| predicted.mpps * 1e6 / it),
            ),
            basis: Basis::OnVeth,
        });
    }
}

fn draw(study: &mut Study, terms: &Terms) -> Result<()> {
    let direction = terms.direction;
    let driver_ns = ZERO_COPY_DRIVER_NS + XDP_PROGRAM_NS[direction as usize];
    for len in [48, 1420] {
        let title = format!("Rate to {direction} {len} B behind a zero-copy NIC");
        let name = format!("predicted-{direction}-{len}");
        let mut table = Table::new(&name, &title, Axis::Log("cores"), "Mpps").logarithmic();
        for (design, cores) in Design::ALL
            .into_iter()
            .flat_map(|it| [1, 2, 4, 8, 16].map(|n| (it, n)))
        {
            if let Some(predicted) = terms.predict(design, len, cores, driver_ns) {
                let (threading, traffic) = design.names();
                table.add(
                    format!("{threading}, {traffic}"),
                    cores,
                    predicted.mpps,
                    Basis::Predicted,
                );
            }
        }
        table.note(format!(
            "With {driver_ns} ns a packet for the driver and the XDP program."
        ));
        study.publish(&table)?;
    }
    Ok(())
}
