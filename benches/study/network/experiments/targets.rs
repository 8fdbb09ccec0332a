//! Measures the one-core rates that have targets, in many short rounds.

use anyhow::Result;
use tightwire_benches::Quartiles;

use super::rates::{Floods, LARGE, SMALL, mpps, with_flows};
use super::{Rounds, contenders};
use crate::network::contender::{Contender, SCRAPES_A_SECOND, Scenario, Variant};
use crate::network::load::FloodSpec;
use crate::network::rig::Rig;
use crate::report::{Axis, Basis, Goal, Study, VethRate, X};

/// Each flood, with its minimum ratios to the floor and to the best competitor.
const GOALS: [(FloodSpec, f64, f64); 2] = [(SMALL, 0.9, 2.5), (LARGE, 0.8, 2.0)];
const MANY_FLOWS: u16 = 1024;
const MANY_FLOWS_GOAL: f64 = 0.95;
const SCRAPED_GOAL: f64 = 0.95;
const TIGHTWIRE: Variant = Variant::Standard(Contender::Tightwire);

pub fn run(study: &mut Study, rig: &mut Rig, rounds: usize) -> Result<()> {
    let many = with_flows(MANY_FLOWS);
    let mut variants = contenders(rig);
    if let Some(index) = variants.iter().position(|&it| it == TIGHTWIRE) {
        variants.insert(index + 1, Variant::Scraped);
    }
    let variants = (variants, Scenario::OneCore);
    let rounds = Rounds::run("One core", rig, variants, rounds, |trial| {
        match trial.variant {
            TIGHTWIRE => Floods::of(trial, &[LARGE, SMALL, many]),
            _ => Floods::of(trial, &[LARGE, SMALL]),
        }
    })?;

    let points = [SMALL, LARGE].map(|spec| (X::from(spec.size.to_string()), spec));
    let axis = Axis::Names("Frame");
    let mut table = rounds.table("one-core", "One core, encrypting", axis, "Mpps");
    rounds.fill(&mut table, &points, mpps);
    rounds.note_limits(&mut table, &points);
    rounds.note_kernel(&mut table);
    study.publish(&table)?;

    let basis = rounds.basis;
    let mut add_target = |measure, min, ratio| {
        study.add_target(basis, measure, Goal::AtLeast(min), ratio);
    };
    // If the sender was the limit, the ratio says little about the gateways.
    let caveat = |spec, other| {
        let is_limited = |variant| rounds.keeps_up(variant, spec);
        match is_limited(TIGHTWIRE) || is_limited(Variant::Standard(other)) {
            true => "; limited by the sender",
            false => "",
        }
    };
    for (spec, of_floor, of_best) in GOALS {
        let rate = |floods: &Floods| floods.delivered(spec);
        let size = spec.size;
        let [scraped, alone] = [Variant::Scraped, TIGHTWIRE].map(|it| rounds.values(it, rate));
        if !alone.is_empty() {
            let measure =
                format!("one core at {size}, scraped {SCRAPES_A_SECOND} times a second over not");
            let ratio = Quartiles::of_ratios(&scraped, &alone);
            add_target(measure, SCRAPED_GOAL, ratio);
        }
        let floor = (Contender::Floor, "the AF_XDP floor".into(), of_floor);
        let best = rounds.best_competitor(rate);
        let best = best.map(|it| (it, format!("the best competitor ({it})"), of_best));
        for (other, name, min) in [floor].into_iter().chain(best) {
            if let Some(ratio) = rounds.ratio(other, rate) {
                let measure = format!("one core at {size}, over {name}{}", caveat(spec, other));
                add_target(measure, min, ratio);
            }
        }
    }
    let over_one = |floods: &Floods| Some(floods.delivered(many)? / floods.delivered(SMALL)?);
    if let Some(ratio) = rounds.quartiles(TIGHTWIRE, over_one) {
        let caveat = caveat(many, Contender::Tightwire);
        let measure = format!("{MANY_FLOWS} flows over one, at 64 B{caveat}");
        add_target(measure, MANY_FLOWS_GOAL, ratio);
    }
    if basis == Basis::OnVeth {
        let rates = [SMALL, LARGE].map(|spec| veth_rate(&rounds, spec));
        study.veth_rates = rates.into_iter().flatten().collect();
    }
    Ok(())
}

fn veth_rate(rounds: &Rounds<Floods>, spec: FloodSpec) -> Option<VethRate> {
    let delivered = |variant| rounds.quartiles(variant, |it| it.delivered(spec));
    Some(VethRate {
        frame_length: spec.size.mean_frame_length() as usize,
        tightwire: delivered(TIGHTWIRE)?,
        floor: delivered(Variant::Standard(Contender::Floor))?,
    })
}
