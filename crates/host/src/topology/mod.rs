//! The host's hardware topology: CPUs, NUMA nodes, memory and interrupts.

mod cpus;
mod free_memory;
#[cfg(test)]
mod fuzz;
mod interrupts;
mod irq_snapshot;
pub mod memory;
mod queue_irqs;
mod root;

pub use cpus::{Cpu, Topology, set_affinity};
pub use free_memory::free_memory;
pub use interrupts::{InterruptCpus, Interrupts, QueueInterrupt};
pub use irq_snapshot::InterruptSnapshot;
pub use memory::{HUGE_PAGE, HugePages};
pub use root::SysRoot;

use crate::ethtool;

/// Where a NIC is in the machine, which decides where its lanes, memory and interrupts go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NicLocation {
    pub name: String,
    pub device: u32,
    /// The key into `/sys/bus`. `/sys/class/net` is avoided, since it may show another namespace.
    pub bus_address: Option<String>,
    /// `None` for a virtual NIC, or where the firmware does not say.
    pub node: Option<usize>,
    /// The number of receive queues.
    pub queues: u32,
}

impl NicLocation {
    pub fn of(name: &str, device: u32, queues: u32) -> Self {
        let bus_address = ethtool::driver(name).map(|it| it.bus_address);
        let bus_address = bus_address.filter(|address| !address.is_empty());
        Self {
            name: name.into(),
            device,
            node: (bus_address.as_ref()).and_then(|it| cpus::device_node(&SysRoot::host(), it)),
            bus_address,
            queues,
        }
    }

    /// Whether the NIC's interrupts stay off between two busy polls, according to sysfs.
    pub fn defers_interrupts(&self) -> bool {
        let read =
            |file| SysRoot::host().read::<u64>(format_args!("sys/class/net/{}/{file}", self.name));
        read("ifindex") == Some(self.device.into())
            && read("napi_defer_hard_irqs") > Some(0)
            && read("gro_flush_timeout") > Some(0)
    }
}
