//! One TCP connection through two gateways, on veth that carries super-packets.

use anyhow::Result;

use super::Rounds;
use crate::frame::{Axis, Goal, Spread, Study, Target};
use crate::network::contender::{Contender, Entrant, Setting};
use crate::network::rig::Rig;

pub fn run(study: &mut Study, rig: &mut Rig, rounds: usize) -> Result<()> {
    let mut entrants = super::contenders(rig);
    // It takes no super-packets.
    entrants.retain(|entrant| entrant.contender() != Contender::Floor);
    entrants.insert(0, Entrant::KernelPath);
    let rounds = Rounds::run(
        "Offloads",
        rig,
        (entrants, Setting::EndToEnd),
        rounds,
        |turn| Ok(turn.end_to_end()?.tcp_bits_per_second / 1e9),
    )?;
    let rates = |entrant| rounds.values(entrant, |&rate| Some(rate));
    let title = "One TCP connection, with veth's default offloads";
    let mut table = rounds.table("tcp-offloads", title, Axis::Names("Gateways"), "Gbit/s");
    for &entrant in &rounds.entrants {
        table.add(
            "end to end",
            entrant.to_string(),
            Spread::of(rates(entrant)),
            rounds.basis,
        );
    }
    study.publish(&table)?;

    let theirs = rates(Entrant::Usual(Contender::WireguardGo));
    if !theirs.is_empty() {
        study.judge(Target {
            measure: "TCP with offloads, the kernel path over wireguard-go".into(),
            goal: Goal::AtLeast(2.0),
            ratio: Spread::of_ratios(&rates(Entrant::KernelPath), &theirs),
            basis: rounds.basis,
        });
    }
    Ok(())
}
