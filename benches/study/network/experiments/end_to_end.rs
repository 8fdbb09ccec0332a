//! Reports round trips, TCP and reordering, with the same contender at both ends and nothing
//! pinned.

use anyhow::Result;
use tightwire_benches::Quartiles;

use super::{Rounds, contenders, designs};
use crate::network::contender::{Contender, Design, Scenario, Variant};
use crate::network::load::EndToEnd;
use crate::network::rig::Rig;
use crate::report::{Axis, Goal, Study, Table};

const AXIS: Axis = Axis::Names("Gateways");
const ORDER_NOTE: &str = "\"Floor, reordering\" is the floor with the halves of every second batch \
                          swapped, as two independent workers would send them.";

pub fn run(study: &mut Study, rig: &mut Rig, rounds: usize) -> Result<()> {
    let mut variants = contenders(rig);
    if rig.contenders.contains(&Contender::Tightwire) {
        variants.extend(designs().filter(|&it| it != Variant::Tightwire(Design::Auto)));
    }
    let has_floor = rig.contenders.contains(&Contender::Floor);
    if has_floor {
        variants.push(Variant::ReorderingFloor);
    }
    let variants = (variants, Scenario::EndToEnd);
    let rounds = Rounds::run("End to end", rig, variants, rounds, |trial| {
        trial.end_to_end()
    })?;
    publish_round_trips(study, &rounds)?;

    type Value = fn(&EndToEnd) -> f64;
    let tables: [(_, _, _, Value); 3] = [
        ("tcp", "One TCP connection", "Gbit/s", |it| {
            it.tcp_bits_per_second / 1e9
        }),
        ("retransmitted", "TCP segments retransmitted", "%", |it| {
            it.retransmitted * 100.0
        }),
        (
            "reordered",
            "Reordering in an unpaced UDP flow",
            "%",
            |it| it.reordered * 100.0,
        ),
    ];
    for (name, title, unit, value) in tables {
        let mut table = rounds.table(name, title, AXIS, unit);
        fill(&mut table, &rounds, &rounds.variants, "end to end", value);
        if has_floor {
            table.note(ORDER_NOTE);
        }
        study.publish(&table)?;
    }
    Ok(())
}

fn publish_round_trips(study: &mut Study, rounds: &Rounds<EndToEnd>) -> Result<()> {
    let mut variants = rounds.variants.clone();
    variants.retain(|&variant| variant != Variant::ReorderingFloor);
    let mut table = rounds.table("round-trip", "Idle round trip, two gateways", AXIS, "µs");
    for (series, share) in [
        ("median", 0.5),
        ("90th percentile", 0.9),
        ("99th percentile", 0.99),
    ] {
        let time = |it: &EndToEnd| Quartiles::quantile(&it.round_trips, share);
        fill(&mut table, rounds, &variants, series, time);
    }
    study.publish(&table)?;

    let median = |it: &EndToEnd| Quartiles::quantile(&it.round_trips, 0.5);
    if let Some(other) = rounds.best_competitor(|it| Some(-median(it)))
        && let Some(ratio) = rounds.ratio(other, |it| Some(median(it)))
    {
        let measure = format!("idle round trip, over the best competitor's ({other})");
        study.add_target(rounds.basis, measure, Goal::AtMost(1.0), ratio);
    }
    Ok(())
}

fn fill(
    table: &mut Table,
    rounds: &Rounds<EndToEnd>,
    variants: &[Variant],
    series: &str,
    value: impl Fn(&EndToEnd) -> f64,
) {
    for &variant in variants {
        let values = rounds.values(variant, |it| Some(value(it)));
        table.add(series, variant.to_string(), Quartiles::of(values));
    }
}
