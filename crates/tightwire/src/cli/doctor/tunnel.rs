//! Checks what each tunnel needs from the host: its name, its port, routes to its peers, and
//! programs.

use std::net::SocketAddr;
use std::path::Path;

use tightwire_config::{Dns, Format, Hooks, Tunnel, limits};
use tightwire_host::netlink::{Flow, Netlink, Route};
use tightwire_host::provision;
use tightwire_io::forecast::driver_name;
use tightwire_io::udp::Listener;

use super::cure::Cure;
use super::facts::{Facts, State};
use super::report::{Finding, Level, Report, count};
use super::shell::{has_program, install, quote};

/// IP, UDP, the data message's header and the tag.
const OVERHEAD_OVER_IPV4: u32 = 60;
const OVERHEAD_OVER_IPV6: u32 = 80;
/// Each endpoint costs one route lookup in the kernel.
const MAX_ENDPOINTS: usize = 4096;

pub fn check(facts: &Facts, netlink: &mut Netlink, report: &mut Report) {
    for (name, state) in facts.checked_tunnels() {
        if matches!(state, State::Stopped) {
            let text = format_args!("{name} has stopped, and its leak guard drops its traffic");
            let finding = report.note(text);
            match facts.has_config {
                true => finding.run(Cure::Up, facts.command("up")),
                false => finding.help("`tightwire up FILE` resumes it"),
            };
            finding.help(format_args!(
                "`tightwire down {name}` lifts the guard, and lets that traffic out in the clear"
            ));
        }
    }
    for (tunnel, state) in &facts.tunnels {
        match state {
            State::ForeignDevice => report_name_taken(facts, tunnel, report),
            State::Unused | State::Stopped => {
                check_port(facts, tunnel, report);
                let (name, routes) = (&tunnel.name, tunnel.routes());
                if let Err(error) = provision::check_routes(netlink, name, routes, tunnel.multipath)
                {
                    report.failure(Level::Problem, error.into());
                }
            }
            State::Running(_) | State::OtherNamespace(_) => {}
        }
        check_routes(facts, tunnel, state, netlink, report);
        check_programs(facts, tunnel, report);
    }
}

/// Adds a `set:` line for a key of `[interface]`, given in its TOML and wg-quick spellings.
fn set(finding: &mut Finding, cure: Cure, tunnel: &Tunnel, [toml, conf]: [&str; 2], value: u32) {
    let (key, section) = match tunnel.format {
        Format::Toml => (toml, "interface"),
        Format::WgQuick => (conf, "Interface"),
    };
    let place = format_args!("under [{section}] in {}", quote(&tunnel.file));
    finding.set(cure, format_args!("{key} = {value}"), place);
}

fn report_name_taken(facts: &Facts, tunnel: &Tunnel, report: &mut Report) {
    let name = &tunnel.name;
    let exists = |path: String| Path::new(&path).symlink_metadata().is_ok();
    if driver_name(name) != "wireguard" && !exists(format!("/run/wireguard/{name}.sock")) {
        let finding = report.problem(format_args!("another device has the name {name}"));
        finding.help(match tunnel.format {
            Format::Toml => "choose another `name` under [interface]",
            Format::WgQuick => "rename the file, since that names the tunnel",
        });
        finding.help("firewall rules that are meant for the tunnel need the new name first");
        return;
    }
    let finding = report.problem(format_args!("another WireGuard runs {name}"));
    let invocation = format!("/run/systemd/units/invocation:wg-quick@{name}.service");
    if exists(invocation) {
        let units = ["/etc", "/lib", "/usr/lib"]
            .map(|it| format!("{it}/systemd/system/tightwire@.service"));
        if units.into_iter().any(exists) {
            finding.run(
                Cure::SwitchUnits,
                format_args!(
                    "systemctl disable wg-quick@{name} && systemctl enable --now tightwire@{name}"
                ),
            );
            return;
        }
        let command = format_args!("systemctl disable --now wg-quick@{name}");
        finding.run(Cure::StopWgQuickUnit, command);
    } else if tunnel.format == Format::WgQuick {
        let file = quote(&tunnel.file);
        finding.run(Cure::WgQuickDown, format_args!("wg-quick down {file}"));
    } else if exists(format!("/etc/wireguard/{name}.conf")) {
        finding.run(Cure::WgQuickDown, format_args!("wg-quick down {name}"));
    } else {
        finding.run(Cure::DeleteDevice, format!("ip link delete dev {name}"));
    }
    (finding.run(Cure::Up, facts.command("up")))
        .help("between the two commands the tunnel is down, and so is a login through it");
}

/// Binds the UDP port briefly, as `up` would.
fn check_port(facts: &Facts, tunnel: &Tunnel, report: &mut Report) {
    let name = &tunnel.name;
    let Some(port) = tunnel.listen_port else {
        return report.ok(format_args!("{name}: its name is free"));
    };
    let Err(error) = Listener::bind_at_once(Some(port), None, 1) else {
        return report.ok(format_args!(
            "{name}: its name and UDP port {port} are free"
        ));
    };
    if port < 1024 && facts.privileges.is_unprivileged() {
        return report.could_not_check(format_args!("whether UDP port {port} is free"));
    }
    let finding = report.problem(format_args!("{name}: {error}"));
    if let Some(cure) = error.help() {
        finding.help(cure);
    }
    let mut links = facts.links.values();
    if let Some(link) = links.find(|it| driver_name(&it.name) == "wireguard") {
        let device = quote(&link.name);
        finding.help(format_args!(
            "kernel WireGuard runs {device}; `wg show all listen-port` tells whether it has the port"
        ));
    }
    let next = Listener::bind_at_once(port.checked_add(1), None, 1);
    if let Ok(free) = next.or_else(|_| Listener::bind_at_once(None, None, 1)) {
        let key = ["listen_port", "ListenPort"];
        set(finding, Cure::ListenPort, tunnel, key, free.port.into());
        finding
            .help("the peers that connect to this host, and its firewall, need the new port too");
    }
}

/// The route to each endpoint whose address is known without DNS.
pub fn routes_to_peers(
    tunnel: &Tunnel,
    state: &State,
    netlink: &mut Netlink,
) -> Vec<(SocketAddr, Option<Route>)> {
    let endpoints: Vec<_> = match state.status() {
        Some(status) => status.peers.iter().filter_map(|it| it.endpoint).collect(),
        None => tunnel.peers.iter().filter_map(|it| it.address()).collect(),
    };
    let mark = tunnel.mark();
    let with_route = |destination| {
        let flow = Flow {
            source: None,
            source_port: 0,
            destination,
            mark,
        };
        (destination, netlink.route_for(&flow))
    };
    let endpoints = endpoints.into_iter().take(MAX_ENDPOINTS);
    endpoints.map(with_route).collect()
}

/// Checks that the endpoints have routes, and that the routes' MTUs fit the tunnel's packets.
fn check_routes(
    facts: &Facts,
    tunnel: &Tunnel,
    state: &State,
    netlink: &mut Netlink,
    report: &mut Report,
) {
    let name = &tunnel.name;
    let (mut path_mtus, mut unrouted) = (Vec::new(), Vec::new());
    for (destination, route) in routes_to_peers(tunnel, state, netlink) {
        let Some(route) = route else {
            unrouted.push(destination.ip());
            continue;
        };
        let link = route.device().and_then(|it| facts.links.get(&it));
        let overhead = match destination {
            SocketAddr::V4(_) => OVERHEAD_OVER_IPV4,
            SocketAddr::V6(_) => OVERHEAD_OVER_IPV6,
        };
        if let Some(link) = link.filter(|link| link.name != *name) {
            let outer = route.mtu.unwrap_or(link.mtu);
            path_mtus.push((outer.saturating_sub(overhead), outer, destination.ip()));
        }
    }
    if let Some(first) = unrouted.first() {
        let endpoints = count(unrouted.len(), "endpoint");
        let text = format_args!("{name} has no route to {endpoints}, such as {first}");
        (report.note(text)).help("bring the uplink up, or correct the peer's endpoint");
    }

    // If the tunnel neither runs nor sets an MTU, `up` chooses one that fits.
    let mtu = state.status().map(|it| it.mtu).or(tunnel.mtu);
    let Some((mtu, (room, outer, endpoint))) = mtu.zip(path_mtus.into_iter().min()) else {
        return;
    };
    if u32::from(mtu) <= room {
        return report.ok(format_args!(
            "{name}: its MTU of {mtu} fits the routes to its peers"
        ));
    }
    let finding = report.note(format_args!(
        "{name} has an MTU of {mtu}, but the route to {endpoint} has room for {room}, so large \
         packets leave in fragments"
    ));
    let allowed = tunnel.peers.iter().flat_map(|peer| &peer.allowed_ips);
    let mut prefixes = allowed.chain(&tunnel.addresses);
    let least = match prefixes.any(|it| it.addr().is_ipv6()) {
        true => limits::IPV6_MIN_MTU,
        false => *limits::MTU.start(),
    };
    if room < least.into() {
        finding.help(format_args!(
            "its MTU cannot be below {least}; raise the route's from {outer}"
        ));
    } else {
        // Leave room for an IPv6 header, since a peer may roam to IPv6.
        let safe = outer.saturating_sub(OVERHEAD_OVER_IPV6).max(least.into());
        set(finding, Cure::TunnelMtu, tunnel, ["mtu", "MTU"], safe);
    }
}

fn check_programs(facts: &Facts, tunnel: &Tunnel, report: &mut Report) {
    let (name, is_unprivileged) = (&tunnel.name, facts.privileges.is_unprivileged());
    let lacks =
        |program, purpose| format!("{name} needs {program} for its {purpose}, and PATH has none");
    if tunnel.hooks != Hooks::default() && !has_program("bash", is_unprivileged) {
        (report.problem(lacks("bash", "hooks"))).run(Cure::Install, install("bash"));
    }
    if tunnel.dns != Dns::default() && !has_program("resolvconf", is_unprivileged) {
        // Under the name resolvconf, systemd's resolvectl acts as that program.
        let command = match Path::new("/run/systemd/resolve/resolv.conf").exists() {
            true => "ln -s /usr/bin/resolvectl /usr/local/bin/resolvconf".into(),
            false => install("openresolv"),
        };
        report.problem(lacks("resolvconf", "DNS")).help(format_args!(
            "`{command}` provides it; DHCP clients then set the host's name servers through it too"
        ));
    }
}
