//! Start-up warnings about settings that work, but probably not as the user intends.

use tightwire_config::{Dataplane, Format, Table, Tunnel};
use tightwire_host::netlink::{Link, Netlink};
use tightwire_host::topology::NicLocation;
use tightwire_host::{routed_nics, sysctl};

use crate::text::{escape, list};

pub fn on_dataplane(dataplane: &Dataplane) {
    if dataplane.ports.is_empty() {
        let routed = Netlink::open().and_then(|mut netlink| routed_nics(&mut netlink));
        let mut names: Vec<_> = (routed.iter().flatten())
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

pub fn on_busy_polling(dataplane: &Dataplane, nics: &[NicLocation]) {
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
    let guards_nothing = tunnel.table == Table::Off && tunnel.guard_prefixes.is_empty();
    if guards_nothing && tunnel.leak_guard && tightwire_device::has_file(tunnel) {
        let first_step = match tunnel.format {
            Format::Toml => "",
            Format::WgQuick => "convert the file with `tightwire import`, and ",
        };
        tracing::warn!(
            "{} guards nothing, so a packet whose route into it is gone may leave in the clear; \
             {first_step}list the prefixes to protect in `guard_prefixes`",
            tunnel.name
        );
    }
}

/// Call this after the tunnel's hooks have run, since they may turn forwarding on.
pub fn on_forwarding(tunnel: &Tunnel, dataplane: &Dataplane) {
    let name = &tunnel.name;
    // A hook may have moved the device to another namespace.
    if Link::named(name).is_none() {
        return;
    }
    let forwarding = sysctl::forwarding(name);
    let families = [
        (true, forwarding.ipv4, "net.ipv4.ip_forward"),
        (false, forwarding.ipv6, "net.ipv6.conf.all.forwarding"),
    ];
    for (ipv4, is_on, setting) in families {
        let is_routed = tunnel.routes().any(|(_, net)| net.addr().is_ipv4() == ipv4);
        // Without ports, this may well be a host that serves only itself.
        if is_routed && !is_on && (dataplane.auto_ports || !dataplane.ports.is_empty()) {
            tracing::warn!(
                "{name} carries only this host's own traffic, since {setting} is off; \
                 `tightwire doctor` prints the command that turns it on"
            );
        }
    }
}
