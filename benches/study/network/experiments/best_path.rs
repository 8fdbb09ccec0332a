//! Whether the path that `xdp = "auto"` chooses on wires costs packets a second.

use std::time::Duration;

use anyhow::Result;

use super::Rounds;
use super::rates::{Floods, LARGE, SMALL, mpps};
use crate::frame::{Axis, Goal, Quartiles, Study, Target, X};
use crate::network::contender::{Contender, Entrant, Setting};
use crate::network::rig::{Rig, USUAL_MTU};

const ENTRANTS: [Entrant; 2] = [Entrant::BestPath, Entrant::Usual(Contender::Tightwire)];

pub fn run(study: &mut Study, duration: Duration, rounds: usize) -> Result<()> {
    let mut rig = Rig::on_wires(&[Contender::Tightwire], duration, USUAL_MTU)?;
    let (entrants, jobs) = ((ENTRANTS.into(), Setting::OneCore), [SMALL, LARGE]);
    let rounds = Rounds::run("Best path", &mut rig, entrants, rounds, |turn| {
        Floods::of(turn, &jobs)
    })?;

    let points = jobs.map(|job| (X::from(job.size.to_string()), job));
    let title = "One core, encrypting, on wires";
    let mut table = rounds.table("best-path", title, Axis::Names("Frame"), "Mpps");
    rounds.fill(&mut table, &points, mpps);
    rounds.note_limits(&mut table, &points);
    study.publish(&table)?;
    for job in jobs {
        let [auto, copy] = ENTRANTS.map(|it| rounds.values(it, |floods| floods.delivered(job)));
        study.judge(Target {
            measure: format!("one core at {} on wires, xdp auto over copy", job.size),
            goal: Goal::AtLeast(1.0),
            ratio: Quartiles::of_ratios(&auto, &copy),
            basis: rounds.basis,
        });
    }
    rig.finish()
}
