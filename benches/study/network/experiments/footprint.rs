//! Measures the memory of a gateway with many queues, in its process and in the kernel.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use tightwire_benches::Quartiles;
use tightwire_tests::network::{Family, Site, Veth};
use tightwire_tests::{Dataplane, Gateway, Tunnel, machine};

use crate::report::{Axis, Basis, Study};

/// The number of queues on each port, with a lane for each queue.
const CASES: [(u32, &[&str]); 3] = [
    (1, &["lanes = 1"]),
    (16, &["lanes = 16"]),
    (32, &["lanes = 32"]),
];
/// Linux frees sockets and their frames in the background.
const SETTLING_TIME: Duration = Duration::from_millis(1500);
const ROUNDS: usize = 3;

pub fn run(study: &mut Study) -> Result<()> {
    eprintln!("Measuring the memory of gateways with many queues");
    let title = "Memory in copy mode";
    let axis = Axis::Names("Queues of each of two ports");
    let mut table = Basis::OnVeth.table("veth-footprint", title, axis, "MiB");
    for (queues, options) in CASES {
        let rounds = (0..ROUNDS).map(|_| measure(queues, options));
        let rounds: Vec<_> = rounds.collect::<Result<_>>()?;
        for (index, series) in ["process", "kernel"].into_iter().enumerate() {
            let quartiles = Quartiles::of(rounds.iter().map(|it| it[index]));
            table.add(series, queues.to_string(), quartiles);
        }
    }
    table.note("The kernel's share is the drop in free memory, less the memory of the process.");
    study.publish(&table)
}

/// Returns the process's memory and the kernel's, in MiB.
fn measure(queues: u32, options: &'static [&'static str]) -> Result<[f64; 2]> {
    let veth = Veth {
        queues,
        ..Veth::WIRE
    };
    let (near, far) = (Site::new(0, &veth)?, Site::new(1, &Veth::WIRE)?);
    near.join(&far, &veth)?;
    let (tunnel, _) = Tunnel::pair(&near, &far, Family::V4);
    let dataplane = Dataplane {
        options,
        ..Dataplane::COPY
    };
    let binary = crate::network::binary()?;

    let before = available_mib()?;
    let gateway = Gateway::start(binary, &near.gateway, &[tunnel], dataplane)?;
    let taken = before - available_mib()?;
    ensure!(
        gateway.xdp_sockets()?.len() == 2 * queues as usize,
        "a queue has no socket"
    );
    let own = machine::own_memory(gateway.id())? as f64 / f64::from(1 << 20);
    Ok([own, taken - own])
}

/// The machine's memory that is free or in the page cache.
fn available_mib() -> Result<f64> {
    thread::sleep(SETTLING_TIME);
    let page_mib = rustix::param::page_size() as f64 / f64::from(1 << 20);
    // MemFree leaves out the pages on the per-CPU lists.
    let zones = fs::read_to_string("/proc/zoneinfo")?;
    let counts = zones
        .lines()
        .filter_map(|line| line.trim().strip_prefix("count:"));
    let listed: f64 = counts.filter_map(|it| it.trim().parse::<f64>().ok()).sum();
    let memory = fs::read_to_string("/proc/meminfo")?;
    Ok(mib(&memory, &["MemFree:", "Buffers:", "Cached:"])? + listed * page_mib)
}

/// The sum in MiB of the named lines, which are in KiB.
pub fn mib(text: &str, names: &[&str]) -> Result<f64> {
    let kib = |name: &&str| -> Option<f64> {
        let line = text.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse().ok()
    };
    let sum: Option<f64> = names.iter().map(kib).sum();
    Ok(sum.with_context(|| format!("Linux does not give all of {names:?}"))? / 1024.0)
}
