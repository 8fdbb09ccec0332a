//! The rates that the targets are about, in many short rounds.

use anyhow::Result;

use super::rates::{Floods, LARGE, SMALL, mpps, with_flows};
use super::{Rounds, contenders};
use crate::frame::{Axis, Basis, Goal, Quartiles, Study, Target, VethRate, X};
use crate::network::contender::{Contender, Entrant, SCRAPES_A_SECOND, Setting};
use crate::network::load::Job;
use crate::network::rig::Rig;

/// Each job, with the least ratios to the floor and to the best peer.
const GOALS: [(Job, f64, f64); 2] = [(SMALL, 0.9, 2.5), (LARGE, 0.8, 2.0)];
const MANY_FLOWS: u16 = 1024;
const MANY_FLOWS_GOAL: f64 = 0.95;
const SCRAPED_GOAL: f64 = 0.95;
const TIGHTWIRE: Entrant = Entrant::Usual(Contender::Tightwire);

pub fn run(study: &mut Study, rig: &mut Rig, rounds: usize) -> Result<()> {
    let many = with_flows(MANY_FLOWS);
    let mut entrants = contenders(rig);
    if let Some(place) = entrants.iter().position(|&it| it == TIGHTWIRE) {
        entrants.insert(place + 1, Entrant::Scraped);
    }
    let entrants = (entrants, Setting::OneCore);
    let rounds = Rounds::run("One core", rig, entrants, rounds, |turn| {
        match turn.entrant {
            TIGHTWIRE => Floods::of(turn, &[LARGE, SMALL, many]),
            _ => Floods::of(turn, &[LARGE, SMALL]),
        }
    })?;

    let points = [SMALL, LARGE].map(|job| (X::from(job.size.to_string()), job));
    let mut table = rounds.table(
        "one-core",
        "One core, encrypting",
        Axis::Names("Frame"),
        "Mpps",
    );
    rounds.fill(&mut table, &points, mpps);
    rounds.note_limits(&mut table, &points);
    rounds.note_kernel(&mut table);
    study.publish(&table)?;

    let basis = rounds.basis;
    let mut judge = |measure, least, ratio| {
        study.judge(Target {
            measure,
            goal: Goal::AtLeast(least),
            ratio,
            basis,
        });
    };
    // Such a ratio says less about the gateways than it seems to.
    let caveat = |job, other| {
        let is_limited = |entrant| rounds.keeps_up(entrant, job);
        match is_limited(TIGHTWIRE) || is_limited(Entrant::Usual(other)) {
            true => "; limited by the sender",
            false => "",
        }
    };
    for (job, of_floor, of_peer) in GOALS {
        let rate = |floods: &Floods| floods.delivered(job);
        let size = job.size;
        let [scraped, alone] = [Entrant::Scraped, TIGHTWIRE].map(|it| rounds.values(it, rate));
        if !alone.is_empty() {
            let measure =
                format!("one core at {size}, scraped {SCRAPES_A_SECOND} times a second over not");
            judge(
                measure,
                SCRAPED_GOAL,
                Quartiles::of_ratios(&scraped, &alone),
            );
        }
        if let Some(ratio) = rounds.ratio(Contender::Floor, rate) {
            judge(
                format!(
                    "one core at {size}, over the AF_XDP floor{}",
                    caveat(job, Contender::Floor)
                ),
                of_floor,
                ratio,
            );
        }
        if let Some(peer) = rounds.best_peer(rate)
            && let Some(ratio) = rounds.ratio(peer, rate)
        {
            judge(
                format!(
                    "one core at {size}, over the best peer ({peer}){}",
                    caveat(job, peer)
                ),
                of_peer,
                ratio,
            );
        }
    }
    let over_one = |floods: &Floods| Some(floods.delivered(many)? / floods.delivered(SMALL)?);
    if let Some(ratio) = rounds.spread(TIGHTWIRE, over_one) {
        judge(
            format!(
                "{MANY_FLOWS} flows over one, at 64 B{}",
                caveat(many, Contender::Tightwire)
            ),
            MANY_FLOWS_GOAL,
            ratio,
        );
    }
    if basis == Basis::OnVeth {
        study.veth_rates = [SMALL, LARGE]
            .iter()
            .filter_map(|&job| keep(&rounds, job))
            .collect();
    }
    Ok(())
}

fn keep(rounds: &Rounds<Floods>, job: Job) -> Option<VethRate> {
    let delivered =
        |entrant| -> Option<Quartiles> { rounds.spread(entrant, |it| it.delivered(job)) };
    Some(VethRate {
        frame_length: job.size.mean_frame_length() as usize,
        tightwire: delivered(TIGHTWIRE)?,
        floor: delivered(Entrant::Usual(Contender::Floor))?,
    })
}
