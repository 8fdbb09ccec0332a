//! How many lanes and workers a gateway has, and on which CPUs.

use tightwire_config::{Cpus, Dataplane, Interrupts, Threading};
use tightwire_dataplane::Threads;
use tightwire_host::topology::{NicLocation, Topology, set_affinity};
use tightwire_io::Tuning;
use tightwire_sandbox::threads;

use crate::Failure;
use crate::daemon::placement::Placement;

pub struct Layout {
    threading: Threading,
    pub threads: Threads,
    pub placement: Placement,
    pub busy_poll: bool,
}

impl Layout {
    /// Fails if a listed CPU is unavailable, or if there are too few CPUs to pin the threads to.
    pub fn choose(dataplane: &Dataplane, nics: &[NicLocation]) -> Result<Self, Failure> {
        let topology = Topology::of_host();
        if let Some(Cpus::Listed(cpus)) = &dataplane.cpus {
            try_cpus(cpus)?;
        }
        if let Interrupts::Reserved(cpus) = &dataplane.interrupts
            && let Some(cpu) = cpus.iter().find(|&&cpu| !topology.is_online(cpu))
        {
            return Err(Failure::new(
                format_args!("CPU {cpu} is absent or offline"),
                "correct `interrupts`; `lscpu -e` lists the CPUs",
            ));
        }
        let placement = Placement::plan(dataplane, &topology, nics)?;
        let lanes = placement.lanes.len();
        Ok(Self {
            threading: match dataplane.threading {
                Threading::Auto if lanes == 1 => Threading::Single,
                threading => threading,
            },
            threads: match dataplane.threading {
                Threading::Single | Threading::Inline => Threads::inline(lanes),
                Threading::Pipeline => Threads::pipeline(lanes, placement.workers.len()),
                Threading::Rss => Threads::rss(lanes),
                Threading::Auto => Threads::auto(lanes),
            },
            placement,
            busy_poll: dataplane.busy_poll,
        })
    }

    pub fn threading(&self) -> Threading {
        self.threading
    }

    pub fn tuning(&self) -> Tuning {
        Tuning {
            threads: self.threads,
            busy_poll: self.busy_poll,
            interrupts: self.placement.interrupts.clone(),
        }
    }
}

/// Tries each CPU on a temporary thread, since later threads would inherit this thread's affinity.
fn try_cpus(cpus: &[usize]) -> Result<(), Failure> {
    let cpus = cpus.to_vec();
    let first_refused = || cpus.into_iter().find(|&cpu| set_affinity(&[cpu]).is_err());
    match threads::spawn_inheriting("cpus", first_refused)?.join() {
        Ok(Some(cpu)) => Err(Failure::new(
            format_args!("CPU {cpu} is absent, offline or outside this process's cpuset"),
            "correct `cpus`; `lscpu -e` lists the CPUs",
        )),
        _ => Ok(()),
    }
}
