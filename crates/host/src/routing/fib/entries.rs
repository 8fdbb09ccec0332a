//! The sorted set of routes. Each family has its own, so that an IPv4 route takes 17 bytes, not 30.

use std::collections::BTreeSet;
use std::mem;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

/// The field order sorts the routes within a prefix directly after that prefix. It is packed, since
/// there is one for each route and each leak guard.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(Rust, packed)]
pub struct Entry<P = IpNet> {
    pub prefix: P,
    pub table: u32,
    pub metric: u32,
    pub info: u32,
}

impl<P> Entry<P> {
    fn with<Q>(self, prefix: Q) -> Entry<Q> {
        Entry {
            prefix,
            table: self.table,
            metric: self.metric,
            info: self.info,
        }
    }
}

#[derive(Default)]
pub struct Entries {
    v4: BTreeSet<Entry<Ipv4Net>>,
    v6: BTreeSet<Entry<Ipv6Net>>,
}

impl Entries {
    /// Returns whether the entry is new.
    pub fn insert(&mut self, entry: Entry) -> bool {
        match entry.prefix {
            IpNet::V4(net) => self.v4.insert(entry.with(net)),
            IpNet::V6(net) => self.v6.insert(entry.with(net)),
        }
    }

    pub fn remove(&mut self, entry: Entry) {
        match entry.prefix {
            IpNet::V4(net) => self.v4.remove(&entry.with(net)),
            IpNet::V6(net) => self.v6.remove(&entry.with(net)),
        };
    }

    /// Returns the entries from `first` to `last` inclusive. Both must be of one family.
    pub fn between(&self, first: IpNet, last: IpNet) -> impl Iterator<Item = Entry> {
        let (v4, v6) = match (first, last) {
            (IpNet::V4(first), IpNet::V4(last)) => (Some(range(&self.v4, first, last)), None),
            (IpNet::V6(first), IpNet::V6(last)) => (None, Some(range(&self.v6, first, last))),
            _ => (None, None),
        };
        v4.into_iter().flatten().chain(v6.into_iter().flatten())
    }

    /// Rebuilds the trees, whose nodes are half empty after the sorted inserts of a dump.
    pub fn compact(&mut self) {
        self.v4 = mem::take(&mut self.v4).into_iter().collect();
        self.v6 = mem::take(&mut self.v6).into_iter().collect();
    }
}

fn range<P: Copy + Ord + Into<IpNet>>(
    all: &BTreeSet<Entry<P>>,
    first: P,
    last: P,
) -> impl Iterator<Item = Entry> {
    let bound = |prefix, rest| Entry {
        prefix,
        table: rest,
        metric: rest,
        info: rest,
    };
    let found = all.range(bound(first, 0)..=bound(last, u32::MAX));
    found.map(|entry| entry.with(entry.prefix.into()))
}
