//! A tunnel's routes, and the `unreachable` twins that guard them.

use std::collections::HashSet;

use ipnet::IpNet;
use tightwire_sys::{Context, Error};

use super::{Plan, multipath, refusal};
use crate::netlink::{
    LEAST_GUARD_METRIC, MAIN_TABLE, Netlink, PROTOCOL, Route, RouteFilter, SPARED_PROTOCOL, Via,
};

/// What `ip route add` gives an IPv6 route. IPv4's is zero.
const IPV6_METRIC: u32 = 1024;

/// Table, destination and metric. Linux takes one route of ours for each.
pub type Key = (u32, IpNet, u32);

/// The worst of metrics, with the tunnel's name hashed into its low 24 bits to say whose guard it
/// is. A later release must find the guards of this one, so the function is fixed: FNV-1a.
pub(crate) fn guard_metric(name: &str) -> u32 {
    let step = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    let hash = name.bytes().fold(0x811c_9dc5, step);
    LEAST_GUARD_METRIC | (hash ^ hash >> 24)
}

fn is_guard(route: &Route, metric: u32) -> bool {
    route.is_ours && route.via == Via::Unreachable && route.metric == metric
}

pub fn list(netlink: &mut Netlink, filter: RouteFilter) -> Result<Vec<Route>, Error> {
    netlink.routes(filter).to("list the host's routes")
}

/// The routes and guards of all tunnels.
pub fn ours(netlink: &mut Netlink) -> Result<Vec<Route>, Error> {
    let mut routes = list(netlink, RouteFilter::Protocol(SPARED_PROTOCOL))?;
    routes.retain(|route| route.is_ours);
    routes.extend(list(netlink, RouteFilter::Protocol(PROTOCOL))?);
    Ok(routes)
}

pub fn guards(netlink: &mut Netlink, name: &str) -> Result<Vec<Route>, Error> {
    let metric = guard_metric(name);
    let mut routes = ours(netlink)?;
    routes.retain(|route| is_guard(route, metric));
    Ok(routes)
}

pub(crate) fn remove_guards(netlink: &mut Netlink, name: &str) -> Result<(), Error> {
    guards(netlink, name)?
        .iter()
        .try_for_each(|guard| delete(netlink, guard))
}

pub fn guard(name: &str, table: u32, net: IpNet) -> Route {
    Route::new(table, net, guard_metric(name), Via::Unreachable)
}

pub(crate) fn wanted_guards(plan: &Plan) -> impl Iterator<Item = Route> {
    // Linux passes over all routes of a member without a carrier, also those of its addresses.
    let subnets = (plan.addresses.iter()).filter(|it| plan.multipath && has_routed_subnet(it));
    let further = plan.guard_prefixes.iter().copied();
    let further = (further.chain(subnets.map(IpNet::trunc))).map(|net| (MAIN_TABLE, net));
    let mut seen = HashSet::new();
    (plan.routes.iter().copied().chain(further))
        .filter(move |&it| plan.leak_guard && seen.insert(it))
        .map(|(table, net)| guard(&plan.name, table, net))
}

fn has_routed_subnet(address: &IpNet) -> bool {
    let is_link_local = matches!(address, IpNet::V6(net) if net.addr().is_unicast_link_local());
    address.prefix_len() < address.max_prefix_len() && !is_link_local
}

fn metric(net: IpNet) -> u32 {
    if net.addr().is_ipv4() { 0 } else { IPV6_METRIC }
}

/// Fails as a start would, if another route is in the way of one of these.
pub fn check_routes(
    netlink: &mut Netlink,
    name: &str,
    routes: impl Iterator<Item = (u32, IpNet)>,
    is_multipath: bool,
) -> Result<(), Error> {
    let mut wanted: HashSet<_> = routes
        .map(|(table, net)| (table, net, metric(net)))
        .collect();
    if is_multipath {
        let joinable = multipath::joinable(netlink)?;
        wanted.retain(|key| !joinable.contains_key(key));
    }
    let own = netlink
        .link_named(name)
        .ok()
        .flatten()
        .map(|link| link.index);
    let mut taken = None;
    let note = |route: Route| {
        if wanted.contains(&key(&route)) && own.is_none_or(|own| route.device() != Some(own)) {
            taken = Some(route.destination);
        }
    };
    (netlink.for_each_route(RouteFilter::All, note)).to("list the host's routes")?;
    let os = std::io::Error::from_raw_os_error(libc::EEXIST);
    taken.map_or(Ok(()), |net| {
        Err(refusal(format_args!("route {net} into {name}"), net, &os))
    })
}

/// The plan's prefixes that have no route into the device. A hook may have changed a route's metric.
pub fn missing(netlink: &mut Netlink, plan: &Plan, device: u32) -> Result<Vec<IpNet>, Error> {
    if plan.routes.is_empty() {
        return Ok(Vec::new());
    }
    let mut present = HashSet::new();
    let note = |route: Route| _ = present.insert((route.table, route.destination));
    (netlink.for_each_route(RouteFilter::Through(device), note)).to("list the host's routes")?;
    let missing = plan.routes.iter().filter(|route| !present.contains(route));
    Ok(missing.map(|&(_, net)| net).collect())
}

/// Adds the missing guards, then the missing routes, and only then deletes those left over.
pub fn apply(netlink: &mut Netlink, plan: &Plan, index: u32) -> Result<(), Error> {
    let routes = plan.routes.iter().map(|&(table, net)| {
        let gateway = None;
        Route::new(table, net, metric(net), Via::Device { index, gateway })
    });
    let wanted: Vec<_> = wanted_guards(plan).chain(routes).collect();
    let wanted_keys: HashSet<_> = wanted.iter().map(key).collect();
    let _turn = plan.multipath.then(multipath::take_turn);

    // An address of the device brings a route too, which serves as well as ours.
    let mut present = list(netlink, RouteFilter::Through(index))?;
    let may_stay = |route: &Route| plan.multipath && wanted_keys.contains(&key(route));
    let left = present.extract_if(.., |it| multipath::is_shared(it) && !may_stay(it));
    multipath::leave(netlink, &Vec::from_iter(left), index)?;
    present.extend(guards(netlink, &plan.name)?);
    let present_keys: HashSet<_> = present.iter().map(key).collect();
    // A hook may have replaced one of our routes, to give it another metric.
    let by_hooks = present
        .iter()
        .filter(|it| !it.is_ours && it.protocol != SPARED_PROTOCOL);
    let by_hooks: HashSet<_> = by_hooks.map(|it| (it.table, it.destination)).collect();
    let is_missing = |route: &&Route| {
        let is_replaced =
            route.via != Via::Unreachable && by_hooks.contains(&(route.table, route.destination));
        !(is_replaced || present_keys.contains(&key(route)))
    };
    let mut missing: Vec<_> = wanted.iter().filter(is_missing).collect();
    let mut joined = Vec::new();
    if plan.multipath {
        let joinable = multipath::joinable(netlink)?;
        let taken = missing.extract_if(.., |route| joinable.contains_key(&key(route)));
        joined.extend(taken.map(|route| joinable[&key(route)].clone()));
    }
    add_all(netlink, &plan.name, &missing)?;
    multipath::join(netlink, &joined, index)?;

    let mut ours = present.iter().filter(|route| route.is_ours);
    ours.try_for_each(|route| match wanted_keys.contains(&key(route)) {
        true => update_protocol(netlink, route),
        false => delete(netlink, route),
    })
}

/// Replaces a guard or multipath route that has the protocol of version 0.1.0, in one step.
fn update_protocol(netlink: &mut Netlink, old: &Route) -> Result<(), Error> {
    if old.protocol == SPARED_PROTOCOL || old.device().is_some() {
        return Ok(());
    }
    if multipath::is_shared(old) {
        return multipath::renew(netlink, old);
    }
    let new = Route::new(old.table, old.destination, old.metric, Via::Unreachable);
    let action = format_args!("replace the leak guard for {}", old.destination);
    netlink.replace_route(&new).to(action)
}

/// All or none, so that a refused restart leaves the earlier run's guards and no others.
fn add_all(netlink: &mut Netlink, name: &str, routes: &[&Route]) -> Result<(), Error> {
    for (added, route) in routes.iter().enumerate() {
        if let Err(os) = netlink.add_route(route) {
            for route in routes[..added].iter().rev() {
                // The first error is the one to tell.
                let _ = netlink.delete_route(route);
            }
            let net = route.destination;
            return Err(refusal(format_args!("route {net} into {name}"), net, &os));
        }
    }
    Ok(())
}

pub fn key(route: &Route) -> Key {
    (route.table, route.destination, route.metric)
}

pub fn delete(netlink: &mut Netlink, route: &Route) -> Result<(), Error> {
    let deleted = netlink.delete_route(route);
    deleted.to(format_args!("delete the route for {}", route.destination))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guard_metric_is_the_same_in_every_release() {
        // FNV-1a of "a" is 0xe40c292c, and of "foobar" 0xbf9cf968.
        assert_eq!(guard_metric("a"), 0xff0c_29c8);
        assert_eq!(guard_metric("foobar"), 0xff9c_f9d7);
    }
}
