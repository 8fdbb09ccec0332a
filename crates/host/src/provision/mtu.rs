//! Chooses a tunnel's MTU.

use tightwire_sys::{Context, Error};

use super::Plan;
use crate::netlink::{Flow, IPV6_MIN_MTU, MAIN_TABLE, Netlink, Route, RouteFilter};

/// The IPv6 and UDP headers, the data message's header and its tag. Any peer may roam to IPv6.
const OVERHEAD: u32 = 80;
const ETHERNET_MTU: u32 = 1500;
const IPV4_MIN_MTU: u32 = 576;

/// Returns the plan's MTU, or derives it from the endpoints' routes or else the default route.
pub fn choose(netlink: &mut Netlink, plan: &Plan, own_device: u32) -> Result<u16, Error> {
    if let Some(mtu) = plan.mtu {
        return Ok(mtu);
    }
    let links = netlink.links().to("list the host's devices")?;
    let narrowest = |routes: Vec<Route>| {
        let mtus = routes.into_iter().filter_map(|route| {
            let device = route.device().filter(|&device| device != own_device)?;
            let link = links.iter().find(|link| link.index == device)?;
            Some(route.mtu.unwrap_or(link.mtu))
        });
        mtus.min()
    };
    let to_endpoints = plan.endpoints.iter().filter_map(|&destination| {
        netlink.route_for(&Flow {
            source: None,
            source_port: 0,
            destination,
            mark: plan.mark,
        })
    });
    let mut outer = narrowest(to_endpoints.collect());
    if outer.is_none() {
        let mut routes = Vec::new();
        let keep_default = |route: Route| {
            if route.table == MAIN_TABLE && route.destination.prefix_len() == 0 {
                routes.push(route);
            }
        };
        (netlink.for_each_route(RouteFilter::All, keep_default)).to("list the host's routes")?;
        outer = narrowest(routes);
    }

    let outer = outer.unwrap_or(ETHERNET_MTU).min(u16::MAX.into());
    // Fragmenting outer packets is better than losing IPv6.
    Ok(outer.saturating_sub(OVERHEAD).max(minimum(plan)) as u16)
}

/// The smallest MTU that carries all of the plan's address families.
pub fn minimum(plan: &Plan) -> u32 {
    let routed = plan.routes.iter().map(|(_, net)| net);
    let has_ipv6 = (plan.addresses.iter().chain(routed)).any(|net| net.addr().is_ipv6());
    if has_ipv6 { IPV6_MIN_MTU } else { IPV4_MIN_MTU }
}
