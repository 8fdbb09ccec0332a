//! Checks how many tunnels a link should have, and whether its flows spread over them.

use std::collections::HashSet;

use ipnet::IpNet;
use tightwire_config::{Tunnel, limits};
use tightwire_host::netlink::{Netlink, Route, RouteFilter, Via};
use tightwire_host::sysctl;
use tightwire_io::FastPath;

use super::cure::Cure;
use super::facts::{Facts, State};
use super::report::{Report, count};
use super::tunnel::routes_to_peers;

pub fn check(facts: &Facts, lanes: usize, netlink: &mut Netlink, report: &mut Report) {
    for (tunnel, state) in &facts.tunnels {
        let members = facts.tunnels.iter().map(|(other, _)| other);
        let members: Vec<_> = members.filter(|it| share_a_link(it, tunnel)).collect();
        // A hub needs no multipath, since RSS already spreads its peers over the queues.
        let is_link =
            tunnel.peers.len() == 1 && (tunnel.multipath || !facts.dataplane.ports.is_empty());
        if is_link && members[0].name == tunnel.name {
            let queues = queues_towards_peer(facts, tunnel, state, netlink);
            advise(&tunnel.name, members.len(), (queues, lanes), report);
        }
    }
    for (ipv4, family) in [(true, "ipv4"), (false, "ipv6")] {
        let members = facts.tunnels.iter().filter(|(tunnel, _)| tunnel.multipath);
        let mut routes = members.flat_map(|(tunnel, _)| tunnel.routes());
        if routes.any(|(_, net)| net.addr().is_ipv4() == ipv4) && !sysctl::multipath_by_ports(ipv4)
        {
            let setting = format!("net.{family}.fib_multipath_hash_policy");
            let finding = report.note(format_args!(
                "flows are not spread by their ports: {setting} is not 1"
            ));
            let command = format!("sysctl -w {setting}=1");
            // The setting applies to every route, and a NAT connection breaks if it changes
            // uplinks.
            if has_other_multipath_route(ipv4, netlink) {
                finding.help(format_args!(
                    "`{command}` also moves the running flows of this host's other multipath routes"
                ));
            } else {
                finding.run(Cure::HashByPorts, command);
            }
        }
    }
}

/// Also true if the routes cannot be read.
fn has_other_multipath_route(ipv4: bool, netlink: &mut Netlink) -> bool {
    let is_other = |route: &Route| {
        let is_multipath = matches!(route.via, Via::Multipath(_));
        is_multipath && !route.is_ours && route.destination.addr().is_ipv4() == ipv4
    };
    (netlink.routes(RouteFilter::All)).map_or(true, |routes| routes.iter().any(is_other))
}

fn share_a_link(a: &Tunnel, b: &Tunnel) -> bool {
    let prefixes = |it: &Tunnel| -> HashSet<IpNet> {
        let all = it.peers.iter().flat_map(|peer| &peer.allowed_ips);
        all.copied().collect()
    };
    let overlap = || !prefixes(a).is_disjoint(&prefixes(b));
    a.name == b.name || a.multipath && b.multipath && overlap()
}

/// The receive queues on the route to the peer or, without an endpoint, on the port with the most.
fn queues_towards_peer(
    facts: &Facts,
    tunnel: &Tunnel,
    state: &State,
    netlink: &mut Netlink,
) -> usize {
    let queues = |name: &String| {
        let nics = FastPath::locations(std::slice::from_ref(name)).unwrap_or_default();
        nics.iter().map(|nic| nic.queues as usize).sum()
    };
    let routes = routes_to_peers(tunnel, state, netlink).into_iter();
    let mut exits = routes.filter_map(|(_, route)| facts.links.get(&route?.device()?));
    let found = exits.next().map(|link| queues(&link.name));
    let found = found.or_else(|| facts.dataplane.ports.iter().map(queues).max());
    found.unwrap_or(1).max(1)
}

/// RSS hashes tunnels to queues at random. One tunnel per queue would leave over a third of the
/// queues idle, and two leave a seventh.
fn recommended(queues: usize, lanes: usize) -> usize {
    match queues.min(lanes) {
        0 | 1 => 1,
        readers => (2 * readers).min(limits::TUNNELS),
    }
}

fn advise(name: &str, members: usize, (queues, lanes): (usize, usize), report: &mut Report) {
    let best = recommended(queues, lanes);
    let text = format!(
        "the link of {name} has {}; with {} and {}, the recommended number is {best}",
        count(members, "tunnel"),
        count(queues, "receive queue"),
        count(lanes, "lane"),
    );
    if members >= best {
        return report.ok(text);
    }
    report.note(text).help(
        "a tunnel is received on one queue; if that limits the rate, add tunnels, each with its \
         own file and port, the same allowed_ips, and multipath = true",
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scarcer_of_queues_and_lanes_decides() {
        let machines = [(1, 16), (16, 1), (4, 16), (16, 2), (128, 32)];
        let numbers = machines.map(|(queues, lanes)| recommended(queues, lanes));
        assert_eq!(numbers, [1, 1, 8, 4, 64]);
    }
}
