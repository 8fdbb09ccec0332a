//! The sysctls that decide whether Linux forwards a tunnel's packets.

use tightwire_config::Tunnel;
use tightwire_linux::forecast::Forecast;
use tightwire_linux::sysctl;
use tightwire_linux::xdp::RpFilter;

use super::case::Case;
use super::report::{Level, Report};
use super::shell::{has_program, install, quote};
use crate::terminal::list;

pub fn check(case: &Case, forecast: &Forecast, report: &mut Report) {
    let tunnels = || case.tunnels.iter().map(|(tunnel, _)| tunnel);
    let carries = |ipv4| {
        let mut prefixes = tunnels()
            .flat_map(|it| &it.peers)
            .flat_map(|it| &it.allowed_ips);
        !case.has_config || prefixes.any(|net| net.addr().is_ipv4() == ipv4)
    };
    let (ipv4, ipv6) = (carries(true), carries(false));
    // The fast path only forwards, so files with ports ask for that.
    let is_gateway = case.has_config && !case.dataplane.ports.is_empty();
    let is_on = [sysctl::forwarding("all").ipv4, sysctl::forwards_any_ipv6()];
    let level = Level::problem_if(is_gateway && !(ipv4 && is_on[0] || ipv6 && is_on[1]));
    let off = |family| format!("{family} forwarding is off, so only this host's own traffic flows");

    let mut forwarded = Vec::new();
    if ipv4 && !is_on[0] {
        (report.add(level, off("IPv4"))).run("sysctl -w net.ipv4.ip_forward=1");
    } else if ipv4 && check_devices(case, forecast, report) {
        forwarded.push("IPv4");
    }
    if ipv6 && !is_on[1] {
        (report.add(level, off("IPv6")))
            .run("sysctl -w net.ipv6.conf.all.forwarding=1")
            .help("an uplink that learns its route from router advertisements needs accept_ra=2 first");
    } else if ipv6 {
        forwarded.push("IPv6");
    }
    if !forwarded.is_empty() {
        report.ok(format_args!("Linux forwards {}", forwarded.join(" and ")));
    }
    for (tunnel, state) in &case.tunnels {
        if !state.is_running() {
            check_ipv6(tunnel, report);
        }
        check_reverse_paths(case, tunnel, report);
    }
}

/// IPv4 has a switch for each device. Returns whether all are on.
fn check_devices(case: &Case, forecast: &Forecast, report: &mut Report) -> bool {
    let ports = forecast.ports.iter().flat_map(|port| &port.devices);
    let ports = ports.filter_map(|it| case.links.get(it));
    let tunnels = case.subjects().filter_map(|(name, _)| case.link(name));
    let names = ports.chain(tunnels).map(|link| &link.name);
    let off: Vec<_> = names.filter(|it| !sysctl::forwarding(it).ipv4).collect();
    if !off.is_empty() {
        let finding = report.note(format_args!("IPv4 forwarding is off on {}", list(&off)));
        for name in &off {
            let file = quote(format!("/proc/sys/net/ipv4/conf/{name}/forwarding"));
            finding.run(format_args!("echo 1 > {file}"));
        }
    }
    off.is_empty()
}

fn check_ipv6(tunnel: &Tunnel, report: &mut Report) {
    let allowed = tunnel.peers.iter().flat_map(|peer| &peer.allowed_ips);
    let routed = allowed.filter(|&&net| tunnel.table.for_prefix(net, tunnel.fwmark).is_some());
    if routed
        .chain(&tunnel.addresses)
        .any(|it| it.addr().is_ipv6())
        && !sysctl::has_ipv6("default")
    {
        let name = &tunnel.name;
        (report.problem(format_args!(
            "{name} has IPv6 prefixes, but new devices get no IPv6"
        )))
        .run("sysctl -w net.ipv6.conf.default.disable_ipv6=0");
    }
}

/// A strict filter harms only a full tunnel, for which `up` has `nft` mark the peers' packets.
fn check_reverse_paths(case: &Case, tunnel: &Tunnel, report: &mut Report) {
    let mut allowed = tunnel.peers.iter().flat_map(|peer| &peer.allowed_ips);
    if !allowed.any(|&net| net.addr().is_ipv4() && tunnel.table.is_full_tunnel(net)) {
        return;
    }
    let name = &tunnel.name;
    let mut nics = case.links.values().filter(|link| link.name != "lo");
    if !nics.any(|link| sysctl::rp_filter(&link.name) == RpFilter::Strict) {
        report.ok(format_args!(
            "{name} takes the default route, and rp_filter is not strict"
        ));
    } else if has_program("nft", case.account.is_ordinary()) {
        report.ok(format_args!(
            "{name} takes the default route, and nft gets it past rp_filter"
        ));
    } else {
        let text = format_args!(
            "{name} takes the default route, so without nft the strict rp_filter drops its peers' \
             packets"
        );
        (report
            .problem(text)
            .run("sysctl -w net.ipv4.conf.all.rp_filter=2"))
        .help(format_args!("or keep it strict: `{}`", install("nftables")));
    }
}
