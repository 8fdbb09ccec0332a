//! Reads which CPUs the interrupts of the NICs' queues run on, without moving any.

use super::interrupts::{affinity_file, has_irqbalance};
use super::{InterruptCpus, NicLocation, QueueInterrupt, SysRoot, queue_irqs};

pub struct InterruptSnapshot {
    found: Vec<Found>,
    pub has_irqbalance: bool,
}

struct Found {
    nic: String,
    queue: u32,
    /// The number of queues on all earlier NICs.
    queues_before: u32,
    irq: u32,
    allowed: Vec<usize>,
    /// The CPUs among `allowed` that the interrupt is delivered to.
    effective: Vec<usize>,
}

impl InterruptSnapshot {
    pub fn of(root: &SysRoot, nics: &[NicLocation]) -> Self {
        let (mut found, mut queues_before) = (Vec::<Found>::new(), 0);
        for nic in nics {
            for (irq, queue) in queue_irqs::find(root, nic) {
                if found.iter().any(|it| it.irq == irq) {
                    continue;
                }
                let allowed = root.read_list(affinity_file(irq));
                let mut effective =
                    root.read_list(format_args!("proc/irq/{irq}/effective_affinity_list"));
                if effective.is_empty() {
                    effective.clone_from(&allowed);
                }
                found.push(Found {
                    nic: nic.name.clone(),
                    queue,
                    queues_before,
                    irq,
                    allowed,
                    effective,
                });
            }
            queues_before += nic.queues;
        }
        Self {
            found,
            has_irqbalance: has_irqbalance(root),
        }
    }

    pub fn count(&self) -> usize {
        self.found.len()
    }

    /// Returns the interrupts that are not where `cpus` wants them, each with its wanted CPU.
    pub fn moves(&self, cpus: &InterruptCpus) -> Vec<QueueInterrupt> {
        let wanted = |it: &Found| {
            let cpu = cpus.of_queue(it.queue, it.queues_before);
            (it.allowed != [cpu]).then(|| QueueInterrupt {
                nic: it.nic.clone(),
                queue: it.queue,
                irq: it.irq,
                cpu,
            })
        };
        self.found.iter().filter_map(wanted).collect()
    }

    /// Returns the first NIC whose several queues all interrupt one CPU, and that CPU.
    pub fn crowded(&self) -> Option<(&str, usize)> {
        self.found.chunk_by(|a, b| a.nic == b.nic).find_map(|all| {
            let first = &all[0];
            let &[cpu] = &first.effective[..] else {
                return None;
            };
            let has_several = all.iter().any(|it| it.queue != first.queue);
            (has_several && all.iter().all(|it| it.effective == [cpu]))
                .then_some((&*first.nic, cpu))
        })
    }
}
