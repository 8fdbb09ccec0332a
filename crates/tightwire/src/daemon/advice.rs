//! Warns at start-up of what works, but probably not as the user means it to.

use std::collections::BTreeSet;

use ipnet::IpNet;
use tightwire_config::{Dataplane, Table, Tunnel};
use tightwire_linux::machine::NicSite;
use tightwire_linux::provision::Plan;
use tightwire_linux::routing::View;
use tightwire_linux::sysctl;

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
    }
}

pub fn on_busy_polling(dataplane: &Dataplane, nics: &[NicSite]) {
    for nic in nics
        .iter()
        .filter(|nic| dataplane.busy_poll && !nic.defers_interrupts())
    {
        let name = escape(&nic.name);
        tracing::info!(
            "{name} interrupts between busy polls, unless /sys/class/net/{name} has \
             napi_defer_hard_irqs and gro_flush_timeout set, for instance to 2 and 200000"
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

pub fn on_tunnel(plan: &Plan, dataplane: &Dataplane) {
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
}

/// The Ethernet devices that have an address for more than their own link.
fn routed_nics(view: &View) -> impl Iterator<Item = &str> {
    let is_link_local = |net| matches!(net, IpNet::V6(net) if net.addr().is_unicast_link_local());
    let addresses = view.addresses.iter().filter(|it| !is_link_local(it.net));
    let devices: BTreeSet<_> = addresses.map(|it| it.device).collect();
    let links = devices.into_iter().filter_map(|it| view.links.get(&it));
    links
        .filter(|link| link.mac.is_some())
        .map(|link| link.name.as_str())
}
