//! Decides how many threads handle packets, and on which CPUs. It does no I/O.

mod ranking;
#[cfg(test)]
mod tests;

use tightwire_config::{Cpus, Dataplane, Interrupts, Threading, limits};
use tightwire_host::topology::{InterruptCpus, NicLocation, Topology};

use crate::Failure;
use ranking::Ranking;

/// Each lane needs frames and a ring to every other lane, so the default is capped.
const DEFAULT_LANES: usize = 16;

/// The CPUs on which a thread may run. If empty, the thread inherits the process's affinity.
pub type Affinity = Vec<usize>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Never empty.
    pub lanes: Vec<Affinity>,
    /// Empty, unless the threading is `pipeline`, which has at least one worker.
    pub workers: Vec<Affinity>,
    /// `None` leaves the interrupts where they are.
    pub interrupts: Option<InterruptCpus>,
}

impl Placement {
    /// Fails if there are more threads to pin than CPUs.
    pub fn plan(
        dataplane: &Dataplane,
        topology: &Topology,
        nics: &[NicLocation],
    ) -> Result<Self, Failure> {
        let reserved = match &dataplane.interrupts {
            Interrupts::Reserved(cpus) => &cpus[..],
            Interrupts::Leave | Interrupts::Lanes => &[],
        };
        let ranking = Ranking::rank(topology, nics, reserved);
        let capacity = match &dataplane.cpus {
            Some(Cpus::Listed(cpus)) => Capacity {
                cores: cpus.len(),
                max_lanes: limits::LANES,
                threads: cpus.len(),
            },
            Some(Cpus::Auto) | None => {
                let cpus = ranking.order.len().min(topology.quota);
                Capacity {
                    cores: ranking.local_cores.min(cpus),
                    max_lanes: DEFAULT_LANES,
                    // Leave one CPU for the kernel's softirqs, unless some are reserved for them.
                    threads: cpus.saturating_sub(usize::from(reserved.is_empty())),
                }
            }
        };
        let (lanes, workers) = capacity.count(dataplane, nics);
        let threads = lanes + workers;

        let mut affinities = match &dataplane.cpus {
            Some(Cpus::Listed(cpus)) => pin(cpus, threads)?,
            Some(Cpus::Auto) => pin(&ranking.order, threads)?,
            None => (0..threads).map(|index| ranking.unpinned(index)).collect(),
        };
        let workers = affinities.split_off(lanes);
        let interrupts = match &dataplane.interrupts {
            Interrupts::Leave => None,
            Interrupts::Lanes => Some(InterruptCpus::OfLanes(affinities.concat())),
            Interrupts::Reserved(cpus) => Some(InterruptCpus::Reserved(cpus.clone())),
        };
        Ok(Self {
            lanes: affinities,
            workers,
            interrupts,
        })
    }

    /// `index` counts the lanes first, and then the workers.
    pub fn cpus_of(&self, index: usize) -> &Affinity {
        (self.lanes.get(index)).unwrap_or_else(|| &self.workers[index - self.lanes.len()])
    }
}

/// How many threads the CPUs can support, for when the user gives no number.
struct Capacity {
    /// The cores for lanes that do their own encryption.
    cores: usize,
    /// The cap on lanes. It does not apply to `rss`, which has a lane for each queue.
    max_lanes: usize,
    /// The lanes and workers of a pipeline together.
    threads: usize,
}

impl Capacity {
    /// Returns the numbers of lanes and of workers.
    fn count(&self, dataplane: &Dataplane, nics: &[NicLocation]) -> (usize, usize) {
        let queues = nics.iter().map(|nic| nic.queues as usize).max();
        let default = match dataplane.threading {
            Threading::Single | Threading::Pipeline => 1,
            Threading::Auto | Threading::Inline => self.cores.min(self.max_lanes),
            Threading::Rss => self.cores.min(queues.unwrap_or(1)),
        };
        let lanes = dataplane.lanes.unwrap_or(default).clamp(1, limits::LANES);
        if dataplane.threading != Threading::Pipeline {
            return (lanes, 0);
        }
        let spare = self.threads.saturating_sub(lanes);
        (lanes, spare.clamp(1, limits::WORKERS))
    }
}

fn pin(cpus: &[usize], threads: usize) -> Result<Vec<Affinity>, Failure> {
    let Some(cpus) = cpus.get(..threads) else {
        return Err(Failure::new(
            format_args!(
                "pinning needs a CPU for each thread, {threads} in all, and has {}",
                cpus.len()
            ),
            "lower `lanes`, reserve fewer CPUs for `interrupts`, or widen the process's affinity mask",
        ));
    };
    Ok(cpus.iter().map(|&cpu| vec![cpu]).collect())
}
