//! The memory of a gateway with many queues, in its process and in the kernel.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use tightwire_tests::network::{Family, Site, Veth};
use tightwire_tests::{Dataplane, Gateway, Tunnel};

use crate::frame::{Axis, Basis, Quartiles, Study, Table};

/// Each queue of both ports has its lane.
const SHAPES: [(u32, &[&str]); 3] = [
    (1, &["lanes = 1"]),
    (16, &["lanes = 16"]),
    (32, &["lanes = 32"]),
];
/// Linux frees sockets and their frames in the background.
const SETTLING: Duration = Duration::from_millis(1500);
const ROUNDS: usize = 3;

pub fn run(study: &mut Study) -> Result<()> {
    eprintln!("Weighing gateways with many queues");
    let (title, axis) = (
        "Memory in copy mode",
        Axis::Names("Queues of each of two ports"),
    );
    let mut table = Table::new("veth-footprint", title, axis, "MiB");
    for (queues, options) in SHAPES {
        let rounds = (0..ROUNDS).map(|_| weigh(queues, options));
        let rounds: Vec<_> = rounds.collect::<Result<_>>()?;
        for (place, series) in ["process", "kernel"].into_iter().enumerate() {
            let spread = Quartiles::of(rounds.iter().map(|it| it[place]));
            table.add(series, queues.to_string(), spread, Basis::OnVeth);
        }
    }
    table.note("The kernel's share is the rest of what the machine has lost in free memory.");
    study.publish(&table)
}

/// In MiB: the process's own, and the kernel's.
fn weigh(queues: u32, options: &'static [&'static str]) -> Result<[f64; 2]> {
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

    let before = spare_mib()?;
    let gateway = Gateway::start(binary, &near.gateway, &[tunnel], dataplane)?;
    let taken = before - spare_mib()?;
    ensure!(
        gateway.xdp_sockets()?.len() == 2 * queues as usize,
        "a queue has no socket"
    );
    let status = fs::read_to_string(format!("/proc/{}/status", gateway.id()))?;
    let own = mib(&status, &["RssAnon:", "HugetlbPages:"])?;
    Ok([own, taken - own])
}

/// Free, or only a cache of files.
fn spare_mib() -> Result<f64> {
    thread::sleep(SETTLING);
    let page_mib = rustix::param::page_size() as f64 / f64::from(1 << 20);
    // Pages that wait on a CPU's own list do not count as free.
    let zones = fs::read_to_string("/proc/zoneinfo")?;
    let counts = zones
        .lines()
        .filter_map(|line| line.trim().strip_prefix("count:"));
    let listed: f64 = counts.filter_map(|it| it.trim().parse::<f64>().ok()).sum();
    let memory = fs::read_to_string("/proc/meminfo")?;
    Ok(mib(&memory, &["MemFree:", "Buffers:", "Cached:"])? + listed * page_mib)
}

/// The sum of these lines, which are in KiB.
fn mib(text: &str, names: &[&str]) -> Result<f64> {
    let kib = |name: &&str| -> Option<f64> {
        let line = text.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse().ok()
    };
    let sum: Option<f64> = names.iter().map(kib).sum();
    Ok(sum.with_context(|| format!("Linux does not give all of {names:?}"))? / 1024.0)
}
