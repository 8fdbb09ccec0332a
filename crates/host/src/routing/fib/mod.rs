//! A copy of the kernel's routes, flattened with its rules into one way for each destination.
//!
//! The address space is cut into shards of a few thousand routes, and a change has only its own
//! shards flattened anew.

mod entries;
mod ways;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_EXCL, NLM_F_REPLACE};
use tightwire_dataplane::{Routes, Shard};
use tightwire_packet::PrefixTable;

use super::policy::{Policy, everything};
use super::{View, mtu_of};
use crate::netlink::{Route, Via};
use entries::{Entries, Entry};
use ways::{Ways, way_of};

/// Flattening this many takes about a millisecond.
const SHARD_ROUTES: usize = if cfg!(test) { 4 } else { 4096 };
/// Names no way, and so leaves a packet to Linux.
const IN_DOUBT: u32 = u32::MAX;

/// The routes at one moment.
#[derive(Clone, Default)]
pub struct Table {
    pub(super) routes: Arc<Routes>,
    /// By the numbers in `routes`.
    pub(super) ways: Vec<Option<Arc<Route>>>,
    pub(super) policy: Arc<Policy>,
    /// The IPv4 `local` and `broadcast` routes, except those for a device's own address.
    pub(super) local_routes: Arc<BTreeSet<Entry>>,
}

impl Table {
    /// The MTU of the narrowest route through a device.
    pub fn least_mtu(&self, device: u32) -> u16 {
        let ways = self.ways.iter().flatten();
        let through = ways.filter(|way| way.devices().any(|it| it == device));
        through.map(|way| mtu_of(way)).min().unwrap_or(u16::MAX)
    }

    /// Whether Linux takes further IPv4 addresses for its own than the view lists, as by a `local`
    /// route or a broadcast address that was set by hand.
    pub fn has_unlisted_local_addresses(&self, view: &View) -> bool {
        let listed = view.broadcast_addresses();
        let is_listed = |net: IpNet| net.prefix_len() == 32 && listed.contains(&net.addr());
        !self.local_routes.iter().all(|it| is_listed(it.prefix))
    }

    /// Whether the lane cannot tell what the reverse-path filter would say.
    pub fn hides_reverse_paths(&self) -> bool {
        self.policy.depends_on_device
    }
}

/// An event does not say enough about what the kernel has done, so only a dump can tell.
#[derive(Debug, PartialEq, Eq)]
pub struct Unsure;

pub struct Fib {
    entries: Entries,
    ways: Ways,
    policy: Arc<Policy>,
    local_routes: Arc<BTreeSet<Entry>>,
    /// They cover all addresses, each once. Those that are out of date have no table.
    shards: BTreeMap<IpNet, Option<Shard>>,
    /// Flattening goes on below this one, so that changes elsewhere cannot starve a shard.
    last_flattened: IpNet,
}

impl Fib {
    pub fn new(policy: Policy) -> Self {
        Self {
            entries: Entries::default(),
            ways: Ways::default(),
            policy: Arc::new(policy),
            local_routes: Arc::default(),
            shards: [true, false].map(|ipv4| (everything(ipv4), None)).into(),
            last_flattened: everything(true),
        }
    }

    pub(crate) fn set_policy(&mut self, policy: Policy) {
        self.policy = Arc::new(policy);
        self.shards.values_mut().for_each(|shard| *shard = None);
    }

    pub(crate) fn has_way(&self, is_wanted: impl Fn(&Route) -> bool) -> bool {
        self.ways.all().iter().flatten().any(|way| is_wanted(way))
    }

    /// Adds a route beside any that it ties with.
    pub fn insert(&mut self, route: Route) {
        if is_never_forwarded(route.destination) {
            return;
        }
        let (prefix, table, metric) = (route.destination, route.table, route.metric);
        let adds_local_addresses = adds_local_addresses(&route);
        let way = self.ways.acquire(way_of(route));
        let entry = Entry {
            prefix,
            table,
            metric,
            way,
        };
        if self.entries.insert(entry) {
            if adds_local_addresses {
                Arc::make_mut(&mut self.local_routes).insert(entry);
            }
            self.outdate(prefix);
        } else {
            self.ways.release(way);
        }
    }

    /// To be called after a dump.
    pub(crate) fn compact(&mut self) {
        self.entries.compact();
    }

    pub(crate) fn insert_if_unknown(&mut self, route: Route) {
        if self.ties(&route).is_empty() {
            self.insert(route);
        }
    }

    /// Follows an event about a new route, which has these `NLM_F_*` flags.
    pub fn add(&mut self, route: Route, flags: u16) -> Result<(), Unsure> {
        let ties = self.ties(&route);
        let is_selective = |tie: &Entry| self.ways.get(tie.way).is_selective;
        let is_plain = !route.is_selective && !ties.iter().any(is_selective);
        // IPv6 announces a new member by the whole route.
        let has_grown = route.destination.addr().is_ipv6() && is_multipath(&route);
        if flags & NLM_F_EXCL != 0 && is_plain {
            ties.into_iter().for_each(|tie| self.forget(tie));
        } else if flags & NLM_F_REPLACE != 0 || has_grown {
            match ties[..] {
                [] => {}
                [tie] if is_plain && flags & NLM_F_REPLACE != 0 => self.forget(tie),
                [tie] if is_plain && is_part_of(self.ways.get(tie.way), &route) => self.forget(tie),
                _ => return Err(Unsure),
            }
        }
        self.insert(route);
        Ok(())
    }

    /// Follows an event about a deleted route. If that `may_be_old`, a dump has overtaken it.
    pub fn remove(&mut self, route: Route, may_be_old: bool) -> Result<(), Unsure> {
        let ties = self.ties(&route);
        let number = self.ways.number_of(&way_of(route));
        // IPv6 announces the loss of a member by that member.
        let may_have_shrunk =
            |tie: &Entry| tie.prefix.addr().is_ipv6() && is_multipath(self.ways.get(tie.way));
        match ties.iter().find(|tie| Some(tie.way) == number) {
            Some(&entry) => self.forget(entry),
            None if ties.iter().any(|tie| !may_be_old || may_have_shrunk(tie)) => {
                return Err(Unsure);
            }
            None => {}
        }
        Ok(())
    }

    /// Brings shards up to date until about `budget` routes are done. Returns whether all are.
    pub fn flatten(&mut self, mut budget: usize) -> bool {
        let outdated = self.shards.iter().filter(|(_, table)| table.is_none());
        let mut outdated: Vec<_> = outdated.map(|(&shard, _)| shard).collect();
        let done = outdated.partition_point(|&shard| shard < self.last_flattened);
        outdated.rotate_left(done);
        while budget > 0
            && let Some(shard) = outdated.pop()
        {
            let routes = self.within(shard).take(SHARD_ROUTES + 1).count();
            if routes > SHARD_ROUTES
                && let Ok(halves) = shard.subnets(shard.prefix_len() + 1)
            {
                self.shards.remove(&shard);
                self.shards.extend(halves.map(|half| (half, None)));
                outdated.extend(halves);
            } else {
                self.shards.insert(shard, Some(Arc::new(self.flat(shard))));
                self.last_flattened = shard;
                budget = budget.saturating_sub(routes);
            }
        }
        outdated.is_empty()
    }

    /// It lacks the shards that are out of date.
    pub fn table(&self) -> Table {
        let shards = self.shards.iter();
        let current = shards.filter_map(|(&shard, table)| Some((shard, table.clone()?)));
        Table {
            routes: Arc::new(current.collect()),
            ways: self.ways.all().to_vec(),
            policy: Arc::clone(&self.policy),
            local_routes: Arc::clone(&self.local_routes),
        }
    }

    fn flat(&self, shard: IpNet) -> PrefixTable<u32> {
        let around = std::iter::successors(shard.supernet(), IpNet::supernet);
        let around = around.flat_map(|prefix| self.entries.between(prefix, prefix));
        let mut entries: Vec<_> = around.chain(self.within(shard)).collect();
        entries.sort();
        let by_prefix = entries.chunk_by(|a, b| (a.prefix, a.table) == (b.prefix, b.table));
        // A rule may cut several prefixes down to the same one. The longest must then come first.
        let ranked = by_prefix.rev().flat_map(|rivals| {
            let (Entry { prefix, table, .. }, way) = (rivals[0], self.winner(rivals));
            let is_suppressible = way != IN_DOUBT && self.ways.get(way).devices().next().is_some();
            let uses = self.policy.uses(table, prefix, is_suppressible);
            uses.map(move |(rank, part)| (rank, part, way))
        });
        let doubts = self.policy.doubts.iter();
        PrefixTable::from_ranked(ranked.chain(doubts.map(|&(rank, net)| (rank, net, IN_DOUBT))))
    }

    /// The way that always wins among the routes for one prefix, which are in the order of metrics.
    fn winner(&self, rivals: &[Entry]) -> u32 {
        let (first, way) = (rivals[0], self.ways.get(rivals[0].way));
        let is_tied = rivals.get(1).is_some_and(|it| it.metric == first.metric);
        let is_selective = rivals.iter().any(|it| self.ways.get(it.way).is_selective);
        // An address on two devices has two local routes, which agree.
        let is_sure = way.via == Via::Local || !(is_tied || is_selective || way.is_conditional);
        if is_sure { first.way } else { IN_DOUBT }
    }

    fn within(&self, prefix: IpNet) -> impl Iterator<Item = Entry> {
        self.entries.between(prefix, prefix.broadcast().into())
    }

    /// The routes with the same table, destination and metric.
    fn ties(&self, route: &Route) -> Vec<Entry> {
        let rivals = self.entries.between(route.destination, route.destination);
        let is_tie = |entry: &Entry| (entry.table, entry.metric) == (route.table, route.metric);
        rivals.filter(is_tie).collect()
    }

    fn forget(&mut self, entry: Entry) {
        self.entries.remove(entry);
        if self.local_routes.contains(&entry) {
            Arc::make_mut(&mut self.local_routes).remove(&entry);
        }
        self.ways.release(entry.way);
        self.outdate(entry.prefix);
    }

    fn outdate(&mut self, prefix: IpNet) {
        let up_to_its_end = self.shards.range_mut(..=IpNet::from(prefix.broadcast()));
        let overlaps = |shard: &IpNet| shard.contains(&prefix) || prefix.contains(shard);
        let touched = up_to_its_end.rev().take_while(|(shard, _)| overlaps(shard));
        touched.for_each(|(_, table)| *table = None);
    }
}

/// Link-local and multicast. Every device has such routes, which would tie it to the table.
fn is_never_forwarded(prefix: IpNet) -> bool {
    matches!(prefix, IpNet::V6(net) if net.prefix_len() >= 8
        && (net.addr().is_multicast() || net.prefix_len() >= 10 && net.addr().is_unicast_link_local()))
}

/// The XDP program knows the devices' addresses and 127.0.0.0/8 without their routes.
fn adds_local_addresses(route: &Route) -> bool {
    let net = route.destination;
    let is_known = route.source.map(IpNet::from) == Some(net) || net.addr().is_loopback();
    route.via == Via::Local && net.addr().is_ipv4() && !is_known
}

fn is_multipath(route: &Route) -> bool {
    matches!(route.via, Via::Multipath(_))
}

fn is_part_of(part: &Route, whole: &Route) -> bool {
    let has = |device, gateway| {
        matches!(&whole.via, Via::Multipath(members)
            if members.iter().any(|it| (it.device, it.gateway) == (device, gateway)))
    };
    match &part.via {
        &Via::Device { index, gateway } => has(index, gateway),
        Via::Multipath(members) => members.iter().all(|it| has(it.device, it.gateway)),
        _ => false,
    }
}

#[cfg(test)]
mod tests;
