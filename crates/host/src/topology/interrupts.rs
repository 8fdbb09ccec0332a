//! Moves the interrupts of the NICs' queues to chosen CPUs, and back.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use super::{NicLocation, SysRoot, queue_irqs};

/// The CPUs that handle the queues' interrupts. Neither list is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InterruptCpus {
    /// The CPU of each lane. Queue `q` of every NIC belongs to lane `q % lanes`.
    OfLanes(Vec<usize>),
    /// CPUs set aside for interrupts, which the queues of all NICs take in turn.
    Reserved(Vec<usize>),
}

impl InterruptCpus {
    /// `queues_before` is the number of queues on all earlier NICs.
    pub(super) fn of_queue(&self, queue: u32, queues_before: u32) -> usize {
        match self {
            Self::OfLanes(cpus) => cpus[queue as usize % cpus.len()],
            Self::Reserved(cpus) => cpus[(queues_before + queue) as usize % cpus.len()],
        }
    }
}

/// A queue's interrupt, and the CPU that it is pinned to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueInterrupt {
    pub nic: String,
    pub queue: u32,
    pub irq: u32,
    pub cpu: usize,
}

/// The pinned interrupts. Dropping this restores their affinities.
pub struct Interrupts {
    root: SysRoot,
    cpus: InterruptCpus,
    /// Each pinned IRQ, with the affinity list that it had before.
    placed: BTreeMap<u32, (QueueInterrupt, String)>,
    has_irqbalance: bool,
    /// The warnings of the last call to `place`.
    warnings: BTreeSet<String>,
}

impl Interrupts {
    pub fn new(root: SysRoot, cpus: InterruptCpus) -> Self {
        Self {
            has_irqbalance: has_irqbalance(&root),
            root,
            cpus,
            placed: BTreeMap::new(),
            warnings: BTreeSet::new(),
        }
    }

    pub fn placed(&self) -> impl Iterator<Item = &QueueInterrupt> {
        self.placed.values().map(|(interrupt, _)| interrupt)
    }

    /// Pins the interrupts of these NICs, restores all others, and returns the new warnings. It
    /// must be called again after a NIC's reset, in which the driver requests its interrupts anew.
    pub fn place(&mut self, nics: &[NicLocation]) -> Vec<String> {
        let mut warnings = BTreeSet::new();
        let mut earlier = std::mem::take(&mut self.placed);
        let mut queues_before = 0;
        for nic in nics {
            let irqs = queue_irqs::find(&self.root, nic);
            let no_irqs = || "no queue has an interrupt of its own".into();
            let mut failure = irqs.is_empty().then(no_irqs);
            for (irq, queue) in irqs {
                // Queues or ports may share an IRQ, and the first queue decides its CPU.
                if self.placed.contains_key(&irq) {
                    continue;
                }
                let cpu = self.cpus.of_queue(queue, queues_before);
                match self.move_to(irq, cpu) {
                    Ok(before) => {
                        let first = earlier.remove(&irq).map_or(before, |(_, first)| first);
                        let nic = nic.name.clone();
                        let interrupt = QueueInterrupt {
                            nic,
                            queue,
                            irq,
                            cpu,
                        };
                        self.placed.insert(irq, (interrupt, first));
                    }
                    Err(why) => drop(failure.get_or_insert(why)),
                }
            }
            queues_before += nic.queues;
            let name = nic.name.escape_debug();
            let warn = |why| format!("cannot place the interrupts of {name}: {why}");
            warnings.extend(failure.map(warn));
        }
        earlier.values().for_each(|it| self.restore(it));
        if self.has_irqbalance && !self.placed.is_empty() {
            warnings.insert(
                "irqbalance is running, and will move the interrupts again; \
                 stop it, or give it --banirq for those that `tightwire show` lists"
                    .into(),
            );
        }
        let new = warnings.difference(&self.warnings).cloned().collect();
        self.warnings = warnings;
        new
    }

    /// Returns the IRQ's former affinity list, or the reason why it cannot be moved.
    fn move_to(&self, irq: u32, cpu: usize) -> Result<String, String> {
        let path = self.root.path(affinity_file(irq));
        let moved = fs::read_to_string(&path).and_then(|before| {
            if before.trim() != cpu.to_string() {
                fs::write(&path, cpu.to_string())?;
            }
            Ok(before)
        });
        moved.map_err(|os| {
            let reason = match os.raw_os_error() {
                // Newer kernels say EPERM.
                Some(libc::EIO | libc::EPERM) => "the kernel manages it, and lets nobody move it",
                Some(libc::EACCES) => {
                    "only root may move it, and only if the kernel does not manage it"
                }
                Some(libc::EROFS) => {
                    "/proc/irq is read-only, as in a container or with ProtectKernelTunables="
                }
                Some(libc::EINVAL | libc::ERANGE | libc::EOVERFLOW) => {
                    "that CPU is absent or offline"
                }
                Some(libc::ENOSPC) => "that CPU has no free vector",
                _ => return format!("IRQ {irq} to CPU {cpu}: {os}"),
            };
            format!("IRQ {irq} to CPU {cpu}: {reason}")
        })
    }

    /// Restores the first affinity, unless another program has moved the IRQ since.
    fn restore(&self, (QueueInterrupt { irq, cpu, .. }, first): &(QueueInterrupt, String)) {
        if self.root.read(affinity_file(*irq)) == Some(*cpu)
            && let Err(error) = fs::write(self.root.path(affinity_file(*irq)), first)
        {
            let cpus = first.trim();
            tracing::warn!("cannot give IRQ {irq} its CPUs {cpus} back: {error}");
        }
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        self.placed.values().for_each(|it| self.restore(it));
    }
}

/// An irqbalance in another PID namespace is not found.
pub(super) fn has_irqbalance(root: &SysRoot) -> bool {
    let name = |pid| root.read::<String>(format_args!("proc/{pid}/comm"));
    let mut names = root.numbered("proc").into_iter().filter_map(name);
    names.any(|name| name == "irqbalance")
}

pub(super) fn affinity_file(irq: u32) -> String {
    format!("proc/irq/{irq}/smp_affinity_list")
}

#[cfg(test)]
mod tests {
    use super::super::root::Fake;
    use super::InterruptCpus::{OfLanes, Reserved};
    use super::*;

    /// `lan0` has IRQs 10 to 12, and `wan0` 20 to 22.
    fn machine() -> (Fake, [NicLocation; 2]) {
        let fake = Fake::new();
        let nics = [("lan0", 10), ("wan0", 20)].map(|(name, first)| {
            let address = format!("0000:{first}:00.0");
            (0..3).for_each(|it| fake.add_irq(&address, first + it, &format!("{name}-TxRx-{it}")));
            NicLocation {
                name: name.into(),
                device: u32::MAX >> 1,
                bus_address: Some(address),
                node: None,
                queues: 3,
            }
        });
        (fake, nics)
    }

    fn affinities(fake: &Fake) -> String {
        let read = |irq| fake.root().read::<String>(affinity_file(irq)).unwrap();
        [10, 11, 12, 20, 21, 22].map(read).join(" ")
    }

    #[test]
    fn interrupts_follow_their_lanes_or_take_turns_and_go_back() {
        for (cpus, expected) in [
            (OfLanes(vec![5, 4]), "5 4 5 5 4 5"),
            (Reserved(vec![5, 4]), "5 4 5 4 5 4"),
        ] {
            let (fake, nics) = machine();
            let mut interrupts = Interrupts::new(fake.root(), cpus);
            assert_eq!(interrupts.place(&nics), [""; 0]);
            assert_eq!(affinities(&fake), expected);
            drop(interrupts);
            assert_eq!(affinities(&fake), "0-7 0-7 0-7 0-7 0-7 0-7");
        }
    }

    #[test]
    fn placing_again_remembers_the_first_cpus_and_frees_a_nic_that_left() {
        let (fake, nics) = machine();
        let mut interrupts = Interrupts::new(fake.root(), OfLanes(vec![3]));
        interrupts.place(&nics);
        fake.write(affinity_file(11), "6");
        interrupts.place(&nics[..1]);
        assert_eq!(affinities(&fake), "3 3 3 0-7 0-7 0-7");
        assert_eq!(interrupts.placed().count(), 3);

        fake.write(affinity_file(12), "1-2");
        drop(interrupts);
        assert_eq!(affinities(&fake), "0-7 0-7 1-2 0-7 0-7 0-7");
    }

    #[test]
    fn each_failure_is_reported_once_and_holds_up_no_other_interrupt() {
        let (fake, mut nics) = machine();
        fake.write("proc/812/comm", "irqbalance");
        fs::remove_file(fake.root().path(affinity_file(11))).unwrap();
        nics[1].bus_address = None;
        let mut interrupts = Interrupts::new(fake.root(), OfLanes(vec![3]));
        let warnings = interrupts.place(&nics);
        assert_eq!(warnings.len(), 3, "{warnings:?}");
        for words in ["lan0: IRQ 11 to CPU 3", "wan0: no queue has", "irqbalance"] {
            assert!(warnings.iter().any(|it| it.contains(words)), "{warnings:?}");
        }
        assert_eq!(
            Vec::from_iter(interrupts.placed().map(|it| it.irq)),
            [10, 12]
        );
        assert_eq!(interrupts.place(&nics), [""; 0]);
    }
}
