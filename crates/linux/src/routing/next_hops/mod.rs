//! Flattens rules, routes and neighbours into one table for opened packets.
//!
//! Whatever this does not model exactly becomes [`Target::Kernel`].

use std::collections::HashMap;
use std::net::IpAddr;

use ipnet::IpNet;
use tightwire_engine::{Hop, NextHops, Target, TunnelId};
use tightwire_packet::{PrefixTable, ethernet};

use super::{Exit, View};
use crate::netlink::{NeighbourId, Route, Selector, Via};

/// A prefix with the place of its rule, and its route if we are sure of that.
type Ranked<'a> = (u32, IpNet, Option<&'a Route>);

/// `tunnels` has each tunnel's device. Also returns the neighbour behind each hop. The caller
/// fills in the forwarding settings.
pub fn next_hops(view: &View, exits: &[Exit], tunnels: &[u32]) -> (NextHops, Vec<NeighbourId>) {
    let routes = rank(view);
    let mut hops = Hops {
        view,
        exits,
        places: HashMap::new(),
        hops: Vec::new(),
        neighbours: Vec::new(),
    };
    let mut targets = Vec::new();

    // A route without a gateway leads to many neighbours, so each gets an entry that outranks it.
    let by_address = PrefixTable::from_ranked(routes.iter().copied());
    for id in view.neighbours.keys() {
        let on_link = Via::Device {
            index: id.device,
            gateway: None,
        };
        if let Some(&Some(route)) = by_address.lookup(id.address)
            && route.via == on_link
            && let Some(target) = hops.target(route, id.device, id.address)
        {
            targets.push((0, id.address.into(), target));
        }
    }

    for (rank, prefix, route) in routes {
        let target = route.and_then(|route| match route.via {
            Via::Local => Some(Target::Local),
            Via::Device { index, gateway } => match tunnels.iter().position(|&own| own == index) {
                Some(tunnel) => Some(Target::Tunnel(TunnelId(tunnel as u16))),
                None => hops.target(route, index, gateway?),
            },
            Via::Unreachable | Via::Other => None,
        });
        targets.push((rank + 1, prefix, target.unwrap_or(Target::Kernel)));
    }
    let next_hops = NextHops {
        targets: PrefixTable::from_ranked(targets),
        hops: hops.hops,
        forwarding: Vec::new(),
    };
    (next_hops, hops.neighbours)
}

/// The routes that a forwarded packet without a mark can meet.
fn rank(view: &View) -> Vec<Ranked<'_>> {
    let best = best_routes(&view.routes);
    let mut ranked = Vec::new();
    for (rule, rank) in view.rules.iter().zip(0..) {
        let any: IpAddr = if rule.ipv4 {
            [0u8; 4].into()
        } else {
            [0u8; 16].into()
        };
        match (rule.selector, rule.table) {
            (Selector::MarkedOrLocal, _) => {}
            (Selector::Within(prefix), _) => ranked.push((rank, prefix, None)),
            (Selector::All | Selector::NotMark(_), None) => {
                ranked.push((rank, IpNet::new_assert(any, 0), None));
            }
            (Selector::All | Selector::NotMark(_), Some(table)) => {
                for &(route, is_sure) in best.get(&(table, rule.ipv4)).into_iter().flatten() {
                    let prefix = route.destination;
                    // An error is never suppressed, and `Other` may be one.
                    let is_suppressed = route.device().is_some()
                        && Some(prefix.prefix_len()) <= rule.suppress_prefix_len;
                    if !is_suppressed {
                        ranked.push((rank, prefix, is_sure.then_some(route)));
                    }
                }
            }
        }
    }
    ranked
}

/// By table and family: each prefix's route of the lowest metric, and whether it always wins.
fn best_routes(routes: &[Route]) -> HashMap<(u32, bool), Vec<(&Route, bool)>> {
    let mut sorted: Vec<_> = routes.iter().collect();
    sorted.sort_by_key(|route| (route.table, route.destination, route.metric));
    let mut best = HashMap::<_, Vec<_>>::new();
    for rivals in sorted.chunk_by(|a, b| (a.table, a.destination) == (b.table, b.destination)) {
        let first = rivals[0];
        let is_tied = rivals
            .get(1)
            .is_some_and(|second| second.metric == first.metric);
        // An address on two devices has two local routes, which agree.
        let is_sure =
            first.via == Via::Local || !is_tied && !rivals.iter().any(|route| route.is_conditional);
        let table = (first.table, first.destination.addr().is_ipv4());
        best.entry(table).or_default().push((first, is_sure));
    }
    best
}

struct Hops<'a> {
    view: &'a View,
    exits: &'a [Exit],
    /// By neighbour, whether the packets are IPv4, and MTU.
    places: HashMap<(NeighbourId, bool, u16), u32>,
    hops: Vec<Hop>,
    neighbours: Vec<NeighbourId>,
}

impl Hops<'_> {
    /// `None` unless the device is a port and the neighbour is resolved.
    fn target(&mut self, route: &Route, device: u32, address: IpAddr) -> Option<Target> {
        let id = NeighbourId { device, address };
        let exit = Exit::find(self.exits, device)?;
        let mac = self.view.neighbours.get(&id)?.mac;
        let (ipv4, mtu) = (route.destination.addr().is_ipv4(), exit.limits(route).mtu);
        let place = self.places.entry((id, ipv4, mtu)).or_insert_with(|| {
            let header = ethernet::header(exit.mac, mac, ipv4);
            self.hops.push(Hop::new(exit.port, exit.arena, header, mtu));
            self.neighbours.push(id);
            self.hops.len() as u32 - 1
        });
        Some(Target::Hop(*place))
    }
}

#[cfg(test)]
mod tests;
