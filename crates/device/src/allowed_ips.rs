//! Which peer owns which prefix, and the lookup table that the lanes get from that.

use std::collections::BTreeMap;
use std::iter::successors;
use std::ops::RangeBounds;
use std::sync::Arc;

use ipnet::IpNet;
use tightwire_packet::PrefixTable;
use tightwire_protocol::PeerId;

/// With more changed prefixes the table is rebuilt, since each patch moves half of it on average.
const MAX_PATCHED: usize = 32;

#[derive(Clone, Copy)]
pub struct Owner {
    pub peer: PeerId,
    /// The prefix's position in the peer's own list.
    pub position: u32,
}

#[derive(Default)]
pub struct AllowedIps {
    /// Sorted by address and then by length, so the prefixes within a prefix directly follow it.
    owners: BTreeMap<IpNet, Owner>,
    /// The table that the lanes have.
    table: Arc<PrefixTable<PeerId>>,
    /// The prefixes that have changed since `table` was made. It stops growing past `MAX_PATCHED`.
    changed: Vec<IpNet>,
    /// The previous table, and the prefixes in which `table` differs from it. Patching it is far
    /// cheaper than copying `table` into fresh pages, so two tables take turns.
    spare: Option<(Arc<PrefixTable<PeerId>>, Vec<IpNet>)>,
}

impl AllowedIps {
    pub fn len(&self) -> usize {
        self.owners.len()
    }

    pub fn table(&self) -> &PrefixTable<PeerId> {
        &self.table
    }

    pub fn owner(&self, prefix: IpNet) -> Option<PeerId> {
        self.owners.get(&prefix).map(|owner| owner.peer)
    }

    /// Returns the previous owner.
    pub fn set_owner(&mut self, prefix: IpNet, owner: Option<Owner>) -> Option<Owner> {
        if self.changed.len() <= MAX_PATCHED {
            self.changed.push(prefix);
        }
        match owner {
            Some(owner) => self.owners.insert(prefix, owner),
            None => self.owners.remove(&prefix),
        }
    }

    pub fn set_position(&mut self, prefix: IpNet, position: u32) {
        if let Some(owner) = self.owners.get_mut(&prefix) {
            owner.position = position;
        }
    }

    /// The longest prefix that contains `prefix`, and its owner.
    pub fn longest_match(&self, prefix: IpNet) -> Option<(IpNet, PeerId)> {
        successors(Some(prefix), IpNet::supernet).find_map(|net| Some((net, self.owner(net)?)))
    }

    /// A new table for the lanes, if any prefix has changed since the last call.
    pub fn take_new_table(&mut self) -> Option<Arc<PrefixTable<PeerId>>> {
        let changed = std::mem::take(&mut self.changed);
        match changed.len() {
            0 => return None,
            1..=MAX_PATCHED => {
                let table = Arc::new(self.patched_table(&changed));
                self.spare = Some((std::mem::replace(&mut self.table, table), changed));
            }
            _ => {
                self.spare = None;
                // Inserts leave the tree's nodes up to half empty, and a new tree has full ones.
                self.owners = std::mem::take(&mut self.owners).into_iter().collect();
                self.table = Arc::new(self.entries(..).collect());
            }
        }
        Some(Arc::clone(&self.table))
    }

    fn patched_table(&mut self, changed: &[IpNet]) -> PrefixTable<PeerId> {
        // The spare is not available while a lane still uses it.
        let spare = (self.spare.take()).and_then(|(it, stale)| Some((Arc::into_inner(it)?, stale)));
        let (mut table, mut stale) = spare.unwrap_or_else(|| ((*self.table).clone(), Vec::new()));
        stale.extend(changed);
        // Merging nested prefixes keeps any entry from being visited twice.
        for prefix in IpNet::aggregate(&stale) {
            table.patch(prefix, &self.entries_for(prefix).collect());
        }
        table
    }

    /// The entries that decide the lookups within `prefix`.
    fn entries_for(&self, prefix: IpNet) -> impl Iterator<Item = (IpNet, PeerId)> {
        (self.entries(prefix..=prefix.broadcast().into())).chain(self.longest_match(prefix))
    }

    fn entries(&self, range: impl RangeBounds<IpNet>) -> impl Iterator<Item = (IpNet, PeerId)> {
        (self.owners.range(range)).map(|(&prefix, owner)| (prefix, owner.peer))
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Only the top and bottom bits vary, so that prefixes nest, touch and reach the last address.
    fn prefix(rng: &mut StdRng) -> IpNet {
        let ends = 7 << 125 | 15;
        let bits = rng.random::<u128>() & ends | if rng.random() { !ends } else { 0 };
        let host = IpNet::from(match rng.random() {
            true => IpAddr::from(Ipv4Addr::from_bits(
                (bits >> 96) as u32 & !15 | bits as u32 & 15,
            )),
            false => Ipv6Addr::from_bits(bits).into(),
        });
        let cut = rng.random_range(0..5);
        let is_short = rng.random_ratio(1, 4);
        let len = if is_short {
            cut
        } else {
            host.prefix_len() - cut
        };
        IpNet::new_assert(host.addr(), len).trunc()
    }

    #[test]
    fn a_patched_table_answers_as_a_rebuilt_one() {
        let (mut rng, mut allowed) = (StdRng::seed_from_u64(1), AllowedIps::default());
        let mut held_by_lanes = Vec::new();
        for round in 0..1000 {
            let changes = if round % 200 == 100 {
                2 * MAX_PATCHED
            } else {
                1 + round % 4
            };
            // The table grows and shrinks in turn.
            let share_added = [0.1, 0.7][round / 150 % 2];
            for _ in 0..changes {
                let peer = PeerId(rng.random_range(0..3));
                let owner = rng
                    .random_bool(share_added)
                    .then_some(Owner { peer, position: 0 });
                allowed.set_owner(prefix(&mut rng), owner);
            }
            let table = allowed.take_new_table().unwrap();
            let rebuilt: PrefixTable<_> = allowed.entries(..).collect();
            for net in (0..200).map(|_| prefix(&mut rng)) {
                for address in [net.network(), net.broadcast()] {
                    assert_eq!(table.lookup(address), rebuilt.lookup(address), "{address}");
                }
            }
            held_by_lanes.extend((round % 7 == 0).then_some(table));
        }
    }
}
