//! A tunnel's peers as they were set, and who has which prefix.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;

use ipnet::IpNet;
use tightwire_config as config;
use tightwire_packet::PrefixTable;
use tightwire_protocol::{PeerId, PresharedKey, PublicKey};

use crate::daemon::change::{Change, PrefixChange};

/// Peers and prefixes are listed in the order in which they came.
type Serial = u64;

pub struct Peer {
    pub public_key: PublicKey,
    pub preshared_key: Option<PresharedKey>,
    /// It may have roamed since.
    pub endpoint: Option<config::Endpoint>,
    pub keepalive: Option<u16>,
    prefixes: BTreeMap<Serial, IpNet>,
    serial: Serial,
}

impl Peer {
    pub fn prefixes(&self) -> impl Iterator<Item = IpNet> {
        self.prefixes.values().copied()
    }

    pub fn settings(&self, name: Option<String>) -> config::Peer {
        config::Peer {
            name,
            public_key: self.public_key,
            preshared_key: self.preshared_key.clone(),
            endpoint: self.endpoint.clone(),
            allowed_ips: self.prefixes().collect(),
            persistent_keepalive: self.keepalive,
        }
    }
}

/// Packed, since there is one for each prefix.
#[derive(Clone, Copy)]
#[repr(Rust, packed(2))]
struct Owner {
    id: PeerId,
    serial: Serial,
}

#[derive(Default)]
pub struct Peers {
    /// Boxed, so that a growing table leaves no copies of secrets behind.
    by_id: HashMap<PeerId, Box<Peer>>,
    ids: HashMap<PublicKey, PeerId>,
    order: BTreeMap<Serial, PeerId>,
    owners: HashMap<IpNet, Owner>,
    serials: Serial,
    has_new_table: bool,
}

impl Peers {
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn prefix_count(&self) -> usize {
        self.owners.len()
    }

    pub fn id(&self, key: &PublicKey) -> Option<PeerId> {
        self.ids.get(key).copied()
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.by_id.get(&id).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.by_id.get_mut(&id).map(Box::as_mut)
    }

    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &Peer)> {
        self.order.values().map(|id| (*id, &*self.by_id[id]))
    }

    /// The error is the limit that `change` would exceed. What it removes one by one makes no room.
    pub fn check_room(
        &self,
        change: &Change,
        most_peers: usize,
        most_prefixes: usize,
    ) -> Result<(), String> {
        let none = Self::default();
        let kept = if change.replaces_peers { &none } else { self };
        let staying = change.peers.iter().filter(|it| !it.removes);
        let keys = (staying.clone().filter(|it| !it.only_updates)).map(|it| it.public_key);
        if !has_room(&kept.ids, keys, most_peers) {
            return Err(format!("{most_peers} peers"));
        }
        let nets = staying
            .flat_map(|it| &it.prefixes)
            .filter_map(|it| match it {
                PrefixChange::Add(net) => Some(*net),
                PrefixChange::Remove(_) => None,
            });
        if !has_room(&kept.owners, nets, most_prefixes) {
            return Err(format!("{most_prefixes} prefixes"));
        }
        Ok(())
    }

    pub fn insert(&mut self, id: PeerId, public_key: PublicKey) {
        self.serials += 1;
        let peer = Peer {
            public_key,
            preshared_key: None,
            endpoint: None,
            keepalive: None,
            prefixes: BTreeMap::new(),
            serial: self.serials,
        };
        self.ids.insert(public_key, id);
        self.order.insert(peer.serial, id);
        self.by_id.insert(id, Box::new(peer));
    }

    pub fn remove(&mut self, id: PeerId) {
        self.change_prefixes(id, true, &[]);
        if let Some(peer) = self.by_id.remove(&id) {
            self.ids.remove(&peer.public_key);
            self.order.remove(&peer.serial);
        }
    }

    pub fn change_prefixes(&mut self, id: PeerId, replaces: bool, changes: &[PrefixChange]) {
        let Some(peer) = self.by_id.get(&id) else {
            return;
        };
        if replaces {
            if peer
                .prefixes()
                .map(PrefixChange::Add)
                .eq(changes.iter().copied())
            {
                return;
            }
            let old: Vec<_> = peer.prefixes().collect();
            old.into_iter().for_each(|net| self.assign(net, None));
        }
        for &change in changes {
            match change {
                PrefixChange::Add(net) if self.owner(net) != Some(id) => self.assign(net, Some(id)),
                PrefixChange::Remove(net) if self.owner(net) == Some(id) => self.assign(net, None),
                _ => {}
            }
        }
    }

    /// The longest prefix that has the address, and its peer.
    pub fn find(&self, address: std::net::IpAddr) -> Option<(IpNet, PeerId)> {
        let mut nets = std::iter::successors(Some(IpNet::from(address)), IpNet::supernet);
        nets.find_map(|net| Some((net, self.owner(net)?)))
    }

    /// For the lanes, if any prefix has changed since the last call.
    pub fn take_new_table(&mut self) -> Option<PrefixTable<PeerId>> {
        let entries = self.owners.iter().map(|(&net, owner)| (0, net, owner.id));
        std::mem::take(&mut self.has_new_table).then(|| PrefixTable::from_ranked(entries))
    }

    fn owner(&self, net: IpNet) -> Option<PeerId> {
        self.owners.get(&net).map(|owner| owner.id)
    }

    fn assign(&mut self, net: IpNet, to: Option<PeerId>) {
        self.has_new_table = true;
        if let Some(Owner { id: old, serial }) = self.owners.remove(&net)
            && let Some(old) = self.by_id.get_mut(&old)
        {
            old.prefixes.remove(&serial);
        }
        if let Some(id) = to
            && let Some(peer) = self.by_id.get_mut(&id)
        {
            self.serials += 1;
            let serial = self.serials;
            peer.prefixes.insert(serial, net);
            self.owners.insert(net, Owner { id, serial });
        }
    }
}

fn has_room<K: Eq + Hash, V>(
    present: &HashMap<K, V>,
    added: impl Iterator<Item = K> + Clone,
    limit: usize,
) -> bool {
    let room = limit.saturating_sub(present.len());
    let new = added.clone().filter(|key| !present.contains_key(key));
    added.count() <= room || new.collect::<HashSet<_>>().len() <= room
}

#[cfg(test)]
mod tests {
    use PrefixChange::{Add, Remove};

    use super::*;
    use crate::daemon::change::PeerChange;

    #[test]
    fn only_new_peers_and_prefixes_count_against_the_limits() {
        let key = |number| PublicKey::from_bytes([number; 32]);
        let net = |number| IpNet::new_assert([10, 0, 0, number].into(), 32);
        let mut peers = Peers::default();
        peers.insert(PeerId(0), key(0));
        peers.change_prefixes(PeerId(0), false, &[Add(net(0))]);
        for (replaces_peers, listed, outcome) in [
            (false, &[(0, 0), (1, 1), (1, 1), (1, 2)][..], Ok(())),
            (false, &[(1, 1), (2, 1)], Err("2 peers")),
            (true, &[(1, 1), (2, 2), (2, 3)], Ok(())),
            (false, &[(0, 1), (0, 2), (0, 3)], Err("3 prefixes")),
        ] {
            let peer = |&(k, n): &(u8, u8)| PeerChange::new(key(k)).with_prefixes(&[net(n)]);
            let change = Change {
                replaces_peers,
                peers: listed.iter().map(peer).collect(),
                ..Change::default()
            };
            let outcome = outcome.map_err(String::from);
            assert_eq!(peers.check_room(&change, 2, 3), outcome, "{listed:?}");
        }
    }

    #[test]
    fn a_prefix_has_one_peer_and_the_table_changes_only_with_it() {
        let [wide, narrow]: [IpNet; 2] =
            ["10.0.0.0/8", "10.1.0.0/16"].map(|it| it.parse().unwrap());
        let (mut peers, a, b) = (Peers::default(), PeerId(1), PeerId(0));
        peers.insert(a, PublicKey::from_bytes([1; 32]));
        peers.insert(b, PublicKey::from_bytes([2; 32]));
        peers.change_prefixes(a, false, &[Add(narrow), Add(wide), Add(narrow)]);
        assert!(peers.take_new_table().is_some());

        peers.change_prefixes(a, true, &[Add(narrow), Add(wide)]);
        peers.change_prefixes(b, false, &[Remove(wide)]);
        assert!(peers.take_new_table().is_none());

        peers.change_prefixes(b, false, &[Add(narrow)]);
        let lists: Vec<Vec<_>> = peers
            .iter()
            .map(|(_, it)| it.prefixes().collect())
            .collect();
        assert_eq!(lists, [[wide], [narrow]]);
        assert_eq!(peers.find(narrow.addr()), Some((narrow, b)));
        peers.remove(b);
        assert_eq!(
            peers.take_new_table().unwrap().lookup(narrow.addr()),
            Some(&a)
        );
    }
}
