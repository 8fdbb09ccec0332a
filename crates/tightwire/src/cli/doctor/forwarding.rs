//! Checks the sysctls that decide whether Linux forwards a tunnel's packets.

use std::collections::BTreeSet;
use std::fs;

use tightwire_config::Tunnel;
use tightwire_host::sysctl;
use tightwire_io::forecast::Forecast;
use tightwire_io::xdp::RpFilter;

use super::cure::Cure;
use super::facts::Facts;
use super::report::{Finding, Level, Report};
use super::shell::{has_program, install, quote};
use crate::text::list;

/// From `linux/ipv6_route.h`.
const RTF_ADDRCONF: u32 = 0x4_0000;

pub fn check(facts: &Facts, forecast: &Forecast, report: &mut Report) {
    let tunnels = || facts.tunnels.iter().map(|(tunnel, _)| tunnel);
    let carries = |ipv4| {
        let peers = tunnels().flat_map(|it| &it.peers);
        let mut prefixes = peers.flat_map(|it| &it.allowed_ips);
        !facts.has_config || prefixes.any(|net| net.addr().is_ipv4() == ipv4)
    };
    let (ipv4, ipv6) = (carries(true), carries(false));
    // The fast path only handles forwarded packets, so a file with ports implies a gateway.
    let is_gateway = facts.has_config && !facts.dataplane.ports.is_empty();
    let is_on = [sysctl::forwarding("all").ipv4, sysctl::forwards_any_ipv6()];
    let level = Level::problem_if(is_gateway && !(ipv4 && is_on[0] || ipv6 && is_on[1]));
    let mut forwarded = Vec::new();
    for (family, is_carried, is_on) in [("IPv4", ipv4, is_on[0]), ("IPv6", ipv6, is_on[1])] {
        if is_carried && !is_on {
            let text = format!("{family} forwarding is off, so only this host's own traffic flows");
            turn_on(report.add(level, text), family == "IPv4", is_gateway);
        } else if is_carried && (family == "IPv6" || check_devices(facts, forecast, report)) {
            forwarded.push(family);
        }
    }
    if !forwarded.is_empty() {
        report.ok(format_args!("Linux forwards {}", forwarded.join(" and ")));
    }
    for (tunnel, state) in &facts.tunnels {
        if !state.is_running() {
            check_ipv6(tunnel, report);
        }
        check_reverse_paths(facts, tunnel, report);
    }
}

/// Prints a `run:` line only on a gateway: pasting it must not turn any other host into a router.
fn turn_on(finding: &mut Finding, ipv4: bool, is_gateway: bool) {
    let (cure, command) = match ipv4 {
        true => (
            Cure::Ipv4Forwarding,
            "sysctl -w net.ipv4.ip_forward=1".into(),
        ),
        false => (Cure::Ipv6Forwarding, ipv6_command()),
    };
    if is_gateway {
        (finding.run(cure, command))
            .help("Linux then forwards between all devices, unless a forward chain refuses it");
    } else {
        finding.help(format_args!(
            "if other hosts are to use the tunnel through this one: `{command}`"
        ));
    }
}

/// When forwarding is turned on, Linux deletes the routes that it has from router advertisements
/// and ignores later ones, except on a device whose `accept_ra` is 2 by then.
fn ipv6_command() -> String {
    // With slashes as separators, sysctl keeps the dot in a device name such as eth0.10.
    let keep = |device| quote(format!("net/ipv6/conf/{device}/accept_ra=2")) + " ";
    let settings = String::from_iter(advertised_devices().into_iter().map(keep));
    format!("sysctl -w {settings}net.ipv6.conf.all.forwarding=1")
}

/// The devices that have a route or a prefix from a router advertisement. This reads /proc, because
/// netlink does not distinguish such a prefix from that of a static address.
fn advertised_devices() -> BTreeSet<String> {
    let routes = fs::read_to_string("/proc/thread-self/net/ipv6_route").unwrap_or_default();
    let device_if_advertised = |route: &str| {
        let mut fields = route.split_whitespace().skip(8);
        let flags = u32::from_str_radix(fields.next()?, 16).ok()?;
        (flags & RTF_ADDRCONF != 0).then_some(fields.next()?.to_owned())
    };
    routes.lines().filter_map(device_if_advertised).collect()
}

/// IPv4 forwarding can be turned off for each device. Returns whether it is on for all of ours.
fn check_devices(facts: &Facts, forecast: &Forecast, report: &mut Report) -> bool {
    let ports = forecast.ports.iter().flat_map(|port| &port.devices);
    let ports = ports.filter_map(|it| facts.links.get(it));
    let tunnels = facts
        .checked_tunnels()
        .filter_map(|(name, _)| facts.link(name));
    let names = ports.chain(tunnels).map(|link| &link.name);
    let off: Vec<_> = names.filter(|it| !sysctl::forwarding(it).ipv4).collect();
    if !off.is_empty() {
        let finding = report.note(format_args!("IPv4 forwarding is off on {}", list(&off)));
        // Only `help:`, since it may be off on purpose: on an uplink that protects the LAN.
        for name in &off {
            let file = quote(format!("/proc/sys/net/ipv4/conf/{name}/forwarding"));
            finding.help(format_args!(
                "if packets that arrive on {name} are meant to reach other hosts: `echo 1 > {file}`"
            ));
        }
    }
    off.is_empty()
}

fn check_ipv6(tunnel: &Tunnel, report: &mut Report) {
    let allowed = tunnel.peers.iter().flat_map(|peer| &peer.allowed_ips);
    let routed = allowed.filter(|&&net| tunnel.table.for_prefix(net, tunnel.fwmark).is_some());
    let has_ipv6 = routed
        .chain(&tunnel.addresses)
        .any(|it| it.addr().is_ipv6());
    if has_ipv6 && !sysctl::has_ipv6("default") {
        let name = &tunnel.name;
        let text = format_args!("{name} has IPv6 prefixes, but new devices get no IPv6");
        let command = "sysctl -w net.ipv6.conf.default.disable_ipv6=0";
        report.problem(text).run(Cure::Ipv6OnNewDevices, command);
    }
}

/// A strict rp_filter harms only a full tunnel, for which `up` uses `nft` to mark the peers'
/// packets.
fn check_reverse_paths(facts: &Facts, tunnel: &Tunnel, report: &mut Report) {
    let mut allowed = tunnel.peers.iter().flat_map(|peer| &peer.allowed_ips);
    if !allowed.any(|&net| net.addr().is_ipv4() && tunnel.table.is_full_tunnel(net)) {
        return;
    }
    let name = &tunnel.name;
    let mut nics = facts.links.values().filter(|link| link.name != "lo");
    if !nics.any(|link| sysctl::rp_filter(&link.name) == RpFilter::Strict) {
        report.ok(format_args!(
            "{name} takes the default route, and rp_filter is not strict"
        ));
    } else if has_program("nft", facts.privileges.is_unprivileged()) {
        report.ok(format_args!(
            "{name} takes the default route, and nft gets it past rp_filter"
        ));
    } else {
        let text = format_args!(
            "{name} takes the default route, so without nft the strict rp_filter drops its peers' \
             packets"
        );
        // A loose rp_filter would work too, but would admit spoofed sources on every device.
        report.problem(text).run(Cure::Install, install("nftables"));
    }
}
