//! Derives a table from another in which a few prefixes differ, at about the cost of a copy.

use ipnet::IpNet;

use super::index::{Address, BUCKET, Index};
use super::{PrefixTable, Ranges};

impl<T: Clone + PartialEq> PrefixTable<T> {
    /// A table that answers as `patch` does within the `changed` prefixes, and elsewhere as this
    /// one does. `changed` must be sorted and disjoint, as [`IpNet::aggregate`] returns it.
    pub fn patched(&self, changed: &[IpNet], patch: &Self) -> Self {
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        for prefix in changed {
            match prefix {
                IpNet::V4(net) => v4.push((net.network().to_bits(), net.broadcast().to_bits())),
                IpNet::V6(net) => v6.push((net.network().to_bits(), net.broadcast().to_bits())),
            }
        }
        Self {
            v4: self.v4.patched(&v4, &patch.v4),
            v6: self.v6.patched(&v6, &patch.v6),
        }
    }
}

impl<A: Address, T: Clone + PartialEq> Ranges<A, T> {
    /// Each of `spans` is a first and a last address.
    fn patched(&self, spans: &[(A, A)], patch: &Self) -> Self {
        let max_added = patch.entries.len() + 2 * spans.len();
        let mut entries = Vec::with_capacity(self.entries.len() + max_added + BUCKET);
        for &(first, last) in spans {
            if let Some(before) = first.previous() {
                self.append_to(&mut entries, before);
            }
            patch.append_to(&mut entries, last);
        }
        self.append_to(&mut entries, A::MAX);
        let removed = self.entries.len().saturating_sub(entries.len() + BUCKET);
        Self::new(entries, |entries| match &self.index {
            Some(index) => index.patched(entries, spans, max_added - 1 + removed),
            None => Index::new(entries),
        })
    }

    /// Extends `entries` up to the address `last` with this table's ranges.
    fn append_to(&self, entries: &mut Vec<(A, Option<T>)>, last: A) {
        let end = entries.last().map(|&(end, _)| end);
        if end >= Some(last) {
            return;
        }
        let from = self.entries.partition_point(|it| Some(it.0) <= end);
        let to = self.entries.partition_point(|it| it.0 < last);
        // Equal neighbours merge, so that a removed prefix leaves no bounds behind.
        entries.pop_if(|(_, value)| *value == self.entries[from].1);
        entries.extend_from_slice(&self.entries[from..to]);
        entries.push((last, self.entries[to].1.clone()));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Most lie in clusters, so that the index has nodes within nodes.
    fn prefix(rng: &mut StdRng, is_ipv4: bool) -> IpNet {
        let centre = [0, 10 << 120, 3 << 126, u128::MAX][rng.random_range(0..4)];
        let width = if is_ipv4 { 32 } else { 128 };
        let spread = rng.random_range(0..width - 6);
        let bits = centre ^ rng.random::<u128>() >> spread;
        let address: IpAddr = match is_ipv4 {
            true => Ipv4Addr::from_bits((bits >> 96) as u32).into(),
            false => Ipv6Addr::from_bits(bits).into(),
        };
        let min_len = if rng.random_ratio(1, 20) {
            0
        } else {
            width - 4
        };
        IpNet::new_assert(address, rng.random_range(min_len..=width)).trunc()
    }

    #[test]
    fn a_patched_table_agrees_with_a_full_rebuild() {
        for is_ipv4 in [true, false] {
            let rng = &mut StdRng::seed_from_u64(5);
            let entry = |_| (prefix(rng, is_ipv4), rng.random_range(0..3));
            let mut entries: BTreeMap<_, _> = (0..3000).map(entry).collect();
            let mut table: PrefixTable<_> = entries.clone().into_iter().collect();
            for _ in 0..100 {
                let present: Vec<_> = entries.keys().copied().collect();
                let removed = present[rng.random_range(0..present.len())];
                let added = prefix(rng, is_ipv4);
                entries.remove(&removed);
                entries.insert(added, rng.random_range(0..3));

                let changed = IpNet::aggregate(&vec![removed, added]);
                let overlaps = |net: &IpNet, it: &IpNet| it.contains(net) || net.contains(it);
                let mut patch = entries.clone();
                patch.retain(|net, _| changed.iter().any(|it| overlaps(net, it)));
                table = table.patched(&changed, &patch.into_iter().collect());

                let rebuilt: PrefixTable<_> = entries.clone().into_iter().collect();
                assert_agree(&table.v4, &rebuilt.v4);
                assert_agree(&table.v6, &rebuilt.v6);
            }
        }
    }

    /// Looks up both ends of every range of either table.
    fn assert_agree<A: Address>(patched: &Ranges<A, u8>, rebuilt: &Ranges<A, u8>) {
        assert!(patched.entries.len() <= rebuilt.entries.len());
        let probe = &mut crate::Probe::new(Ipv6Addr::UNSPECIFIED.into());
        for &(last, _) in patched.entries.iter().chain(&rebuilt.entries) {
            for address in [last, last.saturating_next()] {
                assert_eq!(
                    patched.lookup(address, probe),
                    rebuilt.lookup(address, probe)
                );
            }
        }
    }
}
