//! Warns at start-up of what works, but probably not as the user means it to.

use std::collections::BTreeSet;

use tightwire_config::{Dataplane, Table, Tunnel};
use tightwire_linux::netlink::{MAIN_TABLE, Route};
use tightwire_linux::provision::Plan;
use tightwire_linux::routing::View;
use tightwire_linux::sysctl;
use tightwire_linux::xdp::RpFilter;

use crate::terminal::{escape, list};

pub fn on_dataplane(dataplane: &Dataplane, view: &View) {
    if dataplane.ports.is_empty() {
        let mut names: Vec<_> = routed_nics(view)
            .map(|name| format!("\"{}\"", escape(name)))
            .collect();
        if names.is_empty() {
            names = vec!["\"lan0\"".into(), "\"wan0\"".into()];
        }
        tracing::info!(
            "no ports, so all traffic takes the kernel path; for AF_XDP add under [dataplane]: \
             ports = [{}]",
            list(names)
        );
    } else if !dataplane.bypass_firewall {
        tracing::warn!(
            "the fast path skips netfilter rules (NAT too) and qdiscs on {}; \
             to accept that, add under [dataplane]: firewall = \"bypass\"",
            list(&dataplane.ports)
        );
    }
}

pub fn on_guard(tunnel: &Tunnel) {
    if tunnel.table == Table::Off && tunnel.leak_guard && tunnel.guard_prefixes.is_empty() {
        tracing::warn!(
            "{} guards nothing, so a packet whose route into it is gone may leave in the clear; \
             list what must not in `guard_prefixes`",
            tunnel.name
        );
    }
}

pub fn on_tunnel(plan: &Plan, dataplane: &Dataplane, view: &View) {
    let name = &plan.name;
    let forwarding = sysctl::forwarding(name);
    let families = [
        (true, forwarding.ipv4, "net.ipv4.ip_forward"),
        (false, forwarding.ipv6, "net.ipv6.conf.all.forwarding"),
    ];
    for (ipv4, is_on, setting) in families {
        let is_routed = plan
            .routes
            .iter()
            .any(|(_, net)| net.addr().is_ipv4() == ipv4);
        // Without ports, this may well be a host that serves only itself.
        if is_routed && !is_on && !dataplane.ports.is_empty() {
            tracing::warn!(
                "{name} carries only this host's own traffic; to forward, `sysctl -w {setting}=1`"
            );
        }
    }
    if plan.full_tunnel.iter().any(|(_, net)| net.addr().is_ipv4()) {
        for nic in routed_nics(view).filter(|nic| sysctl::rp_filter(nic) == RpFilter::Strict) {
            tracing::warn!(
                "{name} takes the default route, so the strict reverse-path filter on {nic} drops \
                 its peers' packets; `sysctl -w net/ipv4/conf/{nic}/rp_filter=2`",
                nic = escape(nic)
            );
        }
    }
}

/// The Ethernet devices that the main table uses.
fn routed_nics(view: &View) -> impl Iterator<Item = &str> {
    let routes = view.routes.iter().filter(|route| route.table == MAIN_TABLE);
    let devices: BTreeSet<_> = routes.filter_map(Route::device).collect();
    let links = devices.into_iter().filter_map(|device| view.link(device));
    links
        .filter(|link| link.mac.is_some())
        .map(|link| link.name.as_str())
}
