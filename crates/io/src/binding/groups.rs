//! Decides which queues share a UMEM: a limited number of queues of one class and NUMA node.

use crate::Mode;
use crate::xsk::UmemClass;

/// The kernel keeps state for every frame of a UMEM on each of its queues, so the cost of a group
/// grows with the square of its size: about 70 MiB for this many.
const GROUP_QUEUES: usize = 16;
/// A lane can address 255 UMEMs, so with very many queues the groups grow instead. Each NIC may add
/// one group that is not full.
const MAX_FULL_GROUPS: usize = 128;

/// The properties of a NIC that decide its groups.
#[derive(Clone, Copy)]
pub struct Member {
    /// `None` is the kernel path.
    pub class: Option<UmemClass>,
    pub node: Option<usize>,
    pub queues: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub struct GroupPlan {
    pub class: UmemClass,
    pub node: Option<usize>,
    /// Each queue's number, and the index of its NIC.
    pub queues: Vec<(u32, usize)>,
}

pub fn plan(nics: &[Member]) -> Vec<GroupPlan> {
    let total: usize = nics.iter().map(|nic| nic.queues as usize).sum();
    let size = GROUP_QUEUES.max(total.div_ceil(MAX_FULL_GROUPS));
    let mut groups = Vec::new();
    let classes = [Mode::ZeroCopy, Mode::Copy]
        .map(|mode| [false, true].map(|is_jumbo| UmemClass { mode, is_jumbo }));
    for class in classes.into_iter().flatten() {
        let ours = (nics.iter().enumerate()).filter(|(_, nic)| nic.class == Some(class));
        // A NIC without a node is equally near to all nodes, so it shares another NIC's UMEM.
        let any_node = ours.clone().find_map(|(_, nic)| nic.node);
        let mut queues = Vec::new();
        for (index, nic) in ours {
            queues.extend((0..nic.queues).map(|number| (nic.node.or(any_node), number, index)));
        }
        // A lane's queues on all ports have the same number, and so share a group.
        queues.sort_unstable();
        let by_node = queues.chunk_by(|a, b| a.0 == b.0);
        for members in by_node.flat_map(|all| all.chunks(size)) {
            groups.push(GroupPlan {
                class,
                node: members[0].0,
                queues: members.iter().map(|it| (it.1, it.2)).collect(),
            });
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::Mode::{Copy, ZeroCopy};
    use super::*;
    use crate::xdp::{MAX_PORTS, MAX_QUEUES};

    #[test]
    fn classes_and_nodes_part_the_queues_and_a_nic_without_a_node_joins_one() {
        let [zero_copy, jumbo, copy] = [(ZeroCopy, 1500), (ZeroCopy, 9000), (Copy, 3000)]
            .map(|(mode, mtu)| UmemClass::of(mode, mtu));
        let nics = [
            (Some(zero_copy), Some(1), 2),
            (Some(zero_copy), None, 1),
            (None, Some(1), 4),
            (Some(copy), None, 1),
            (Some(zero_copy), Some(0), 1),
            (Some(jumbo), Some(0), 1),
        ];
        let groups = plan(&nics.map(|(class, node, queues)| Member {
            class,
            node,
            queues,
        }));
        let expected = [
            (zero_copy, Some(0), vec![(0, 4)]),
            (zero_copy, Some(1), vec![(0, 0), (0, 1), (1, 0)]),
            (jumbo, Some(0), vec![(0, 5)]),
            (copy, None, vec![(0, 3)]),
        ];
        assert_eq!(
            groups,
            expected.map(|(class, node, queues)| GroupPlan {
                class,
                node,
                queues
            })
        );
    }

    #[test]
    fn the_most_queues_on_the_most_nodes_fit_a_lanes_umems() {
        for queues in [17, 33, MAX_QUEUES - 1, MAX_QUEUES] {
            let nic = |node| Member {
                class: Some(UmemClass::of(Copy, 1500)),
                node: Some(node),
                queues,
            };
            let nics: Vec<_> = (0..MAX_PORTS as usize).map(nic).collect();
            assert!(plan(&nics).len() < 255);
        }
    }
}
