//! Measures the CPU time and memory of a gateway that has a session and no traffic.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};

use super::footprint::mib;
use crate::network::contender::{Contender, Scenario, Variant};
use crate::network::rig::Rig;
use crate::report::Study;

/// The gateway is not confined here, so it has the threads that it would choose for itself.
pub fn run(study: &mut Study, rig: &mut Rig, duration: Duration) -> Result<()> {
    eprintln!("Watching an idle gateway for {duration:?}");
    let variant = Variant::Standard(Contender::Tightwire);
    let summary = rig.trial(variant, Scenario::EndToEnd, |trial| {
        let gateway = trial.running.tightwire.as_mut();
        let gateway = gateway.context("Tightwire is not running")?;
        let (status, process) = (gateway.status()?, gateway.process());
        let (start, before) = (Instant::now(), cpu_time(process.id())?);
        thread::sleep(duration);
        process.ensure_running()?;
        let used = cpu_time(process.id())?.saturating_sub(before);
        let memory = fs::read_to_string(format!("/proc/{}/status", process.id()))?;
        let port = status.ports.first().context("the gateway has no port")?;
        Ok(format!(
            "{:.2}% of a core over {duration:?} and {:.0} MiB resident, with one peer, \
             threading `{}`, and two ports on the path `{}`",
            100.0 * used.div_duration_f64(start.elapsed()),
            mib(&memory, &["VmRSS:"])?,
            status.threading,
            port.path,
        ))
    })?;
    println!("\nIdle Tightwire: {summary}");
    study.record("Idle Tightwire", summary);
    Ok(())
}

/// Reads the scheduler's own clock, because the ticks in `stat` miss a thread that wakes only
/// briefly.
pub fn cpu_time(process: u32) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for thread in fs::read_dir(format!("/proc/{process}/task"))? {
        let line = fs::read_to_string(thread?.path().join("schedstat"))
            .context("cannot read a thread's schedstat; is CONFIG_SCHED_INFO set?")?;
        total += Duration::from_nanos(line.split(' ').next().unwrap_or_default().parse()?);
    }
    Ok(total)
}
