//! Handshakes a second on one core, each for another peer and proved by that peer's first packet.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Scene, entrants};
use crate::frame::{Axis, Basis, Goal, Progress, Quartiles, Study, Table, Target};
use crate::network::contender::Contender;

const PEERS: usize = 2000;
/// Enough to keep the gateway busy. wireguard-go demands cookies from 128 on, and Tightwire from 512.
const AT_ONCE: usize = 64;
const LIMIT: Duration = Duration::from_secs(60);

pub fn run(study: &mut Study, contenders: &[Contender], rounds: usize) -> Result<()> {
    let entrants = entrants(contenders);
    let mut progress = Progress::new("Handshakes", rounds * entrants.len());
    let mut rates = vec![Vec::new(); entrants.len()];
    for round in 1..=rounds {
        for (&entrant, rates) in entrants.iter().zip(&mut rates) {
            progress.step(format_args!("round {round} of {rounds}, {entrant}"));
            rates.push(measure(entrant)?);
        }
    }
    drop(progress);

    let (title, axis) = ("Handshakes on one core", Axis::Names("Role"));
    let mut table = Table::new("veth-handshakes", title, axis, "a second");
    for (entrant, rates) in entrants.iter().zip(&rates) {
        let spread = Quartiles::of(rates.iter().copied());
        table.add(entrant, "responder", spread, Basis::OnVeth);
    }
    table.note(format!(
        "{PEERS} peers call from as many addresses, {AT_ONCE} at a time, so neither gateway \
         demands a cookie or limits a source."
    ));
    if let [ours, theirs] = &rates[..] {
        study.judge(Target {
            measure: "handshakes on one core, over wireguard-go".into(),
            goal: Goal::AtLeast(1.5),
            ratio: Quartiles::of_ratios(ours, theirs),
            basis: Basis::OnVeth,
        });
    }
    study.publish(&table)
}

fn measure(entrant: Contender) -> Result<f64> {
    let mut scene = Scene::new()?;
    let mut crowd = scene.crowd(PEERS, false)?;
    let _running = scene.start(entrant)?;
    let attendance = (scene.load()?).enter(|| crowd.call(0..PEERS, AT_ONCE, LIMIT))?;
    ensure!(
        (attendance.arrived, attendance.sent) == (PEERS, 2 * PEERS),
        "with {entrant}, peers had to try again: {attendance:?}"
    );
    Ok(PEERS as f64 / attendance.took.as_secs_f64())
}
