//! What a gateway costs while it has a session and no traffic.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};

use super::contender::start_tightwire;
use super::rig::{Bench, Rig};

pub struct Idle {
    pub watched: Duration,
    pub cpu_time: Duration,
    pub resident_kib: u64,
    pub threading: String,
}

/// The gateway is not confined here, so it has the threads that it would choose for itself.
pub fn measure(bench: &Bench, duration: Duration) -> Result<Idle> {
    let rig = Rig::new(bench)?;
    let mut gateway = start_tightwire(&rig.near.gateway, rig.tunnel.clone())?;
    rig.connect(b"hello")?;
    let threading = gateway.status()?.threading;
    let process = gateway.process();

    let (start, before) = (Instant::now(), cpu_time(process.id())?);
    thread::sleep(duration);
    process.ensure_running()?;
    Ok(Idle {
        cpu_time: cpu_time(process.id())?.saturating_sub(before),
        watched: start.elapsed(),
        resident_kib: resident_kib(process.id())?,
        threading,
    })
}

/// From the scheduler's own clock: the ticks in `stat` miss a thread that wakes only briefly.
fn cpu_time(process: u32) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for thread in fs::read_dir(format!("/proc/{process}/task"))? {
        let line = fs::read_to_string(thread?.path().join("schedstat"))
            .context("cannot read a thread's schedstat; is CONFIG_SCHED_INFO set?")?;
        total += Duration::from_nanos(first_number(&line).context("schedstat has no run time")?);
    }
    Ok(total)
}

fn resident_kib(process: u32) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    line.and_then(first_number)
        .context("the process has no resident size")
}

fn first_number(text: &str) -> Option<u64> {
    text.split_whitespace().next()?.parse().ok()
}
