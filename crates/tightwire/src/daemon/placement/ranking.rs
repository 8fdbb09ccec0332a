//! Ranks the CPUs that lanes and workers may run on.

use std::collections::HashMap;

use tightwire_host::topology::{Cpu, NicLocation, Topology};

use super::Affinity;

pub struct Ranking {
    /// Best first: one CPU of every core before any SMT sibling, and local CPUs before remote ones.
    pub order: Vec<usize>,
    /// The CPUs on the NICs' NUMA nodes, or all CPUs if those nodes have none available.
    local: Vec<usize>,
    /// The number of local cores. A core with a reserved CPU counts only if all cores have one.
    pub local_cores: usize,
}

impl Ranking {
    pub fn rank(topology: &Topology, nics: &[NicLocation], reserved: &[usize]) -> Self {
        let (reserved, mut free): (Vec<&Cpu>, Vec<_>) =
            (topology.cpus.iter()).partition(|cpu| reserved.contains(&cpu.number));
        free.retain(|cpu| cpu.is_allowed);
        let has_nic = |cpu: &Cpu| nics.iter().any(|nic| nic.node == Some(cpu.node));
        let any_has_nic = free.iter().any(|cpu| has_nic(cpu));
        let is_local = |cpu: &Cpu| has_nic(cpu) || !any_has_nic;

        let mut taken: HashMap<usize, usize> = reserved.iter().map(|cpu| (cpu.core, 1)).collect();
        let mut ranked = Vec::new();
        for cpu in &free {
            let siblings_before = taken.entry(cpu.core).or_default();
            ranked.push((*siblings_before, !is_local(cpu), cpu.number));
            *siblings_before += 1;
        }
        // The lanes run on the first cores, so the siblings of those cores are used last.
        ranked.sort_unstable_by_key(|&(before, is_remote, number)| {
            (
                before,
                is_remote,
                if before == 0 { number } else { !number },
            )
        });
        let local_ranks = ranked.iter().filter(|it| !it.1).map(|it| it.0);
        let best = (local_ranks.min().unwrap_or(0), false);
        let local = free.iter().filter(|cpu| is_local(cpu));
        Self {
            order: ranked.iter().map(|&(.., number)| number).collect(),
            local: local.map(|cpu| cpu.number).collect(),
            local_cores: ranked.iter().filter(|it| (it.0, it.1) == best).count(),
        }
    }

    /// The affinity of an unpinned thread. The NICs' nodes get no more threads than they have CPUs.
    pub fn unpinned(&self, index: usize) -> Affinity {
        if index < self.local.len() && self.local.len() < self.order.len() {
            self.local.clone()
        } else {
            Affinity::new()
        }
    }
}
