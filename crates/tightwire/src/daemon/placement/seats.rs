//! Ranks the CPUs that the threads may have.

use std::collections::HashMap;

use tightwire_host::machine::{Cpu, NicSite, Topology};

use super::Affinity;

pub struct Seats {
    /// The best first: a CPU of every core before any sibling, and among those the near ones.
    pub order: Vec<usize>,
    /// Those on the NICs' nodes, or all if those have none.
    near: Vec<usize>,
    /// The cores of the near ones, but for any that has a reserved CPU, unless all have.
    pub near_cores: usize,
}

impl Seats {
    pub fn rank(topology: &Topology, nics: &[NicSite], reserved: &[usize]) -> Self {
        let (reserved, mut free): (Vec<&Cpu>, Vec<_>) =
            (topology.cpus.iter()).partition(|cpu| reserved.contains(&cpu.number));
        free.retain(|cpu| cpu.is_allowed);
        let has_nic = |cpu: &Cpu| nics.iter().any(|nic| nic.node == Some(cpu.node));
        let any_has_nic = free.iter().any(|cpu| has_nic(cpu));
        let is_near = |cpu: &Cpu| has_nic(cpu) || !any_has_nic;

        let mut taken: HashMap<usize, usize> = reserved.iter().map(|cpu| (cpu.core, 1)).collect();
        let mut ranked = Vec::new();
        for cpu in &free {
            let siblings_before = taken.entry(cpu.core).or_default();
            ranked.push((*siblings_before, !is_near(cpu), cpu.number));
            *siblings_before += 1;
        }
        // The lanes have the first cores, whose siblings are therefore taken last.
        ranked.sort_unstable_by_key(|&(before, is_far, number)| {
            (before, is_far, if before == 0 { number } else { !number })
        });
        let near_ranks = ranked.iter().filter(|it| !it.1).map(|it| it.0);
        let best = (near_ranks.min().unwrap_or(0), false);
        let near = free.iter().filter(|cpu| is_near(cpu));
        Self {
            order: ranked.iter().map(|&(.., number)| number).collect(),
            near: near.map(|cpu| cpu.number).collect(),
            near_cores: ranked.iter().filter(|it| (it.0, it.1) == best).count(),
        }
    }

    /// For the thread in this place. The NICs' nodes keep no more threads than they have CPUs.
    pub fn unpinned(&self, place: usize) -> Affinity {
        if place < self.near.len() && self.near.len() < self.order.len() {
            self.near.clone()
        } else {
            Affinity::new()
        }
    }
}
