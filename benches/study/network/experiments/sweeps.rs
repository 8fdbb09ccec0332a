//! Rate against size, flows, offered load, direction and design.

use anyhow::Result;
use tightwire_tests::machine;

use super::rates::{Floods, KEEPING_UP, LARGE, SMALL, decrypting, mpps, of_size, with_flows};
use super::{Rounds, contenders, designs};
use crate::frame::{Axis, Basis, Quartiles, Study, X};
use crate::network::contender::Setting;
use crate::network::load::{Job, Outcome, Size};
use crate::network::rig::{COALESCING_FROM, Rig};

const FLOWS: [u16; 4] = [1, 16, 128, 1024];
/// In thousands of packets a second. A turn goes as far as its sender can.
const LOADS: [u32; 16] = [
    0, 50, 100, 150, 200, 300, 400, 500, 600, 800, 1000, 2000, 4000, 8000, 12_000, 14_880,
];
/// A sender that offers less than this share of its pace has not kept it.
const ON_PACE: f64 = 0.95;

pub fn run(study: &mut Study, rig: &mut Rig, rounds: usize, sizes: &[u16]) -> Result<()> {
    let frame = |&size: &u16| (X::from(usize::from(size)), of_size(Size::Frame(size)));
    let mut sizes: Vec<_> = sizes.iter().map(frame).collect();
    sizes.push(("IMIX".into(), of_size(Size::Imix)));
    sizes.retain(|(_, job)| job.size.fits(rig.mtu));
    let flows = FLOWS.map(|flows| (X::from(usize::from(flows)), with_flows(flows)));
    let loads = LOADS.map(|thousands| {
        let pace = Some(thousands * 1000);
        (X::from(f64::from(thousands) / 1e3), Job { pace, ..SMALL })
    });
    let opened = [SMALL, LARGE].map(|job| (X::from(job.size.to_string()), decrypting(job)));

    let entrants = (contenders(rig), Setting::OneCore);
    let rounds = Rounds::run("Sweeps", rig, entrants, rounds, |turn| {
        let mut floods = Floods::default();
        floods.run(turn, flows.iter().chain(&sizes).map(|point| point.1))?;
        let most = floods.get(SMALL).map_or(0.0, |flat_out| flat_out.offered);
        let can_offer = |job: &Job| job.pace.is_some_and(|pace| f64::from(pace) < most);
        floods.run(turn, loads.iter().map(|point| point.1).filter(can_offer))?;
        floods.run(turn, opened.iter().map(|point| point.1))?;
        Ok(floods)
    })?;

    let size = Axis::Log("Frame, bytes");
    let flat_out = [
        ("size", "One core by size", size, &sizes[..]),
        (
            "flows",
            "One core by flows, at 64 B",
            Axis::Log("Flows"),
            &flows,
        ),
        (
            "decrypt",
            "One core, decrypting",
            Axis::Names("Frame"),
            &opened,
        ),
    ];
    for (name, title, axis, points) in flat_out {
        let mut table = rounds.table(name, title, axis, "Mpps");
        rounds.fill(&mut table, points, mpps);
        rounds.note_limits(&mut table, points);
        study.publish(&table)?;
    }
    let mut table = rounds.table("size-bits", "One core by size", size, "Gbit/s");
    rounds.fill(&mut table, &sizes, |job, outcome| {
        Some(outcome.delivered * job.size.mean_frame_length() * 8.0 / 1e9)
    });
    study.publish(&table)?;
    publish_loads(study, &rounds, &loads)
}

fn publish_loads(study: &mut Study, rounds: &Rounds<Floods>, loads: &[(X, Job)]) -> Result<()> {
    let axis = Axis::Linear("Offered, Mpps");
    let is_on_pace =
        |job: Job, outcome: &Outcome| outcome.offered >= ON_PACE * f64::from(job.pace.unwrap_or(0));

    let mut table = rounds.table("load", "One core by offered load, at 64 B", axis, "Mpps");
    rounds.fill(&mut table, loads, |job, it| {
        mpps(job, it).filter(|_| is_on_pace(job, it))
    });
    table.note("A line ends where the sender cannot offer more to that gateway.");
    study.publish(&table)?;

    let mut table = rounds.table("loss", "Loss by offered load, at 64 B", axis, "%");
    rounds.fill(&mut table, loads, |job, it| {
        is_on_pace(job, it).then_some(it.lost * 100.0)
    });
    study.publish(&table)?;

    for percentile in [50, 99] {
        let name = format!("latency-{percentile}");
        let title = format!("Latency through one gateway, {percentile}th percentile");
        let mut table = rounds.table(&name, &title, axis, "µs").logarithmic();
        rounds.fill(&mut table, loads, |job, it| {
            let counts = is_on_pace(job, it) && it.lost < KEEPING_UP && !it.latencies.is_empty();
            counts.then(|| Quartiles::quantile(&it.latencies, f64::from(percentile) / 100.0))
        });
        table.note(format!(
            "One way, for a probe each millisecond among 64 B frames, while under {}% is lost.",
            KEEPING_UP * 100.0
        ));
        if rounds.basis == Basis::OnVeth {
            let from = f64::from(COALESCING_FROM) / 1e6;
            table.note(format!(
                "From {from} Mpps on, it includes veth's wait for its timer."
            ));
        }
        study.publish(&table)?;
    }
    Ok(())
}

pub fn run_designs(study: &mut Study, rig: &mut Rig, rounds: usize) -> Result<()> {
    let points = [
        ("encrypt 64 B", SMALL),
        ("encrypt 1434 B", LARGE),
        ("decrypt 64 B", decrypting(SMALL)),
        ("decrypt 1434 B", decrypting(LARGE)),
    ]
    .map(|(name, job)| (X::from(name), job));
    let jobs = points.each_ref().map(|point| point.1);
    let entrants = (designs().collect(), Setting::SpareCores);
    let rounds = Rounds::run("Designs", rig, entrants, rounds, |turn| {
        Floods::of(turn, &jobs)
    })?;

    let mut table = rounds.table(
        "designs",
        "Each design, one flow",
        Axis::Names("Work"),
        "Mpps",
    );
    rounds.fill(&mut table, &points, mpps);
    let spare = machine::cpus()?.len() - 1;
    table.note(format!("The gateway has every CPU but the first: {spare}."));
    rounds.note_limits(&mut table, &points);
    study.publish(&table)
}
