//! Changes one prefix's addresses in a table. The later ranges move, but are not flattened again.

use ipnet::IpNet;

use super::index::{Address, BUCKET, Index};
use super::{PrefixTable, Ranges};

impl<T: Clone + PartialEq> PrefixTable<T> {
    /// Makes the addresses within `prefix` have the values that they have in `source`.
    pub fn patch(&mut self, prefix: IpNet, source: &Self) {
        match prefix {
            IpNet::V4(it) => {
                (self.v4).patch(it.network().into(), it.broadcast().into(), &source.v4)
            }
            IpNet::V6(it) => {
                let [first, last] = [it.network(), it.broadcast()].map(|it| it.to_bits().into());
                self.v6.patch(first, last, &source.v6)
            }
        }
    }
}

impl<A: Address, T: Clone + PartialEq> Ranges<A, T> {
    fn patch(&mut self, first: A, last: A, source: &Self) {
        // The ranges on both sides are replaced too, since they may be cut or merged.
        let (before, after) = (first.previous(), last.saturating_next());
        let (from, to) = (self.position(before.unwrap_or(first)), self.position(after));
        let mut new = Vec::from_iter(before.map(|before| (before, self.entries[from].1.clone())));
        let inside = &source.entries[source.position(first)..=source.position(last)];
        let inside = inside
            .iter()
            .map(|(end, value)| (last.min(*end), value.clone()));
        for range in inside.chain((after != last).then(|| self.entries[to].clone())) {
            // Equal neighbours merge, so that a removed prefix leaves no bounds behind.
            new.pop_if(|(_, value)| *value == range.1);
            new.push(range);
        }

        let (mut entries, index) = (std::mem::take(&mut self.entries), self.index.take());
        entries.truncate(entries.len() - index.as_ref().map_or(0, |_| BUCKET));
        let bounds = (to - from, new.len() - 1);
        entries.splice(from..=to, new);
        *self = Self::new(entries, |entries| match index {
            Some(mut index) => {
                index.patch(entries, (first, after), bounds);
                index
            }
            None => Index::new(entries),
        });
    }

    fn position(&self, address: A) -> usize {
        self.entries.partition_point(|&(last, _)| last < address)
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

                for changed in [removed, added] {
                    let mut source = entries.clone();
                    source.retain(|net, _| changed.contains(net) || net.contains(&changed));
                    table.patch(changed, &source.into_iter().collect());
                }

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
