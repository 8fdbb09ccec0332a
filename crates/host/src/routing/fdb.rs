//! A copy of the bridges' forwarding databases, as far as the fast path needs them.
//!
//! A VLAN-aware bridge has a local entry for each port and VLAN, which can make half a million. So
//! only the hosts behind accelerated members are copied, and local entries are asked for singly.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use tightwire_protocol::Instant;
use tightwire_sys::clock;
use tightwire_xdp_abi::MAX_FDB_ENTRIES;

use super::Changes;
use crate::netlink::{FdbEntry, FdbKey, Link, LinkKind, Netlink};

/// Linux announces an entry only once. One that the copy had no room for, or that a dump skipped
/// because another was deleted meanwhile, is found by dumping again at this interval.
const DUMP_INTERVAL: Duration = Duration::from_secs(60);

/// A host behind a member of a bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Station {
    pub member: u32,
    /// The bridge has seen a frame from the host at this time, and perhaps later.
    pub seen: Instant,
}

#[derive(Default)]
pub struct Fdb {
    /// At most [`MAX_FDB_ENTRIES`].
    stations: BTreeMap<FdbKey, Station>,
    /// The members whose stations are copied.
    members: BTreeSet<u32>,
    /// The local entries for the MACs of the bridges and of the VLANs on them.
    local: BTreeSet<FdbKey>,
    next_dump: Instant,
}

impl Fdb {
    /// A copy that has only the local entries.
    pub fn of_local_entries(links: &BTreeMap<u32, Link>, netlink: &mut Netlink) -> Self {
        let mut fdb = Self::default();
        fdb.read_local(links, netlink);
        fdb
    }

    pub fn stations(&self) -> impl Iterator<Item = (FdbKey, Station)> {
        self.stations.iter().map(|(&key, &station)| (key, station))
    }

    /// The member that a host is behind, if that member's stations are copied.
    pub fn member(&self, key: FdbKey) -> Option<u32> {
        self.stations.get(&key).map(|it| it.member)
    }

    /// Whether the bridge hands a frame for a device's own MAC to this host, and to no port.
    pub fn is_local(&self, key: FdbKey) -> bool {
        self.local.contains(&key)
    }

    /// Applies an event about an entry that has been added or changed, or else deleted.
    pub(super) fn handle(&mut self, key: FdbKey, entry: FdbEntry, is_deleted: bool) -> Changes {
        let old = self.stations.remove(&key).map(|it| it.member);
        if !is_deleted {
            self.insert(key, entry);
        }
        Changes {
            devices: entry == FdbEntry::Local || self.is_local(key),
            neighbours: old != self.member(key),
        }
    }

    /// Copies the stations of these members from now on. Returns whether any station has changed.
    pub(super) fn follow(&mut self, members: &BTreeSet<u32>, netlink: &mut Netlink) -> bool {
        let (now, old) = (clock::now(), &self.members);
        if members == old && (now < self.next_dump || members.is_empty()) {
            return false;
        }
        let places = |fdb: &Self| Vec::from_iter(fdb.stations().map(|(key, it)| (key, it.member)));
        let before = places(self);
        // The known stations stay, since this dump too may skip one. Deletions come as events.
        let is_due = now >= self.next_dump;
        if is_due {
            self.next_dump = now + DUMP_INTERVAL;
        }
        self.members.retain(|it| members.contains(it));
        (self.stations).retain(|_, it| self.members.contains(&it.member));
        for &member in members {
            // The next call tries again. A member that has gone is not asked for by then.
            if (self.members.insert(member) || is_due) && self.dump(member, netlink).is_err() {
                self.members.remove(&member);
                self.stations.retain(|_, it| it.member != member);
            }
        }
        places(self) != before
    }

    /// For lost events. The next call of [`Self::follow`] reads the stations again.
    pub(super) fn forget_stations(&mut self) {
        self.members.clear();
        self.stations.clear();
    }

    pub(super) fn read_local(&mut self, links: &BTreeMap<u32, Link>, netlink: &mut Netlink) {
        let own_entry = |device: &Link| {
            let key = fdb_key(links, device, device.mac?)?;
            let is_shared = links.get(&key.bridge)?.bridge?.has_shared_local_entries;
            let shared = FdbKey { vlan: 0, ..key };
            let entry = netlink.fdb_entry(key);
            let entry = entry.or_else(|| is_shared.then(|| netlink.fdb_entry(shared))?);
            (entry == Some(FdbEntry::Local)).then_some(key)
        };
        self.local = links.values().filter_map(own_entry).collect();
    }

    fn dump(&mut self, member: u32, netlink: &mut Netlink) -> io::Result<()> {
        netlink.for_each_fdb_entry(member, |key, entry| self.insert(key, entry))
    }

    fn insert(&mut self, key: FdbKey, entry: FdbEntry) {
        if let FdbEntry::Behind { member, age } = entry
            && self.members.contains(&member)
            && self.stations.len() < MAX_FDB_ENTRIES as usize
        {
            let seen = clock::now()
                .as_nanos()
                .saturating_sub(age.as_nanos() as u64);
            let seen = Instant::from_nanos(seen);
            self.stations.insert(key, Station { member, seen });
        }
    }
}

/// The entry that a bridge looks up when `device` sends to `mac`. Returns `None` unless the device
/// is a bridge or a VLAN on one, and the bridge accepts its frames.
pub fn fdb_key(links: &BTreeMap<u32, Link>, device: &Link, mac: [u8; 6]) -> Option<FdbKey> {
    let (bridge, tag) = match device.kind {
        LinkKind::Vlan(id) => (links.get(&device.lower?)?, Some(id?)),
        _ => (device, None),
    };
    Some(FdbKey {
        bridge: bridge.index,
        vlan: bridge.fdb_vlan(tag)?,
        mac,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: u32) -> FdbKey {
        let [a, b, c, d] = number.to_be_bytes();
        FdbKey {
            bridge: 1,
            vlan: 0,
            mac: [2, 0, a, b, c, d],
        }
    }

    fn behind(member: u32) -> FdbEntry {
        let age = Duration::ZERO;
        FdbEntry::Behind { member, age }
    }

    #[test]
    fn a_full_copy_takes_no_new_host_but_follows_those_that_move() {
        let mut fdb = Fdb {
            members: [2, 3].into(),
            ..Fdb::default()
        };
        for number in 0..=MAX_FDB_ENTRIES {
            fdb.handle(key(number), behind(2), false);
        }
        assert_eq!(fdb.member(key(MAX_FDB_ENTRIES)), None);
        assert!(!fdb.handle(key(0), behind(2), false).neighbours);
        assert!(fdb.handle(key(0), behind(3), false).neighbours);
        assert_eq!(fdb.member(key(0)), Some(3));
        for (number, entry) in [
            (0, behind(4)),
            (1, FdbEntry::Unusable),
            (2, FdbEntry::Local),
        ] {
            assert!(fdb.handle(key(number), entry, false).neighbours);
            assert_eq!(fdb.member(key(number)), None);
        }
    }
}
