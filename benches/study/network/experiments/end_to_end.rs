//! Round trips, TCP and reordering, with the same contender at both ends and nothing pinned.

use anyhow::Result;

use super::{Rounds, contenders, designs};
use crate::frame::{Axis, Goal, Quartiles, Study, Table, Target};
use crate::network::contender::{Contender, Design, Entrant, Setting};
use crate::network::load::EndToEnd;
use crate::network::rig::Rig;

const AXIS: Axis = Axis::Names("Gateways");
const ORDER_NOTE: &str = "\"Floor, overtaking\" is the floor without kept order: in every other \
                          batch the second half leaves first, as from two independent workers.";

pub fn run(study: &mut Study, rig: &mut Rig, rounds: usize) -> Result<()> {
    let mut entrants = contenders(rig);
    if rig.contenders.contains(&Contender::Tightwire) {
        entrants.extend(designs().filter(|&it| it != Entrant::Tightwire(Design::Auto)));
    }
    let has_floor = rig.contenders.contains(&Contender::Floor);
    if has_floor {
        entrants.push(Entrant::Overtaking);
    }
    let entrants = (entrants, Setting::EndToEnd);
    let rounds = Rounds::run("End to end", rig, entrants, rounds, |turn| {
        turn.end_to_end()
    })?;
    publish_round_trips(study, &rounds)?;

    type Value = fn(&EndToEnd) -> f64;
    let tables: [(_, _, _, Value); 3] = [
        ("tcp", "One TCP connection", "Gbit/s", |it| {
            it.tcp_bits_per_second / 1e9
        }),
        ("retransmitted", "TCP segments sent again", "%", |it| {
            it.retransmitted * 100.0
        }),
        (
            "reordered",
            "Reordering in a UDP flow, flat out",
            "%",
            |it| it.reordered * 100.0,
        ),
    ];
    for (name, title, unit, value) in tables {
        let mut table = rounds.table(name, title, AXIS, unit);
        fill(&mut table, &rounds, &rounds.entrants, "end to end", value);
        if has_floor {
            table.note(ORDER_NOTE);
        }
        study.publish(&table)?;
    }
    Ok(())
}

fn publish_round_trips(study: &mut Study, rounds: &Rounds<EndToEnd>) -> Result<()> {
    let mut entrants = rounds.entrants.clone();
    entrants.retain(|&entrant| entrant != Entrant::Overtaking);
    let mut table = rounds.table("round-trip", "Idle round trip, two gateways", AXIS, "µs");
    for (series, share) in [
        ("median", 0.5),
        ("90th percentile", 0.9),
        ("99th percentile", 0.99),
    ] {
        let time = |it: &EndToEnd| Quartiles::quantile(&it.round_trips, share);
        fill(&mut table, rounds, &entrants, series, time);
    }
    study.publish(&table)?;

    let median = |it: &EndToEnd| Quartiles::quantile(&it.round_trips, 0.5);
    if let Some(peer) = rounds.best_peer(|it| Some(-median(it)))
        && let Some(ratio) = rounds.ratio(peer, |it| Some(median(it)))
    {
        study.judge(Target {
            measure: format!("idle round trip, over the best peer's ({peer})"),
            goal: Goal::AtMost(1.0),
            ratio,
            basis: rounds.basis,
        });
    }
    Ok(())
}

fn fill(
    table: &mut Table,
    rounds: &Rounds<EndToEnd>,
    entrants: &[Entrant],
    series: &str,
    value: impl Fn(&EndToEnd) -> f64,
) {
    for &entrant in entrants {
        let values = rounds.values(entrant, |it| Some(value(it)));
        table.add(
            series,
            entrant.to_string(),
            Quartiles::of(values),
            rounds.basis,
        );
    }
}
