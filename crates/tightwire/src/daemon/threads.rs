//! How many threads handle packets, and where they run.

use std::io;
use std::num::NonZero;
use std::thread::{self, Builder, JoinHandle};

use rustix::thread::{CpuSet, sched_setaffinity};
use tightwire_config::{Cpus, Dataplane, Threading, limits};
use tightwire_engine::{Engine, LaneHandle};
use tightwire_linux::{Context, LanePorts, clock};

use crate::Failure;

/// On fewer cores a worker would only take one from the kernel's share of the work.
const PIPELINE_CORES: usize = 4;
/// Not for workers, unless the user lists the CPUs: one for the lane and one for the kernel.
const RESERVED_CORES: usize = 2;

pub struct Layout {
    pub workers: usize,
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
        let workers = count_workers(dataplane.threading, cpus.len(), cores);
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
        Ok(Self { workers, cpus })
    }

    pub fn threading(&self) -> Threading {
        match self.workers {
            0 => Threading::Single,
            _ => Threading::Pipeline,
        }
    }

    /// Returns the lane's thread. The workers end with it.
    pub fn launch(
        &self,
        engine: Engine<LanePorts>,
    ) -> Result<(LaneHandle, JoinHandle<()>), Failure> {
        for (worker, place) in engine.workers.into_iter().zip(1..) {
            self.spawn(format!("crypto-{place}"), place, || worker.run())?;
        }
        let lane = engine.lane;
        let thread = self.spawn("lane".into(), 0, || lane.run(clock::now))?;
        Ok((engine.handle, thread))
    }

    fn spawn(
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
fn count_workers(threading: Threading, listed: usize, cores: usize) -> usize {
    let (cores, reserved) = if listed > 0 {
        (listed, 1)
    } else {
        (cores, RESERVED_CORES)
    };
    match threading {
        Threading::Single | Threading::Inline | Threading::Rss => 0,
        Threading::Auto if cores < PIPELINE_CORES => 0,
        Threading::Auto | Threading::Pipeline => {
            cores.saturating_sub(reserved).clamp(1, limits::WORKERS)
        }
    }
}

fn pin(cpu: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    Ok(sched_setaffinity(None, &set)?)
}

#[cfg(test)]
mod tests {
    use super::Threading::{Auto, Pipeline, Single};
    use super::*;

    #[test]
    fn workers_follow_the_cores() {
        let cases = [
            (Auto, 0, 3, 0),
            (Auto, 0, 4, 2),
            (Auto, 0, 128, 16),
            (Auto, 3, 128, 0),
            (Auto, 4, 2, 3),
            (Pipeline, 0, 1, 1),
            (Pipeline, 2, 64, 1),
            (Single, 8, 64, 0),
        ];
        for (threading, listed, cores, workers) in cases {
            assert_eq!(
                count_workers(threading, listed, cores),
                workers,
                "{threading} {listed} {cores}"
            );
        }
    }
}
