//! The CPUs that the process may use, with their cores and NUMA nodes.

use std::collections::HashMap;
use std::num::NonZero;
use std::{io, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::SysRoot;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu {
    pub number: usize,
    /// Hyperthreads of one core have the same value.
    pub core: usize,
    pub node: usize,
    /// Whether the CPU is in the process's affinity mask.
    pub is_allowed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// The online CPUs, in ascending order. At least one is allowed.
    pub cpus: Vec<Cpu>,
    /// The number of CPUs that the cgroup's quota can keep busy. Never zero.
    pub quota: usize,
}

impl Topology {
    pub fn of_host() -> Self {
        // The standard library knows both versions of cgroups, wherever they are mounted.
        let quota = thread::available_parallelism().map_or(1, NonZero::get);
        let allowed: Vec<_> = match sched_getaffinity(None) {
            Ok(mask) => (0..CpuSet::MAX_CPU).filter(|&it| mask.is_set(it)).collect(),
            // The kernel's CPU masks are longer than `CpuSet`.
            Err(_) => (0..quota.min(CpuSet::MAX_CPU)).collect(),
        };
        Self::read(&SysRoot::host(), &allowed, quota)
    }

    pub fn is_online(&self, number: usize) -> bool {
        self.cpus.iter().any(|cpu| cpu.number == number)
    }

    /// Where sysfs says nothing, each CPU is a core, and all are on node 0.
    fn read(root: &SysRoot, allowed: &[usize], quota: usize) -> Self {
        let mut nodes = HashMap::new();
        for node in root.read_list("sys/devices/system/node/online") {
            let cpus = root.read_list(format_args!("sys/devices/system/node/node{node}/cpulist"));
            nodes.extend(cpus.into_iter().map(|cpu| (cpu, node)));
        }
        let mut numbers = root.read_list("sys/devices/system/cpu/online");
        numbers.extend(allowed);
        numbers.sort_unstable();
        numbers.dedup();
        let describe = |number| {
            // `core_id` cannot be used, since its values repeat in each CPU package.
            let siblings = root.read_list(format_args!(
                "sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list"
            ));
            Cpu {
                number,
                core: siblings.first().copied().unwrap_or(number),
                node: nodes.get(&number).copied().unwrap_or(0),
                is_allowed: allowed.contains(&number),
            }
        };
        let cpus = numbers.into_iter().map(describe).collect();
        Self { cpus, quota }
    }
}

/// Sets the calling thread's CPU affinity.
pub fn set_affinity(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    Ok(sched_setaffinity(None, &set)?)
}

/// Returns a PCI device's NUMA node. A device without a node reports -1, which gives `None`.
pub(super) fn device_node(root: &SysRoot, bus_address: &str) -> Option<usize> {
    root.read(format_args!("sys/bus/pci/devices/{bus_address}/numa_node"))
}

#[cfg(test)]
mod tests {
    use super::super::root::Fake;
    use super::*;

    fn rows(topology: &Topology) -> Vec<(usize, usize, usize, bool)> {
        let row = |it: &Cpu| (it.number, it.core, it.node, it.is_allowed);
        topology.cpus.iter().map(row).collect()
    }

    #[test]
    fn siblings_and_nodes_are_read_across_gaps() {
        let fake = Fake::new();
        let system = |file: &str, text| fake.write(format!("sys/devices/system/{file}"), text);
        system("cpu/online", "0-2,4-5");
        system("node/online", "0,2-3");
        system("node/node0/cpulist", "0,2,4");
        system("node/node2/cpulist", "1,5");
        system("node/node3/cpulist", "");
        for (cpu, siblings) in [(0, "0,4"), (1, "1,5"), (2, "2"), (4, "0,4"), (5, "1,5")] {
            system(
                &format!("cpu/cpu{cpu}/topology/thread_siblings_list"),
                siblings,
            );
        }
        assert_eq!(
            rows(&Topology::read(&fake.root(), &[1, 2, 4], 3)),
            [
                (0, 0, 0, false),
                (1, 1, 2, true),
                (2, 2, 0, true),
                (4, 0, 0, true),
                (5, 1, 2, false)
            ]
        );
    }

    #[test]
    fn without_sysfs_each_allowed_cpu_is_a_core() {
        let topology = Topology::read(&Fake::new().root(), &[2, 3], 2);
        assert_eq!(rows(&topology), [(2, 2, 0, true), (3, 3, 0, true)]);
    }

    #[test]
    fn a_device_may_have_no_node() {
        let fake = Fake::new();
        fake.write("sys/bus/pci/devices/0000:81:00.0/numa_node", 1);
        fake.write("sys/bus/pci/devices/0000:00:03.0/numa_node", -1);
        let nodes = ["0000:81:00.0", "0000:00:03.0", "N/A"].map(|it| device_node(&fake.root(), it));
        assert_eq!(nodes, [Some(1), None, None]);
    }
}
