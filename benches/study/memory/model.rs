//! Checks the cost model against measurements that it was not fitted to, and predicts the rates on
//! more cores.

use anyhow::Result;
use tightwire_benches::Quartiles;
use tightwire_dataplane::Threads;
use tightwire_io::xdp::timing::time_program;
use tightwire_meter::{
    Design, Direction, Rig, Terms, Workload, XDP_PROGRAM_NS, ZERO_COPY_DRIVER_NS, median,
};
use tightwire_packet::ethernet;

use super::{CURVE_ROUNDS, max_cores};
use crate::report::{Axis, Basis, Goal, Study};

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
        .filter(|it| it.1.lanes + it.1.workers <= max_cores())
    {
        for len in [48, 1420] {
            let flows = if design == Design::Rss { 1024 } else { 1 };
            let workload = Workload::new(direction, &[len]).with_tunnels(tunnels);
            let rig = Rig::new(threads, workload.with_flows(flows))?;
            let cores = threads.lanes + threads.workers;
            cases.push((design, cores, len, rig, Vec::new()));
        }
    }
    // The model's terms are measured again in each round, because the machine's speed varies.
    let mut all_terms = Vec::new();
    for _ in 0..CURVE_ROUNDS {
        let terms = Terms::measure(direction)?;
        for (design, cores, len, rig, ratios) in &mut cases {
            let rates = (0..CURVE_ROUNDS).map(|_| Ok(rig.burst()?.mpps()));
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
        study.add_target(Basis::InMemory, measure, GOAL, Quartiles::of(ratios));
    }
    let cost = |terms: &Terms| terms.lane.at(576) + terms.batch.at(576);
    all_terms.sort_by(|a, b| cost(a).total_cmp(&cost(b)));
    let terms = all_terms[CURVE_ROUNDS / 2];
    if direction == Direction::Encrypt {
        compare_on_veth(study, &terms);
    }
    draw(study, &terms)
}

/// The floor's time per packet stands for the driver's cost. The XDP program is left out, because
/// on veth it runs on the sender's core.
fn compare_on_veth(study: &mut Study, terms: &Terms) {
    for rate in study.veth_rates.clone() {
        let (frame, driver_ns) = (rate.frame_length, 1e9 / rate.floor.median);
        let len = frame - ethernet::HEADER_LEN;
        let Some(predicted) = terms.predict(Design::Single, len, 1, driver_ns) else {
            continue;
        };
        let ratio = Quartiles {
            lower: 1.0 / rate.tightwire.upper,
            median: 1.0 / rate.tightwire.median,
            upper: 1.0 / rate.tightwire.lower,
        };
        let (ratio, basis) = (ratio.times(predicted.mpps * 1e6), Basis::OnVeth);
        let measure = format!("encrypt {frame} B frames: model over measurement");
        study.add_target(basis, measure, GOAL, ratio);
    }
}

fn draw(study: &mut Study, terms: &Terms) -> Result<()> {
    let direction = terms.direction;
    // This part of the study also runs without the privileges for XDP.
    let xdp_ns = time_program().unwrap_or(XDP_PROGRAM_NS);
    let driver_ns = ZERO_COPY_DRIVER_NS + xdp_ns[direction as usize];
    if let Some(predicted) = terms.predict(Design::PipelineWithIrqCore, 48, 4, driver_ns) {
        let measure = format!("{direction} 48 B: Mpps of one tunnel on four cores, one for IRQs");
        let mpps = predicted.mpps.into();
        study.add_target(Basis::Predicted, measure, Goal::AtLeast(12.0), mpps);
    }
    for len in [48, 1420] {
        let title = format!("Rate to {direction} {len} B behind a zero-copy NIC");
        let name = format!("predicted-{direction}-{len}");
        let mut table = Basis::Predicted
            .table(&name, &title, Axis::Log("cores"), "Mpps")
            .logarithmic();
        for (design, cores) in Design::ALL
            .into_iter()
            .flat_map(|it| [1, 2, 4, 8, 16].map(|n| (it, n)))
        {
            if let Some(predicted) = terms.predict(design, len, cores, driver_ns) {
                let (threading, traffic) = design.names();
                table.add(format!("{threading}, {traffic}"), cores, predicted.mpps);
            }
        }
        table.note(format!(
            "With {driver_ns} ns a packet for the driver and the XDP program."
        ));
        study.publish(&table)?;
    }
    Ok(())
}
