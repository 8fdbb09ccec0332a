//! The machine beneath the network: CPUs, NUMA nodes, huge pages and interrupts.

mod free_memory;
#[cfg(test)]
mod fuzz;
mod interrupt_survey;
mod interrupts;
pub mod memory;
mod queue_irqs;
mod root;
mod topology;

pub use free_memory::free_memory;
pub use interrupt_survey::InterruptSurvey;
pub use interrupts::{InterruptCpus, Interrupts, QueueInterrupt};
pub use memory::{HUGE_PAGE, HugePages};
pub use root::Root;
pub use topology::{Cpu, Topology, confine};

use crate::ethtool;

/// A NIC, as far as placement is concerned.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NicSite {
    pub name: String,
    pub device: u32,
    /// `/sys/class/net` may be another network namespace's, so the bus is asked instead.
    pub bus_address: Option<String>,
    /// `None` for a virtual NIC, or where the firmware does not say.
    pub node: Option<usize>,
    /// For receiving.
    pub queues: u32,
}

impl NicSite {
    pub fn of(name: &str, device: u32, queues: u32) -> Self {
        let bus_address = ethtool::driver(name).map(|(_, address)| address);
        let bus_address = bus_address.filter(|address| !address.is_empty());
        Self {
            name: name.into(),
            device,
            node: (bus_address.as_ref()).and_then(|it| topology::device_node(&Root::host(), it)),
            bus_address,
            queues,
        }
    }

    /// Whether its interrupts stay off between two busy polls, as far as sysfs tells.
    pub fn defers_interrupts(&self) -> bool {
        let read =
            |file| Root::host().read::<u64>(format_args!("sys/class/net/{}/{file}", self.name));
        read("ifindex") == Some(self.device.into())
            && read("napi_defer_hard_irqs") > Some(0)
            && read("gro_flush_timeout") > Some(0)
    }
}
