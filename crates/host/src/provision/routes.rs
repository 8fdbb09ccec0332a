//! Maintains a tunnel's routes, and its leak guards: `unreachable` routes for the same prefixes.

use std::cell::LazyCell;
use std::collections::HashSet;

use ipnet::IpNet;
use tightwire_sys::{Context, Error};

use super::{Plan, explain_failure, multipath};
use crate::netlink::{
    KERNEL_PROTOCOL, MAIN_TABLE, MIN_GUARD_METRIC, Netlink, PROTOCOL, Route, RouteFilter, Via,
};

/// The metric that `ip route add` gives an IPv6 route. The IPv4 default is zero.
const IPV6_METRIC: u32 = 1024;

/// Table, destination and metric. Linux accepts only one route of ours for each key.
pub type Key = (u32, IpNet, u32);

/// A very high metric whose low 24 bits are a hash of the tunnel's name, which identifies the
/// guard's owner. Later releases must find these guards, so the hash must remain FNV-1a.
pub(crate) fn guard_metric(name: &str) -> u32 {
    let step = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    let hash = name.bytes().fold(0x811c_9dc5, step);
    MIN_GUARD_METRIC | (hash ^ hash >> 24)
}

fn is_guard(route: &Route, metric: u32) -> bool {
    route.is_ours && route.via == Via::Unreachable && route.metric == metric
}

pub fn list(netlink: &mut Netlink, filter: RouteFilter) -> Result<Vec<Route>, Error> {
    netlink.routes(filter).to("list the host's routes")
}

/// Returns the routes and guards of all tunnels.
pub fn ours(netlink: &mut Netlink) -> Result<Vec<Route>, Error> {
    let mut routes = list(netlink, RouteFilter::Protocol(KERNEL_PROTOCOL))?;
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
    // Linux skips all routes of a member without a carrier, including its connected subnets.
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

pub(super) fn metric(net: IpNet) -> u32 {
    if net.addr().is_ipv4() { 0 } else { IPV6_METRIC }
}

/// Fails as a start would, if an existing route conflicts with one of these routes.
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
    let own = netlink.link_named(name).ok().flatten().map(|it| it.index);
    let mut taken = None;
    let note = |route: Route| {
        if wanted.contains(&key(&route)) && own.is_none_or(|own| route.device() != Some(own)) {
            taken = Some(route.destination);
        }
    };
    (netlink.for_each_route(RouteFilter::All, note)).to("list the host's routes")?;
    let os = std::io::Error::from_raw_os_error(libc::EEXIST);
    taken.map_or(Ok(()), |net| {
        Err(explain_failure(
            format_args!("route {net} into {name}"),
            net,
            &os,
        ))
    })
}

/// Returns the plan's prefixes without a route into the device. Hooks may have changed the metrics.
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

/// Adds the missing guards, then the missing routes, and only then deletes the obsolete routes.
pub fn apply(netlink: &mut Netlink, plan: &Plan, index: u32) -> Result<(), Error> {
    let routes = plan.routes.iter().map(|&(table, net)| {
        let gateway = None;
        Route::new(table, net, metric(net), Via::Device { index, gateway })
    });
    let wanted: Vec<_> = wanted_guards(plan).chain(routes).collect();
    // A first start finds no route to compare, and so needs no set of all its routes.
    let wanted_keys = LazyCell::new(|| wanted.iter().map(key).collect::<HashSet<_>>());
    let _lock = plan.multipath.then(multipath::lock_routes);

    // The connected route of an address serves as well as a route of ours.
    let mut present = list(netlink, RouteFilter::Through(index))?;
    let may_stay = |route: &Route| plan.multipath && wanted_keys.contains(&key(route));
    let left = present.extract_if(.., |it| multipath::is_shared(it) && !may_stay(it));
    multipath::leave(netlink, &Vec::from_iter(left), index)?;
    present.extend(guards(netlink, &plan.name)?);
    let present_keys: HashSet<_> = present.iter().map(key).collect();
    // A hook may have replaced one of our routes, to give it another metric.
    let by_hooks = present
        .iter()
        .filter(|it| !it.is_ours && it.protocol != KERNEL_PROTOCOL);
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

/// Adds the missing guards, and then deletes the obsolete ones.
pub fn apply_guards(netlink: &mut Netlink, plan: &Plan) -> Result<(), Error> {
    let (wanted, present) = (
        Vec::from_iter(wanted_guards(plan)),
        guards(netlink, &plan.name)?,
    );
    let [wanted_keys, present_keys] =
        [&wanted, &present].map(|it| it.iter().map(key).collect::<HashSet<_>>());
    let missing = wanted.iter().filter(|it| !present_keys.contains(&key(it)));
    add_all(netlink, &plan.name, &Vec::from_iter(missing))?;
    let mut obsolete = present.iter().filter(|it| !wanted_keys.contains(&key(it)));
    obsolete.try_for_each(|guard| delete(netlink, guard))
}

/// Atomically replaces a guard or multipath route that has the protocol of version 0.1.0.
fn update_protocol(netlink: &mut Netlink, old: &Route) -> Result<(), Error> {
    if old.protocol == KERNEL_PROTOCOL || old.device().is_some() {
        return Ok(());
    }
    if multipath::is_shared(old) {
        return multipath::renew(netlink, old);
    }
    let new = Route::new(old.table, old.destination, old.metric, Via::Unreachable);
    let action = format_args!("replace the leak guard for {}", old.destination);
    netlink.replace_route(&new).to(action)
}

/// Adds all routes or none, so that a refused restart leaves exactly the earlier run's guards.
pub(super) fn add_all(netlink: &mut Netlink, name: &str, routes: &[&Route]) -> Result<(), Error> {
    netlink.add_routes(routes).map_err(|(route, os)| {
        let net = route.destination;
        explain_failure(format_args!("route {net} into {name}"), net, &os)
    })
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
