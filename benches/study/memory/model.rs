//! The cost model against measurements that it was not fitted to, and beyond this machine.

use anyhow::Result;
use tightwire_engine::Threads;
use tightwire_meter::{Design, Direction, Terms, Workload, XDP_PROGRAM_NS, ZERO_COPY_DRIVER_NS};
use tightwire_packet::ethernet;

use super::targets::judge;
use super::{ROUNDS, most_cores, race};
use crate::frame::{Axis, Basis, Goal, Spread, Study, Table, Target};

const GOAL: Goal = Goal::Within(0.15);

pub fn compare(study: &mut Study, direction: Direction) -> Result<()> {
    let terms = Terms::measure(direction)?;
    let cases = [
        (Design::Single, Threads::SINGLE, 1),
        (Design::AutoOneTunnel, Threads::auto(2), 1),
        (Design::AutoManyTunnels, Threads::auto(2), 32),
    ];
    let cases = cases.iter().filter(|it| it.1.lanes <= most_cores());
    for (&(design, threads, tunnels), len) in cases.flat_map(|it| [(it, 48), (it, 1420)]) {
        let Some(predicted) = terms.predict(design, len, threads.lanes, 0.0) else {
            continue;
        };
        let workload = Workload::new(direction, &[len]).with_tunnels(tunnels);
        let bursts = race([(threads, workload)], ROUNDS)?.remove(0);
        let ratio = Spread::of(bursts.iter().map(|it| predicted.mpps / it.mpps()));
        let (threading, traffic) = design.names();
        let measure =
            format!("{direction} {len} B: model over measurement, {threading}, {traffic}");
        judge(study, measure, GOAL, ratio);
    }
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
        let Spread {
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
            ratio: Spread::of(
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
