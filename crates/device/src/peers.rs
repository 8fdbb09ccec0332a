//! A device's peers: one record for each, found by ID, public key or allowed IP.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use tightwire_config as config;
use tightwire_packet::PrefixTable;
use tightwire_protocol::{Instant, PeerId, PresharedKey, PublicKey};

use crate::allowed_ips::{AllowedIps, Owner};
use crate::dns::Resolution;
use crate::prefix_list::PrefixList;
use crate::routes::PeerRoute;
use crate::{Change, PrefixChange};

/// Numbers peers as they are added, because `wg show` lists them in that order.
type Serial = u64;

/// All that a device stores about a peer, apart from the protocol's handshake state.
pub struct Peer {
    pub public_key: PublicKey,
    pub(crate) preshared_key: Option<PresharedKey>,
    /// The endpoint as it was configured. The peer may have roamed since.
    pub(crate) endpoint: Option<config::Endpoint>,
    pub keepalive: Option<u16>,
    /// Present if `endpoint` is a host name.
    pub(crate) resolution: Option<Box<Resolution>>,
    /// Present once the peer's address is known.
    pub(crate) route: Option<Box<PeerRoute>>,
    /// When the peer was restored as active. It counts as active until its handshake has had time
    /// to complete, so that a second crash does not forget it.
    pub(crate) restored_at: Option<Instant>,
    prefixes: PrefixList,
    serial: Serial,
}

impl Peer {
    pub fn prefixes(&self) -> impl Iterator<Item = IpNet> {
        self.prefixes.iter()
    }

    pub(crate) fn settings(&self, name: Option<String>) -> config::Peer {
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

#[derive(Default)]
pub struct Peers {
    /// Indexed by ID. The records are boxed, so that a growing table leaves no copies of keys.
    records: Vec<Option<Box<Peer>>>,
    ids: HashMap<PublicKey, PeerId>,
    order: BTreeMap<Serial, PeerId>,
    allowed_ips: AllowedIps,
    last_serial: Serial,
}

impl Peers {
    /// The table that the lanes have.
    pub fn allowed_ips(&self) -> &PrefixTable<PeerId> {
        self.allowed_ips.table()
    }

    pub fn count(&self) -> usize {
        self.ids.len()
    }

    pub(crate) fn prefix_count(&self) -> usize {
        self.allowed_ips.len()
    }

    pub fn id(&self, key: &PublicKey) -> Option<PeerId> {
        self.ids.get(key).copied()
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.records.get(id.0 as usize)?.as_deref()
    }

    pub(crate) fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.records.get_mut(id.0 as usize)?.as_deref_mut()
    }

    /// In the order in which the peers were added.
    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &Peer)> {
        (self.order.values()).filter_map(|&id| Some((id, self.get(id)?)))
    }

    /// The peers that have a route, in the order of their IDs.
    pub(crate) fn routes_mut(&mut self) -> impl Iterator<Item = &mut PeerRoute> {
        (self.records.iter_mut().flatten()).filter_map(|peer| peer.route.as_deref_mut())
    }

    /// The longest allowed prefix that contains the address, and its peer.
    pub fn find(&self, address: IpAddr) -> Option<(IpNet, PeerId)> {
        self.allowed_ips.longest_match(address.into())
    }

    /// The error names the limit that `change` would exceed. Peers and prefixes that it removes
    /// one by one still count.
    pub(crate) fn check_limits(
        &self,
        change: &Change,
        max_peers: usize,
        max_prefixes: usize,
    ) -> Result<(), String> {
        let none = Self::default();
        let present = if change.replaces_peers { &none } else { self };
        let listed = change.peers.iter().filter(|it| !it.removes);
        let keys = (listed.clone().filter(|it| !it.only_updates)).map(|it| it.public_key);
        let room = max_peers.saturating_sub(present.count());
        if !fits(keys, |key| present.id(key).is_none(), room) {
            return Err(format!("{max_peers} peers"));
        }
        let added = |change: &PrefixChange| match *change {
            PrefixChange::Add(net) => Some(net),
            PrefixChange::Remove(_) => None,
        };
        let nets = listed.flat_map(|it| &it.prefixes).filter_map(added);
        let room = max_prefixes.saturating_sub(present.prefix_count());
        if !fits(nets, |&net| present.allowed_ips.owner(net).is_none(), room) {
            return Err(format!("{max_prefixes} prefixes"));
        }
        Ok(())
    }

    pub(crate) fn insert(&mut self, id: PeerId, public_key: PublicKey) {
        self.last_serial += 1;
        let peer = Peer {
            public_key,
            preshared_key: None,
            endpoint: None,
            keepalive: None,
            resolution: None,
            route: None,
            restored_at: None,
            prefixes: PrefixList::default(),
            serial: self.last_serial,
        };
        self.ids.insert(public_key, id);
        self.order.insert(peer.serial, id);
        let index = id.0 as usize;
        (self.records).resize_with(self.records.len().max(index + 1), || None);
        self.records[index] = Some(Box::new(peer));
    }

    pub(crate) fn remove(&mut self, id: PeerId) -> Option<Box<Peer>> {
        self.change_prefixes(id, true, &[]);
        let peer = self.records.get_mut(id.0 as usize)?.take()?;
        self.ids.remove(&peer.public_key);
        self.order.remove(&peer.serial);
        Some(peer)
    }

    pub(crate) fn change_prefixes(&mut self, id: PeerId, replaces: bool, changes: &[PrefixChange]) {
        let Some(peer) = self.get(id) else {
            return;
        };
        if replaces {
            if (peer.prefixes().map(PrefixChange::Add)).eq(changes.iter().copied()) {
                return;
            }
            let old: Vec<_> = peer.prefixes().collect();
            old.into_iter().for_each(|net| self.assign(net, None));
        }
        if let Some(peer) = self.get_mut(id) {
            peer.prefixes.expect(changes.len());
        }
        for &change in changes {
            let owns = |net| self.allowed_ips.owner(net) == Some(id);
            match change {
                PrefixChange::Add(net) if !owns(net) => self.assign(net, Some(id)),
                PrefixChange::Remove(net) if owns(net) => self.assign(net, None),
                _ => {}
            }
        }
    }

    pub(crate) fn take_new_table(&mut self) -> Option<Arc<PrefixTable<PeerId>>> {
        self.allowed_ips.take_new_table()
    }

    fn assign(&mut self, net: IpNet, to: Option<PeerId>) {
        let owner = to.and_then(|peer| {
            let position = self.get_mut(peer)?.prefixes.push(net);
            Some(Owner { peer, position })
        });
        if let Some(Owner { peer, position }) = self.allowed_ips.set_owner(net, owner)
            && let Some(Some(previous)) = self.records.get_mut(peer.0 as usize)
        {
            let note_move = |net, position| self.allowed_ips.set_position(net, position);
            previous.prefixes.remove(position, note_move);
        }
    }
}

/// Whether `items` has at most `room` distinct new ones.
fn fits<T: Eq + Hash>(
    items: impl Iterator<Item = T> + Clone,
    is_new: impl Fn(&T) -> bool,
    room: usize,
) -> bool {
    items.clone().count() <= room || items.filter(is_new).collect::<HashSet<_>>().len() <= room
}

#[cfg(test)]
mod tests {
    use PrefixChange::{Add, Remove};

    use super::*;
    use crate::PeerChange;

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
            assert_eq!(peers.check_limits(&change, 2, 3), outcome, "{listed:?}");
        }
    }

    #[test]
    fn prefixes_keep_their_order_through_any_changes() {
        use rand::{RngExt, SeedableRng, rngs::StdRng};

        let (mut rng, mut peers) = (StdRng::seed_from_u64(1), Peers::default());
        let mut expected = [Vec::new(), Vec::new()];
        for id in 0..2 {
            peers.insert(PeerId(id), PublicKey::from_bytes([id as u8; 32]));
        }
        for _ in 0..5000 {
            let net = IpNet::new_assert([10, 0, 0, rng.random_range(0..20)].into(), 32);
            let (id, adds) = (rng.random_range(0..2), rng.random_bool(0.6));
            let change = if adds { Add(net) } else { Remove(net) };
            peers.change_prefixes(PeerId(id as u32), false, &[change]);
            if !adds {
                expected[id].retain(|it| *it != net);
            } else if !expected[id].contains(&net) {
                expected[1 - id].retain(|it| *it != net);
                expected[id].push(net);
            }
            let lists = peers.iter().map(|(_, it)| Vec::from_iter(it.prefixes()));
            assert_eq!(Vec::from_iter(lists), expected);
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
