//! Maintains the multipath routes that several tunnels share.
//!
//! The route itself is the list of members: each tunnel adds and removes its own device as a next
//! hop. Linux skips a next hop without a carrier, and skips the route if no next hop has a carrier.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::ErrorKind;

use tightwire_sys::{Context, Error, retry_while};

use super::routes::{self, Key};
use crate::netlink::{Link, MEMBER_GATEWAY, Member, Netlink, Route, RouteFilter, Via};
use crate::sysctl;

pub fn set_carrier(name: &str, device: u32, is_on: bool) -> Result<(), Error> {
    let (mut netlink, action) = (Netlink::open()?, format_args!("set the carrier of {name}"));
    netlink.set_carrier(device, is_on).to(action)?;
    // Routes follow the carrier up to a second late, but a query makes recent kernels catch up.
    netlink.link_named(name).map(drop).to(action)
}

pub(crate) fn set_membership(name: &str, is_member: bool) -> Result<(), Error> {
    sysctl::set_ignore_linkdown(name, is_member).map_err(|os| {
        let action = format_args!("set ignore_routes_with_linkdown on {name}");
        Error::system(action, &os).with_cure(
            "multipath needs it; in a container, set net.ipv4.conf.default.ignore_routes_with_linkdown \
             and its IPv6 twin to 1 from outside",
        )
    })
}

/// The lock to hold from reading a route's members until writing them, since members may be
/// processes that start together. Any user can hold this lock, so we give up after two seconds.
pub(crate) fn lock_routes() -> Option<File> {
    let namespace = File::open("/proc/thread-self/ns/net").ok()?;
    retry_while(ErrorKind::WouldBlock, || Ok(namespace.try_lock()?)).ok()?;
    Some(namespace)
}

pub(crate) fn is_shared(route: &Route) -> bool {
    route.is_ours && matches!(route.via, Via::Multipath(_))
}

/// Returns the routes that a further tunnel may join.
pub(crate) fn joinable(netlink: &mut Netlink) -> Result<HashMap<Key, Route>, Error> {
    let members = devices(netlink, |link| {
        super::is_ours(link) && sysctl::ignores_linkdown(&link.name)
    })?;
    let mut ours = routes::ours(netlink)?;
    ours.retain(|it| it.via != Via::Unreachable && it.devices().all(|it| members.contains(&it)));
    Ok(ours.into_iter().map(|it| (routes::key(&it), it)).collect())
}

pub fn join(netlink: &mut Netlink, shared: &[Route], device: u32) -> Result<(), Error> {
    change(netlink, shared, |members| members.push(device))
}

pub fn leave(netlink: &mut Netlink, shared: &[Route], device: u32) -> Result<(), Error> {
    change(netlink, shared, |members| {
        members.retain(|&it| it != device)
    })
}

/// Writes the route again with the same members.
pub fn renew(netlink: &mut Netlink, shared: &Route) -> Result<(), Error> {
    change(netlink, std::slice::from_ref(shared), |_| {})
}

/// Must run before the device is deleted, since IPv4 would delete the whole routes with the device.
pub(crate) fn leave_all(netlink: &mut Netlink, name: &str, device: u32) -> Result<(), Error> {
    if !sysctl::ignores_linkdown(name) {
        return Ok(());
    }
    let _lock = lock_routes();
    let mut shared = routes::list(netlink, RouteFilter::Through(device))?;
    shared.retain(is_shared);
    leave(netlink, &shared, device)
}

fn devices(netlink: &mut Netlink, pick: impl Fn(&Link) -> bool) -> Result<HashSet<u32>, Error> {
    let links = netlink.links().to("list the host's devices")?;
    Ok(links.into_iter().filter(pick).map(|it| it.index).collect())
}

fn change(
    netlink: &mut Netlink,
    shared: &[Route],
    edit: impl Fn(&mut Vec<u32>),
) -> Result<(), Error> {
    if shared.is_empty() {
        return Ok(());
    }
    // Linux refuses a next hop whose device is down. That device joins again when it comes up.
    let up = devices(netlink, |link| link.is_up)?;
    shared.iter().try_for_each(|route| {
        let mut members = route.devices().filter(|it| up.contains(it)).collect();
        edit(&mut members);
        rewrite(netlink, route, members)
    })
}

fn rewrite(netlink: &mut Netlink, old: &Route, mut devices: Vec<u32>) -> Result<(), Error> {
    let net = old.destination;
    let member = |&device: &u32| Member {
        device,
        gateway: net.addr().is_ipv6().then_some(MEMBER_GATEWAY.into()),
        weight: 1,
        is_live: true,
    };
    // A fixed order gives a member that joins again the same flows as before.
    devices.sort_unstable();
    let gateway = None;
    let via = match devices[..] {
        [] => return routes::delete(netlink, old),
        [index] => Via::Device { index, gateway },
        _ => Via::Multipath(devices.iter().map(member).collect()),
    };
    let replaced = netlink.replace_route(&Route::new(old.table, net, old.metric, via));
    replaced.to(format_args!("change the multipath route for {net}"))
}
