//! Measures the rate of each design against one property of the traffic or of the machine.

use anyhow::Result;
use tightwire_benches::Quartiles;
use tightwire_dataplane::Threads;
use tightwire_meter::{Direction, IMIX, Payloads, Rig, Workload, clock_rate};
use tightwire_packet::ethernet;

use super::{CURVE_ROUNDS, TARGET_ROUNDS, compare_bursts, designs, max_cores, rates};
use crate::report::{Axis, Basis, Study, X};

fn sweep(
    study: &mut Study,
    (name, traffic): (&str, &str),
    axis: Axis,
    points: Vec<(X, Workload)>,
) -> Result<()> {
    let (direction, cores) = (points[0].1.direction, max_cores());
    let title = format!("Rate to {direction} {traffic} on {cores} cores, against {name}");
    let name = format!("memory-{name}-{direction}");
    let mut table = Basis::InMemory.table(&name, &title, axis, "Mpps");
    for (x, workload) in points {
        let designs = designs(cores);
        let cases = designs.iter().map(|it| (it.1, workload.clone()));
        for ((design, _), outcomes) in designs.iter().zip(compare_bursts(cases, CURVE_ROUNDS)?) {
            table.add(design, x.clone(), Quartiles::of(rates(&outcomes)));
        }
    }
    study.publish(&table)
}

pub fn sizes(study: &mut Study, direction: Direction) -> Result<()> {
    let workload = |lengths: &[usize]| Workload::new(direction, lengths).with_flows(64);
    let point = |frame: usize| (frame.into(), workload(&[frame - ethernet::HEADER_LEN]));
    let mut points = Vec::from([64, 128, 256, 512, 1024, 1434, 1514].map(point));
    points.push(("IMIX".into(), workload(&IMIX)));
    let axis = Axis::Log("frame, bytes");
    sweep(study, ("size", "64 flows of one tunnel"), axis, points)
}

pub fn flows(study: &mut Study, direction: Direction) -> Result<()> {
    let workload = |flows| Workload::new(direction, &[48]).with_flows(flows);
    let points = [1, 4, 16, 128, 1024].map(|flows: usize| (flows.into(), workload(flows)));
    let axis = Axis::Log("flows");
    sweep(study, ("flows", "48 B in one tunnel"), axis, points.into())
}

pub fn peers(study: &mut Study, direction: Direction) -> Result<()> {
    let workload = |peers| Workload::new(direction, &[48]).with_peers(peers, 10 * peers);
    let points = [1, 10, 100, 1000, 10_000].map(|peers: usize| (peers.into(), workload(peers)));
    let axis = Axis::Log("peers, with ten prefixes each");
    sweep(study, ("peers", "48 B"), axis, points.into())
}

/// The traffic is one tunnel with many flows, because the designs differ most there.
pub fn cores(study: &mut Study, direction: Direction) -> Result<()> {
    let workload = Workload::new(direction, &[1420]).with_flows(1024);
    let table = |name: &str, title: &str, axis, unit| {
        let title = format!("{title}, to {direction} 1420 B in 1024 flows of one tunnel");
        Basis::InMemory.table(&format!("memory-{name}-{direction}"), &title, axis, unit)
    };
    let axis = Axis::Names("cores");
    let mut rate = table("cores", "Rate", axis, "Mpps");
    let mut per_core = table("busy-cores", "Rate for each busy core", axis, "Mpps");
    let mut loads = table("threads", "Load", Axis::Names("thread"), "%");
    let all_cores = max_cores();
    for cores in (1..=all_cores).filter(|&it| it.is_power_of_two() || it == all_cores) {
        let designs = &designs(cores)[usize::from(cores > 1)..];
        let cases = designs.iter().map(|&(_, it)| (it, workload.clone()));
        for ((design, _), bursts) in designs.iter().zip(compare_bursts(cases, CURVE_ROUNDS)?) {
            let x = cores.to_string();
            rate.add(design, &*x, Quartiles::of(rates(&bursts)));
            let busy = bursts
                .iter()
                .map(|it| (0..cores).map(|thread| it.busy_ns(thread)).sum());
            per_core.add(design, &*x, Quartiles::of(busy.map(|ns: f64| 1e3 / ns)));
            for thread in (0..cores).filter(|_| cores == all_cores) {
                let load = bursts
                    .iter()
                    .map(|it| it.busy_ns(thread) * it.mpps() / 10.0);
                loads.add(design, thread.to_string(), Quartiles::of(load));
            }
        }
    }
    [rate, per_core, loads]
        .iter()
        .try_for_each(|it| study.publish(it))
}

pub fn stages(study: &mut Study, direction: Direction) -> Result<()> {
    let name = format!("memory-stages-{direction}");
    let title = format!("Cost to {direction} a packet on one core, by stage");
    let mut table = Basis::InMemory
        .table(&name, &title, Axis::Names("IP packet"), "cycles")
        .logarithmic();
    let ghz = clock_rate();
    for len in [48, 576, 1420] {
        let mut rig = Rig::new(Threads::pipeline(1, 1), Workload::new(direction, &[len]))?;
        let mut payloads = Payloads::new(&[len]);
        let sample = |_| {
            let (stages, cipher) = (rig.stages()?, payloads.batch_cipher(direction));
            Ok([stages.before, cipher, stages.batch - cipher, stages.after])
        };
        let samples: Vec<_> = (0..TARGET_ROUNDS).map(sample).collect::<Result<_>>()?;
        let names = [
            "receive, look up",
            "cipher",
            "rest of the batch",
            "check, transmit",
        ];
        for (stage, name) in names.into_iter().enumerate() {
            let cycles = Quartiles::of(samples.iter().map(|it| it[stage].max(0.1))).times(ghz);
            table.add(name, format!("{len} B"), cycles);
        }
    }
    table.note(format!(
        "At {ghz:.2} GHz. The cipher is timed alone, in the cache. The rest of the batch has \
         its cache misses, and the outer headers."
    ));
    study.publish(&table)
}
