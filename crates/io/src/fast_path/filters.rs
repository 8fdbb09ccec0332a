//! Which packets the firewall must see. It is never interpreted: a rule on a packet's way counts.

use std::collections::BTreeMap;
use std::sync::Arc;

use ipnet::IpNet;
use tightwire_host::firewall::{FilterHook, Place};
use tightwire_host::netlink::Link;
use tightwire_packet::PrefixTable;

use super::stack::{Port, Stack};

/// How many obstacles a reason names.
const NAMED: usize = 3;

pub struct Filters {
    /// Those to respect.
    pub obstacles: Vec<FilterHook>,
    /// Otherwise there are never any.
    are_respected: bool,
    prefixes: Vec<IpNet>,
    bypass: Arc<PrefixTable<()>>,
}

impl Filters {
    /// A packet between two of `prefixes` may skip every obstacle.
    pub fn new(are_respected: bool, prefixes: Vec<IpNet>) -> Self {
        Self {
            obstacles: Vec::new(),
            are_respected,
            bypass: Arc::new(prefixes.iter().map(|&net| (net, ())).collect()),
            prefixes,
        }
    }

    pub fn bypass(&self) -> Arc<PrefixTable<()>> {
        Arc::clone(&self.bypass)
    }

    /// For what is forwarded into this tunnel's device, or out of it.
    pub fn watch_tunnel(&self, device: u32) -> bool {
        self.any(|place| is_on_tunnel(place, device))
    }

    pub(super) fn are_never_skipped(&self) -> bool {
        self.are_respected && self.prefixes.is_empty()
    }

    pub(super) fn prefixes(&self) -> &[IpNet] {
        &self.prefixes
    }

    pub(super) fn watch_arriving(&self, stack: &Stack) -> bool {
        self.any(|place| is_on_way_in(place, stack))
    }

    pub(super) fn watch_arriving_on<'a>(&self, mut links: impl Iterator<Item = &'a Link>) -> bool {
        links.any(|link| self.any(|place| place == Place::Ingress(link.index)))
    }

    pub(super) fn watch_leaving(&self, stack: &Stack) -> bool {
        self.any(|place| is_on_way_out(place, stack))
    }

    /// Whether no packet can come or go there but through Linux.
    pub(super) fn block(&self, stack: &Stack) -> bool {
        self.prefixes.is_empty() && self.watch_arriving(stack) && self.watch_leaving(stack)
    }

    /// Those that the packets of the named ports meet. `tunnels` has their devices.
    pub fn met_by(
        &self,
        links: &BTreeMap<u32, Link>,
        ports: &[String],
        tunnels: &[u32],
    ) -> Vec<&FilterHook> {
        let stacks = ports.iter().flat_map(|name| Port::find(links, name).stacks);
        self.met(&Vec::from_iter(stacks), tunnels)
    }

    fn met(&self, stacks: &[Stack], tunnels: &[u32]) -> Vec<&FilterHook> {
        let is_met = |it: &&FilterHook| {
            is_on_port(it.place, stacks) || tunnels.iter().any(|&at| is_on_tunnel(it.place, at))
        };
        self.obstacles.iter().filter(is_met).collect()
    }

    /// Names what sends some of a port's packets through Linux.
    pub(super) fn reason(&self, stacks: &[Stack], tunnels: &[u32]) -> Option<String> {
        let met = self.met(stacks, tunnels).into_iter();
        let mut met: Vec<_> = met.map(|it| &*it.what).collect();
        met.sort_unstable();
        met.dedup();
        let mut names = met.get(..NAMED).unwrap_or(&met).join(", ");
        match met.len() {
            0 => return None,
            1..=NAMED => {}
            count => names += &format!(" and {} more", count - NAMED),
        }
        let packets = if self.any(|place| is_on_port(place, stacks)) {
            "packets"
        } else {
            "inner packets"
        };
        let which = if self.prefixes.is_empty() {
            ""
        } else {
            " outside `bypass_prefixes`"
        };
        Some(format!(
            "{packets}{which} take the kernel path because of {names}"
        ))
    }

    fn any(&self, is_met: impl Fn(Place) -> bool) -> bool {
        self.obstacles.iter().any(|obstacle| is_met(obstacle.place))
    }
}

fn is_on_tunnel(place: Place, tunnel: u32) -> bool {
    match place {
        Place::Everywhere => true,
        Place::Ingress(device) | Place::Egress(device) => device == tunnel,
    }
}

fn is_on_port(place: Place, stacks: &[Stack]) -> bool {
    (stacks.iter()).any(|stack| is_on_way_in(place, stack) || is_on_way_out(place, stack))
}

fn is_on_way_in(place: Place, stack: &Stack) -> bool {
    place == Place::Everywhere || stack.layers().any(|it| place == Place::Ingress(it))
}

fn is_on_way_out(place: Place, stack: &Stack) -> bool {
    place == Place::Everywhere || stack.layers().any(|it| place == Place::Egress(it))
}
