//! A copy of the kernel's routes, flattened with its rules into one result for each destination.
//!
//! The address space is divided into shards of a few thousand routes, and a change flattens only
//! the shards that it touches.

mod corrections;
mod entries;
mod infos;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_EXCL, NLM_F_REPLACE};
use tightwire_dataplane::{Routes, Shard};
use tightwire_packet::PrefixTable;

use super::policy::{Policy, default_prefix};
use super::{View, mtu_of};
use crate::netlink::{Route, Via};
pub use corrections::{Correction, Corrections};
use entries::{Entries, Entry};
use infos::{FibInfos, info_of};

/// Flattening this many routes takes about a millisecond.
const SHARD_ROUTES: usize = if cfg!(test) { 4 } else { 4096 };
/// A number that no FIB info has, so that the packet takes the kernel path.
const UNDECIDED: u32 = u32::MAX;

/// A snapshot of the routes.
#[derive(Clone, Default)]
pub struct Table {
    pub(super) routes: Arc<Routes>,
    /// Indexed by the numbers in `routes`.
    pub(super) infos: Vec<Option<Arc<Route>>>,
    pub(super) policy: Arc<Policy>,
    /// The IPv4 `local` and `broadcast` routes, except those for a device's own address.
    pub(super) local_routes: Arc<BTreeSet<Entry>>,
    pub corrections: Arc<Corrections>,
}

impl Table {
    /// The table that leaves every packet to Linux, for the time that reading the routes takes.
    pub(super) fn withdrawn(self) -> Self {
        let corrections = match self.corrections.destinations.is_empty() {
            true => self.corrections,
            false => Arc::new(Corrections::all_to_kernel()),
        };
        Self {
            routes: Arc::default(),
            corrections,
            ..self
        }
    }

    /// The lowest MTU among the routes through a device.
    pub fn least_mtu(&self, device: u32) -> u16 {
        let infos = self.infos.iter().flatten();
        let through = infos.filter(|info| info.devices().any(|it| it == device));
        through.map(|info| mtu_of(info)).min().unwrap_or(u16::MAX)
    }

    /// Whether the host has local IPv4 addresses that the view does not list, such as those of a
    /// `local` route or a broadcast address that was set by hand.
    pub fn has_unlisted_local_addresses(&self, view: &View) -> bool {
        let listed = view.broadcast_addresses();
        let is_listed = |net: IpNet| net.prefix_len() == 32 && listed.contains(&net.addr());
        !self.local_routes.iter().all(|it| is_listed(it.prefix))
    }

    /// Whether a rule depends on the input device, so that a lane cannot do the reverse-path check.
    pub fn hides_reverse_paths(&self) -> bool {
        self.policy.depends_on_device
    }
}

/// An event does not describe the kernel's change fully, so the routes must be dumped again.
#[derive(Debug, PartialEq, Eq)]
pub struct NeedsDump;

pub struct Fib {
    entries: Entries,
    infos: FibInfos,
    policy: Arc<Policy>,
    local_routes: Arc<BTreeSet<Entry>>,
    /// The shards cover each address exactly once. An outdated shard has `None`.
    shards: BTreeMap<IpNet, Option<Shard>>,
    /// Flattening resumes below this shard, so that frequent changes cannot starve another shard.
    last_flattened: IpNet,
    /// Empty after a change of the rules or of an IPv6 route.
    corrections: OnceCell<Arc<Corrections>>,
}

impl Fib {
    pub fn new(policy: Policy) -> Self {
        Self {
            entries: Entries::default(),
            infos: FibInfos::default(),
            policy: Arc::new(policy),
            local_routes: Arc::default(),
            shards: [true, false]
                .map(|ipv4| (default_prefix(ipv4), None))
                .into(),
            last_flattened: default_prefix(true),
            corrections: OnceCell::new(),
        }
    }

    pub(crate) fn set_policy(&mut self, policy: Policy) {
        self.policy = Arc::new(policy);
        self.corrections.take();
        self.shards.values_mut().for_each(|shard| *shard = None);
    }

    pub(crate) fn any_info(&self, is_wanted: impl Fn(&Route) -> bool) -> bool {
        self.infos
            .all()
            .iter()
            .flatten()
            .any(|info| is_wanted(info))
    }

    /// Adds a route, and keeps any route with the same table, destination and metric.
    pub fn insert(&mut self, route: Route) {
        if is_never_forwarded(route.destination) {
            return;
        }
        let (prefix, table, metric) = (route.destination, route.table, route.metric);
        let adds_local_addresses = adds_local_addresses(&route);
        let info = self.infos.acquire(info_of(route));
        let entry = Entry {
            prefix,
            table,
            metric,
            info,
        };
        if self.entries.insert(entry) {
            if adds_local_addresses {
                Arc::make_mut(&mut self.local_routes).insert(entry);
            }
            self.outdate(prefix);
        } else {
            self.infos.release(info);
        }
    }

    /// Frees the slack that a dump leaves.
    pub(crate) fn compact(&mut self) {
        self.entries.compact();
    }

    pub(crate) fn insert_if_unknown(&mut self, route: Route) {
        if self.ties(&route).is_empty() {
            self.insert(route);
        }
    }

    /// Applies an event about a new route. `flags` has the event's `NLM_F_*` flags.
    pub fn add(&mut self, route: Route, flags: u16) -> Result<(), NeedsDump> {
        let ties = self.ties(&route);
        let is_selective = |tie: &Entry| self.infos.get(tie.info).is_selective;
        let is_plain = !route.is_selective && !ties.iter().any(is_selective);
        // IPv6 announces a new next hop by sending the whole route.
        let has_grown = route.destination.addr().is_ipv6() && is_multipath(&route);
        if flags & NLM_F_EXCL != 0 && is_plain {
            ties.into_iter().for_each(|tie| self.forget(tie));
        } else if flags & NLM_F_REPLACE != 0 || has_grown {
            match ties[..] {
                [] => {}
                [tie] if is_plain && flags & NLM_F_REPLACE != 0 => self.forget(tie),
                [tie] if is_plain && is_part_of(self.infos.get(tie.info), &route) => {
                    self.forget(tie)
                }
                _ => return Err(NeedsDump),
            }
        }
        self.insert(route);
        Ok(())
    }

    /// Applies an event about a deleted route. If the event `may_be_old`, a later dump has run.
    pub fn remove(&mut self, route: Route, may_be_old: bool) -> Result<(), NeedsDump> {
        let ties = self.ties(&route);
        let number = self.infos.number_of(&info_of(route));
        // IPv6 announces the loss of a next hop by sending only that next hop.
        let may_have_shrunk =
            |tie: &Entry| tie.prefix.addr().is_ipv6() && is_multipath(self.infos.get(tie.info));
        match ties.iter().find(|tie| Some(tie.info) == number) {
            Some(&entry) => self.forget(entry),
            None if ties.iter().any(|tie| !may_be_old || may_have_shrunk(tie)) => {
                return Err(NeedsDump);
            }
            None => {}
        }
        Ok(())
    }

    /// Flattens outdated shards of about `budget` routes. Returns whether none is left.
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

    /// Returns a snapshot, which lacks the outdated shards.
    pub fn table(&self) -> Table {
        let shards = self.shards.iter();
        let current = shards.filter_map(|(&shard, table)| Some((shard, table.clone()?)));
        Table {
            routes: Arc::new(current.collect()),
            infos: self.infos.all().to_vec(),
            policy: Arc::clone(&self.policy),
            local_routes: Arc::clone(&self.local_routes),
            corrections: Arc::clone(
                self.corrections
                    .get_or_init(|| Corrections::of(self).into()),
            ),
        }
    }

    fn flat(&self, shard: IpNet) -> PrefixTable<u32> {
        let around = std::iter::successors(shard.supernet(), IpNet::supernet);
        let around = around.flat_map(|prefix| self.entries.between(prefix, prefix));
        let mut entries: Vec<_> = around.chain(self.within(shard)).collect();
        entries.sort();
        let by_prefix = entries.chunk_by(|a, b| (a.prefix, a.table) == (b.prefix, b.table));
        // A rule may narrow several prefixes to the same prefix. The longest must then come first.
        let ranked = by_prefix.rev().flat_map(|candidates| {
            let (Entry { prefix, table, .. }, info) = (candidates[0], self.winner(candidates));
            let is_suppressible =
                info != UNDECIDED && self.infos.get(info).devices().next().is_some();
            let uses = self.policy.uses(table, prefix, is_suppressible);
            uses.map(move |(rank, part)| (rank, part, info))
        });
        let unmodelled = self.policy.unmodelled.iter();
        PrefixTable::from_ranked(
            ranked.chain(unmodelled.map(|&(rank, net)| (rank, net, UNDECIDED))),
        )
    }

    /// Returns the FIB info that always wins among one prefix's routes, which are sorted by metric.
    fn winner(&self, candidates: &[Entry]) -> u32 {
        let (first, info) = (candidates[0], self.infos.get(candidates[0].info));
        let is_tied = candidates
            .get(1)
            .is_some_and(|it| it.metric == first.metric);
        let is_selective = candidates
            .iter()
            .any(|it| self.infos.get(it.info).is_selective);
        // An address on two devices has two local routes, which agree.
        let is_certain =
            info.via == Via::Local || !(is_tied || is_selective || info.is_conditional);
        if is_certain { first.info } else { UNDECIDED }
    }

    fn within(&self, prefix: IpNet) -> impl Iterator<Item = Entry> {
        self.entries.between(prefix, prefix.broadcast().into())
    }

    /// Returns the routes with the same table, destination and metric.
    fn ties(&self, route: &Route) -> Vec<Entry> {
        let candidates = self.entries.between(route.destination, route.destination);
        let is_tie = |entry: &Entry| (entry.table, entry.metric) == (route.table, route.metric);
        candidates.filter(is_tie).collect()
    }

    fn forget(&mut self, entry: Entry) {
        self.entries.remove(entry);
        if self.local_routes.contains(&entry) {
            Arc::make_mut(&mut self.local_routes).remove(&entry);
        }
        self.infos.release(entry.info);
        self.outdate(entry.prefix);
    }

    fn outdate(&mut self, prefix: IpNet) {
        if prefix.addr().is_ipv6() {
            self.corrections.take();
        }
        let up_to_its_end = self.shards.range_mut(..=IpNet::from(prefix.broadcast()));
        let overlaps = |shard: &IpNet| shard.contains(&prefix) || prefix.contains(shard);
        let touched = up_to_its_end.rev().take_while(|(shard, _)| overlaps(shard));
        touched.for_each(|(_, table)| *table = None);
    }
}

/// Whether a prefix is link-local or multicast. Every device has such routes, so keeping them would
/// make each link change outdate the table.
fn is_never_forwarded(prefix: IpNet) -> bool {
    let IpNet::V6(net) = prefix else { return false };
    net.prefix_len() >= 8 && net.addr().is_multicast()
        || net.prefix_len() >= 10 && net.addr().is_unicast_link_local()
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
