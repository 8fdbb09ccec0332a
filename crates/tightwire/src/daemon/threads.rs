//! How many threads handle packets, and where they run.

use std::io;
use std::num::NonZero;
use std::thread::{self, Builder, JoinHandle};

use rustix::thread::{CpuSet, sched_setaffinity};
use tightwire_config::{Cpus, Dataplane, Threading, limits};
use tightwire_engine::Threads;
use tightwire_linux::Context;

use crate::Failure;

pub struct Layout {
    threading: Threading,
    pub threads: Threads,
    /// The lane's, and then each worker's. Empty if nothing is pinned.
    cpus: Vec<usize>,
}

impl Layout {
    /// Fails if a listed CPU cannot be had.
    pub fn choose(dataplane: &Dataplane) -> Result<Self, Failure> {
        let cpus = match &dataplane.cpus {
            Some(Cpus::Listed(cpus)) => cpus.clone(),
            _ => Vec::new(),
        };
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = count(dataplane, cpus.len(), cores);
        // On another thread, since threads inherit their parent's CPUs.
        thread::scope(|scope| {
            let trial =
                Builder::new().spawn_scoped(scope, || cpus.iter().find(|&&cpu| pin(cpu).is_err()));
            match trial.to("start a thread")?.join() {
                Ok(Some(cpu)) => Err(Failure::new(
                    format_args!("CPU {cpu} is absent, offline or outside this process's cpuset"),
                    "correct `cpus`; `lscpu -e` lists the CPUs",
                )),
                _ => Ok(()),
            }
        })?;
        Ok(Self {
            threading: dataplane.threading,
            threads,
            cpus,
        })
    }

    pub fn threading(&self) -> Threading {
        self.threading
    }

    /// `place` counts the lanes, and then the workers.
    pub fn spawn(
        &self,
        name: String,
        place: usize,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<JoinHandle<()>, Failure> {
        let cpu = self.cpus.get(place).copied();
        let thread = Builder::new().name(name).spawn(move || {
            if let Some(cpu) = cpu
                && let Err(error) = pin(cpu)
            {
                tracing::warn!("cannot pin a thread to CPU {cpu}: {error}");
            }
            work();
        });
        Ok(thread.to("start a thread")?)
    }
}

/// `listed` is the length of `cpus`, and `cores` what the process may use.
fn count(dataplane: &Dataplane, listed: usize, cores: usize) -> Threads {
    let one_per_core = if listed > 0 {
        listed.min(32)
    } else {
        cores.min(16)
    };
    let lanes = dataplane.lanes.unwrap_or(one_per_core);
    match dataplane.threading {
        Threading::Single => Threads::SINGLE,
        Threading::Inline => Threads::inline(lanes),
        Threading::Rss => Threads::rss(lanes),
        Threading::Auto => Threads::auto(lanes),
        Threading::Pipeline => {
            let lanes = dataplane.lanes.unwrap_or(1);
            let spare = if listed > 0 {
                listed
            } else {
                cores.saturating_sub(1)
            };
            Threads::pipeline(lanes, spare.saturating_sub(lanes).clamp(1, limits::WORKERS))
        }
    }
}

fn pin(cpu: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    Ok(sched_setaffinity(None, &set)?)
}
