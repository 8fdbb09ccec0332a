//! Finds the interrupts of a NIC's queues.

use std::collections::BTreeMap;

use super::{NicLocation, SysRoot};
use crate::netlink::netdev;

/// The text that precedes the queue number in an interrupt's name.
const QUEUE_PREFIXES: [&str; 7] = [
    // ice, i40e, ixgbe, igb, igc and bnxt, after the NIC's name.
    "-TxRx-",
    "-rx-",
    "-tx-",
    // ena
    "-Tx-Rx-",
    // virtio_net, after the name of the virtio device.
    "-input.",
    "-output.",
    // mlx5, which appends `@pci:` and the bus address.
    "mlx5_comp",
];

/// Maps each IRQ to the queue that it serves, or to the first of several.
pub(super) fn find(root: &SysRoot, nic: &NicLocation) -> BTreeMap<u32, u32> {
    let mut pairs = netdev::queue_interrupts(nic.device).unwrap_or_default();
    if pairs.is_empty() {
        pairs = by_name(root, nic);
    }
    // Some drivers keep an interrupt for every queue that they could have.
    pairs.retain(|&(queue, _)| queue < nic.queues);
    let mut queues = BTreeMap::new();
    for (queue, irq) in pairs {
        queues.entry(irq).or_insert(queue);
    }
    queues
}

/// Finds pairs of queue number and IRQ from the names of the PCI device's interrupts.
fn by_name(root: &SysRoot, nic: &NicLocation) -> Vec<(u32, u32)> {
    let Some(address) = &nic.bus_address else {
        return Vec::new();
    };
    let irqs = root.numbered(format_args!("sys/bus/pci/devices/{address}/msi_irqs"));
    let read = |irq| {
        let name: String = root.read(format_args!("sys/kernel/irq/{irq}/actions"))?;
        let (owner, queue) = parse(&name)?;
        let is_ours = owner == nic.name || owner.ends_with(&format!("-{}", nic.name));
        Some((is_ours, (queue, irq)))
    };
    let found: Vec<_> = irqs.into_iter().filter_map(read).collect();
    // Several NICs may share a PCI function, so match by name. If no name matches, take all: an
    // interrupt keeps its name when the NIC is renamed.
    let any_is_ours = found.iter().any(|&(is_ours, _)| is_ours);
    let ours = found.into_iter().filter(|it| it.0 == any_is_ours);
    ours.map(|(_, pair)| pair).collect()
}

/// Splits an interrupt's name into its owner and its queue number.
pub(super) fn parse(name: &str) -> Option<(&str, u32)> {
    let name = name.split('@').next()?;
    let (owner, queue) = QUEUE_PREFIXES.iter().find_map(|prefix| {
        let (owner, number) = name.rsplit_once(prefix)?;
        Some((owner, number.parse().ok()?))
    })?;
    // The flow directors of i40e and ice have a queue 0 too.
    (!owner.ends_with(":fdir") && !owner.ends_with(":ctrl")).then_some((owner, queue))
}

#[cfg(test)]
mod tests {
    use super::super::root::Fake;
    use super::*;

    /// The queue of each interrupt of a NIC `lan0` with two queues.
    fn queues(names: &[&str]) -> Vec<Option<u32>> {
        let fake = Fake::new();
        fake.add_irq("0000:02:00.0", 7, "lan0-TxRx-0");
        for (name, irq) in names.iter().zip(98..) {
            fake.add_irq("0000:01:00.0", irq, name);
        }
        let nic = NicLocation {
            name: "lan0".into(),
            device: u32::MAX >> 1,
            bus_address: Some("0000:01:00.0".into()),
            node: None,
            queues: 2,
        };
        let found = find(&fake.root(), &nic);
        assert!(!found.contains_key(&7));
        let irqs = (98..).take(names.len());
        irqs.map(|irq| found.get(&irq).copied()).collect()
    }

    #[test]
    fn each_drivers_names_give_the_queues() {
        for names in [
            [
                "mlx5_async0@pci:0000:01:00.0",
                "mlx5_comp0@pci:0000:01:00.0",
                "mlx5_comp1@pci:0000:01:00.0",
            ],
            [
                "ice-0000:01:00.0:ctrl-TxRx-0",
                "ice-eth0-TxRx-0",
                "ice-eth0-TxRx-1",
            ],
            [
                "i40e-0000:01:00.0:fdir-TxRx-0",
                "i40e-eth0-TxRx-0",
                "i40e-eth0-TxRx-1",
            ],
            ["i40e-lan0v0-TxRx-0", "i40e-lan0-TxRx-0", "i40e-lan0-TxRx-1"],
            ["lan0", "lan0-TxRx-0", "lan0-TxRx-1"],
            ["lan0-TxRx-2", "lan0-rx-0", "lan0-tx-1"],
            ["", "a-rx-b-tx-0", "a-rx-b-rx-1"],
            ["ena-mgmnt@pci:0000:01:00.0", "eth0-Tx-Rx-0", "eth0-Tx-Rx-1"],
            ["virtio3-config", "virtio3-output.0", "virtio3-input.1"],
        ] {
            assert_eq!(queues(&names), [None, Some(0), Some(1)], "{names:?}");
        }
    }

    #[test]
    fn an_interrupt_for_all_queues_is_no_queues() {
        assert_eq!(
            queues(&["virtio3-config", "virtio3-virtqueues"]),
            [None, None]
        );
    }
}
