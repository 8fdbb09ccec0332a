//! Measures the rate against size, flows, offered load, direction and design.

use anyhow::Result;
use tightwire_benches::Quartiles;
use tightwire_tests::machine;

use super::rates::{Floods, LARGE, MAX_LOSS, SMALL, decrypting, mpps, of_size, with_flows};
use super::{Rounds, contenders, designs};
use crate::network::contender::Scenario;
use crate::network::load::{FloodResult, FloodSpec, Size};
use crate::network::rig::{COALESCING_FROM, Rig};
use crate::report::{Axis, Basis, Study, X};

const FLOWS: [u16; 4] = [1, 16, 128, 1024];
/// The offered loads, in thousands of packets a second. A trial skips those that its sender cannot
/// reach.
const LOADS: [u32; 16] = [
    0, 50, 100, 150, 200, 300, 400, 500, 600, 800, 1000, 2000, 4000, 8000, 12_000, 14_880,
];
/// A measurement counts only if the sender offered at least this share of its pace.
const ON_PACE: f64 = 0.95;

pub fn run(study: &mut Study, rig: &mut Rig, rounds: usize, sizes: &[u16]) -> Result<()> {
    let frame = |&size: &u16| (X::from(usize::from(size)), of_size(Size::Frame(size)));
    let mut sizes: Vec<_> = sizes.iter().map(frame).collect();
    sizes.push(("IMIX".into(), of_size(Size::Imix)));
    sizes.retain(|(_, spec)| spec.size.fits(rig.mtu));
    let flows = FLOWS.map(|flows| (X::from(usize::from(flows)), with_flows(flows)));
    let loads = LOADS.map(|thousands| {
        let pace = Some(thousands * 1000);
        (
            X::from(f64::from(thousands) / 1e3),
            FloodSpec { pace, ..SMALL },
        )
    });
    let decrypted = [SMALL, LARGE].map(|spec| (X::from(spec.size.to_string()), decrypting(spec)));

    let variants = (contenders(rig), Scenario::OneCore);
    let rounds = Rounds::run("Sweeps", rig, variants, rounds, |trial| {
        let mut floods = Floods::default();
        floods.run(trial, flows.iter().chain(&sizes).map(|point| point.1))?;
        let max = floods.get(SMALL).map_or(0.0, |unpaced| unpaced.offered);
        let can_offer = |spec: &FloodSpec| spec.pace.is_some_and(|pace| f64::from(pace) < max);
        floods.run(trial, loads.iter().map(|point| point.1).filter(can_offer))?;
        floods.run(trial, decrypted.iter().map(|point| point.1))?;
        Ok(floods)
    })?;

    let size = Axis::Log("Frame, bytes");
    let (by_flows, by_frame) = (Axis::Log("Flows"), Axis::Names("Frame"));
    let unpaced = [
        ("size", "One core by size", size, &sizes[..]),
        ("flows", "One core by flows, at 64 B", by_flows, &flows),
        ("decrypt", "One core, decrypting", by_frame, &decrypted),
    ];
    for (name, title, axis, points) in unpaced {
        let mut table = rounds.table(name, title, axis, "Mpps");
        rounds.fill(&mut table, points, mpps);
        rounds.note_limits(&mut table, points);
        study.publish(&table)?;
    }
    let mut table = rounds.table("size-bits", "One core by size", size, "Gbit/s");
    rounds.fill(&mut table, &sizes, |spec, result| {
        Some(result.delivered * spec.size.mean_frame_length() * 8.0 / 1e9)
    });
    study.publish(&table)?;
    publish_loads(study, &rounds, &loads)
}

fn publish_loads(
    study: &mut Study,
    rounds: &Rounds<Floods>,
    loads: &[(X, FloodSpec)],
) -> Result<()> {
    let axis = Axis::Linear("Offered, Mpps");
    let is_on_pace = |spec: FloodSpec, result: &FloodResult| {
        result.offered >= ON_PACE * f64::from(spec.pace.unwrap_or(0))
    };

    let mut table = rounds.table("load", "One core by offered load, at 64 B", axis, "Mpps");
    rounds.fill(&mut table, loads, |spec, it| {
        mpps(spec, it).filter(|_| is_on_pace(spec, it))
    });
    table.note("A line ends where the sender cannot offer more to that gateway.");
    study.publish(&table)?;

    let mut table = rounds.table("loss", "Loss by offered load, at 64 B", axis, "%");
    rounds.fill(&mut table, loads, |spec, it| {
        is_on_pace(spec, it).then_some(it.lost * 100.0)
    });
    study.publish(&table)?;

    for percentile in [50, 99] {
        let name = format!("latency-{percentile}");
        let title = format!("Latency through one gateway, {percentile}th percentile");
        let mut table = rounds.table(&name, &title, axis, "µs").logarithmic();
        rounds.fill(&mut table, loads, |spec, it| {
            let is_valid = is_on_pace(spec, it) && it.lost < MAX_LOSS && !it.latencies.is_empty();
            is_valid.then(|| Quartiles::quantile(&it.latencies, f64::from(percentile) / 100.0))
        });
        table.note(format!(
            "One way, for a probe each millisecond among 64 B frames, while under {}% is lost.",
            MAX_LOSS * 100.0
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
    .map(|(name, spec)| (X::from(name), spec));
    let specs = points.each_ref().map(|point| point.1);
    let variants = (designs().collect(), Scenario::SpareCores);
    let rounds = Rounds::run("Designs", rig, variants, rounds, |trial| {
        Floods::of(trial, &specs)
    })?;

    let axis = Axis::Names("Work");
    let mut table = rounds.table("designs", "Each design, one flow", axis, "Mpps");
    rounds.fill(&mut table, &points, mpps);
    let spare = machine::cpus()?.len() - 1;
    table.note(format!("The gateway has every CPU but the first: {spare}."));
    rounds.note_limits(&mut table, &points);
    study.publish(&table)
}
