//! Checks that the path which `xdp = "auto"` chooses on veth without offloads is no slower than
//! `"copy"`.

use std::time::Duration;

use anyhow::Result;
use tightwire_benches::Quartiles;

use super::Rounds;
use super::rates::{Floods, LARGE, SMALL, mpps};
use crate::network::contender::{Contender, Scenario, Variant};
use crate::network::rig::{ETHERNET_MTU, Rig};
use crate::report::{Axis, Goal, Study, X};

const VARIANTS: [Variant; 2] = [Variant::BestPath, Variant::Standard(Contender::Tightwire)];

pub fn run(study: &mut Study, duration: Duration, rounds: usize) -> Result<()> {
    let mut rig = Rig::on_wires(&[Contender::Tightwire], duration, ETHERNET_MTU)?;
    let (variants, specs) = ((VARIANTS.into(), Scenario::OneCore), [SMALL, LARGE]);
    let rounds = Rounds::run("Best path", &mut rig, variants, rounds, |trial| {
        Floods::of(trial, &specs)
    })?;

    let points = specs.map(|spec| (X::from(spec.size.to_string()), spec));
    let title = "One core, encrypting, on wires";
    let mut table = rounds.table("best-path", title, Axis::Names("Frame"), "Mpps");
    rounds.fill(&mut table, &points, mpps);
    rounds.note_limits(&mut table, &points);
    study.publish(&table)?;
    for spec in specs {
        let [auto, copy] = VARIANTS.map(|it| rounds.values(it, |floods| floods.delivered(spec)));
        let measure = format!("one core at {} on wires, xdp auto over copy", spec.size);
        let ratio = Quartiles::of_ratios(&auto, &copy);
        study.add_target(rounds.basis, measure, Goal::AtLeast(1.0), ratio);
    }
    rig.finish()
}
