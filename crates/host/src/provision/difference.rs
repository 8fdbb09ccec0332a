//! Adds and deletes the routes of one peer, without listing the routes of all the others.

use std::collections::HashSet;

use ipnet::IpNet;

use super::{Plan, routes};
use crate::netlink::{Netlink, Route, Via};

/// Returns whether the host now matches `new`, provided that it matched `old`. If not, the plans
/// differ in more than plain routes or Linux has refused one, and [`change`](super::change) must
/// follow. That completes or undoes the work, and explains a conflict.
pub fn change_routes(device: u32, old: &Plan, new: &Plan) -> bool {
    let without_routes = |plan: &Plan| Plan {
        routes: Vec::new(),
        ..plan.clone()
    };
    // These tunnels share a route with others, or may want a guard that has no route.
    let is_plain = !new.multipath && new.guard_prefixes.is_empty();
    if !is_plain || without_routes(old) != without_routes(new) {
        return false;
    }
    let Ok(mut netlink) = Netlink::open() else {
        return false;
    };
    // A guard comes before its route, and goes after it.
    let objects = |prefixes: &mut dyn Iterator<Item = &(u32, IpNet)>| {
        let of_prefix = |&(table, net): &(u32, IpNet)| {
            let via = Via::Device {
                index: device,
                gateway: None,
            };
            let guard = new.leak_guard.then(|| routes::guard(&new.name, table, net));
            guard
                .into_iter()
                .chain([Route::new(table, net, routes::metric(net), via)])
        };
        Vec::from_iter(prefixes.flat_map(of_prefix))
    };
    let [before, after] = differing(&old.routes, &new.routes).map(HashSet::<_>::from_iter);
    let added = objects(&mut after.difference(&before).copied());
    let removed = objects(&mut before.difference(&after).copied());
    routes::add_all(&mut netlink, &new.name, &Vec::from_iter(&added)).is_ok()
        && removed
            .iter()
            .rev()
            .all(|route| routes::delete(&mut netlink, route).is_ok())
}

/// Both lists without the start and the end that they share.
fn differing<'a, T: PartialEq>(old: &'a [T], new: &'a [T]) -> [&'a [T]; 2] {
    let start = old.iter().zip(new).take_while(|(a, b)| a == b).count();
    let (old, new) = (&old[start..], &new[start..]);
    let end = (old.iter().rev().zip(new.iter().rev()))
        .take_while(|(a, b)| a == b)
        .count();
    [&old[..old.len() - end], &new[..new.len() - end]]
}
