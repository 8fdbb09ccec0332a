//! Decides how many threads handle packets, and on which CPUs. It does no I/O.

mod seats;
#[cfg(test)]
mod tests;

use tightwire_config::{Cpus, Dataplane, Interrupts, Threading, limits};
use tightwire_host::machine::{InterruptCpus, NicSite, Topology};

use crate::Failure;
use seats::Seats;

/// Each lane costs frames, and rings to every other, so more must be asked for.
const DEFAULT_LANES: usize = 16;

/// The CPUs on which a thread may run. Empty leaves it those of the process.
pub type Affinity = Vec<usize>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Never empty.
    pub lanes: Vec<Affinity>,
    /// Only a pipeline has any, and then at least one.
    pub workers: Vec<Affinity>,
    /// `None` leaves the interrupts where they are.
    pub interrupts: Option<InterruptCpus>,
}

impl Placement {
    /// Fails if there are more threads to pin than CPUs.
    pub fn plan(
        dataplane: &Dataplane,
        topology: &Topology,
        nics: &[NicSite],
    ) -> Result<Self, Failure> {
        let reserved = match &dataplane.interrupts {
            Interrupts::Reserved(cpus) => &cpus[..],
            Interrupts::Leave | Interrupts::Lanes => &[],
        };
        let seats = Seats::rank(topology, nics, reserved);
        let room = match &dataplane.cpus {
            Some(Cpus::Listed(cpus)) => Room {
                cores: cpus.len(),
                most_lanes: limits::LANES,
                threads: cpus.len(),
            },
            Some(Cpus::Auto) | None => {
                let cpus = seats.order.len().min(topology.quota);
                Room {
                    cores: seats.near_cores.min(cpus),
                    most_lanes: DEFAULT_LANES,
                    // The kernel's share of the work needs a CPU too.
                    threads: cpus.saturating_sub(usize::from(reserved.is_empty())),
                }
            }
        };
        let (lanes, workers) = room.count(dataplane, nics);
        let threads = lanes + workers;

        let mut affinities = match &dataplane.cpus {
            Some(Cpus::Listed(cpus)) => pin(cpus, threads)?,
            Some(Cpus::Auto) => pin(&seats.order, threads)?,
            None => (0..threads).map(|place| seats.unpinned(place)).collect(),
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

    /// `place` counts the lanes, and then the workers.
    pub fn cpus_of(&self, place: usize) -> &Affinity {
        (self.lanes.get(place)).unwrap_or_else(|| &self.workers[place - self.lanes.len()])
    }
}

/// What the CPUs suffice for, where the user gives no number.
struct Room {
    /// For lanes that do their own cipher work.
    cores: usize,
    /// Unless each has a queue.
    most_lanes: usize,
    /// Of a pipeline.
    threads: usize,
}

impl Room {
    /// The lanes and the workers.
    fn count(&self, dataplane: &Dataplane, nics: &[NicSite]) -> (usize, usize) {
        let queues = nics.iter().map(|nic| nic.queues as usize).max();
        let default = match dataplane.threading {
            Threading::Single | Threading::Pipeline => 1,
            Threading::Auto | Threading::Inline => self.cores.min(self.most_lanes),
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
