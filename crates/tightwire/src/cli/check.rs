//! `check`: validates a file, and prints its settings. Field names are JSON keys that users rely
//! on.

use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use ipnet::IpNet;
use serde::Serialize;
use tightwire_config::{self as config, Cpus, Format, Interrupts, Overrides};

use super::show::write_peer_heading;
use crate::Failure;
use crate::cli::terminal;
use crate::text::list;

pub fn run(file: PathBuf, json: bool) -> Result<(), Failure> {
    let config = config::load(&[file], &Overrides::default())?;
    config.warnings.iter().for_each(terminal::warn);
    let settings = Settings {
        tunnel: config.tunnels.into_iter().next().map(Tunnel::from),
        dataplane: config.dataplane.into(),
        metrics: config.metrics.map(|metrics| Metrics {
            listen: metrics.listen,
        }),
    };
    match json {
        true => terminal::print_json(&settings),
        false => terminal::print(settings.to_string()),
    }
}

/// A file's settings without its secrets. `None` means that the value is chosen at start-up.
#[derive(Serialize)]
struct Settings {
    #[serde(flatten)]
    tunnel: Option<Tunnel>,
    dataplane: Dataplane,
    metrics: Option<Metrics>,
}

#[derive(Serialize)]
struct Metrics {
    listen: SocketAddr,
}

#[derive(Serialize)]
struct Tunnel {
    name: String,
    format: &'static str,
    public_key: Option<String>,
    /// Zero lets the kernel choose.
    listen_port: u16,
    address: Vec<IpNet>,
    mtu: Option<u16>,
    table: String,
    fwmark: Option<u32>,
    leak_guard: bool,
    guard_prefixes: Vec<IpNet>,
    clamp_mss: bool,
    multipath: bool,
    source_address: Vec<IpAddr>,
    hooks: Hooks,
    dns: Vec<IpAddr>,
    dns_search: Vec<String>,
    save_config: bool,
    peers: Vec<Peer>,
}

/// Only the number of hooks, since their commands may hold secrets.
#[derive(Serialize)]
struct Hooks {
    pre_up: usize,
    post_up: usize,
    pre_down: usize,
    post_down: usize,
}

#[derive(Serialize)]
struct Peer {
    name: Option<String>,
    public_key: String,
    has_preshared_key: bool,
    endpoint: Option<String>,
    allowed_ips: Vec<IpNet>,
    persistent_keepalive: Option<u16>,
}

#[derive(Serialize)]
struct Dataplane {
    ports: Vec<String>,
    auto_ports: bool,
    threading: String,
    lanes: Option<usize>,
    /// `None` unless the file lists CPUs.
    cpus: Option<Vec<usize>>,
    /// If this is set without `cpus`, the gateway chooses the CPUs at start-up.
    pinned: bool,
    busy_poll: bool,
    interrupts: &'static str,
    interrupt_cpus: Vec<usize>,
    xdp: String,
    firewall: &'static str,
    bypass_prefixes: Vec<IpNet>,
}

impl From<config::Tunnel> for Tunnel {
    fn from(tunnel: config::Tunnel) -> Self {
        Self {
            format: match tunnel.format {
                Format::Toml => "toml",
                Format::WgQuick => "wg-quick",
            },
            public_key: (tunnel.private_key.as_ref()).map(|key| key.public_key().to_base64()),
            listen_port: tunnel.listen_port.unwrap_or(0),
            mtu: tunnel.mtu,
            table: tunnel.table.to_string(),
            fwmark: tunnel.mark(),
            leak_guard: tunnel.leak_guard,
            guard_prefixes: tunnel.guard_prefixes,
            clamp_mss: tunnel.clamp_mss,
            multipath: tunnel.multipath,
            source_address: tunnel.source_addresses,
            hooks: Hooks {
                pre_up: tunnel.hooks.pre_up.len(),
                post_up: tunnel.hooks.post_up.len(),
                pre_down: tunnel.hooks.pre_down.len(),
                post_down: tunnel.hooks.post_down.len(),
            },
            dns: tunnel.dns.servers,
            dns_search: tunnel.dns.search,
            save_config: tunnel.save_config,
            name: tunnel.name,
            address: tunnel.addresses,
            peers: tunnel.peers.into_iter().map(Peer::from).collect(),
        }
    }
}

impl From<config::Peer> for Peer {
    fn from(peer: config::Peer) -> Self {
        Self {
            name: peer.name,
            public_key: peer.public_key.to_base64(),
            has_preshared_key: peer.preshared_key.is_some(),
            endpoint: peer.endpoint.map(|endpoint| endpoint.to_string()),
            allowed_ips: peer.allowed_ips,
            persistent_keepalive: peer.persistent_keepalive,
        }
    }
}

impl From<config::Dataplane> for Dataplane {
    fn from(dataplane: config::Dataplane) -> Self {
        let (interrupts, interrupt_cpus) = match dataplane.interrupts {
            Interrupts::Leave => ("leave", Vec::new()),
            Interrupts::Lanes => ("lanes", Vec::new()),
            Interrupts::Reserved(cpus) => ("reserved", cpus),
        };
        Self {
            ports: dataplane.ports,
            auto_ports: dataplane.auto_ports,
            threading: dataplane.threading.to_string(),
            lanes: dataplane.lanes,
            pinned: dataplane.cpus.is_some(),
            cpus: match dataplane.cpus {
                Some(Cpus::Listed(cpus)) => Some(cpus),
                Some(Cpus::Auto) | None => None,
            },
            busy_poll: dataplane.busy_poll,
            interrupts,
            interrupt_cpus,
            xdp: dataplane.xdp.to_string(),
            firewall: match dataplane.bypass_firewall {
                true => "bypass",
                false => "respect",
            },
            bypass_prefixes: dataplane.bypass_prefixes,
        }
    }
}

fn or(value: Option<impl Display>, absent: &str) -> String {
    value.map_or_else(|| absent.into(), |value| value.to_string())
}

fn on_or_off(is_on: bool) -> &'static str {
    if is_on { "on" } else { "off" }
}

impl Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(tunnel) = &self.tunnel {
            writeln!(f, "{tunnel}")?;
        }
        write!(f, "{}", self.dataplane)?;
        if let Some(metrics) = &self.metrics {
            writeln!(f, "\nmetrics:\n  listen: {}", metrics.listen)?;
        }
        let mut peers = self.tunnel.iter().flat_map(|tunnel| &tunnel.peers);
        peers.try_for_each(|peer| write!(f, "\n{peer}"))
    }
}

impl Display for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = Some(self.listen_port).filter(|&port| port != 0);
        let mark = self.fwmark.map(|mark| format!("{mark:#x}"));
        writeln!(f, "interface: {}", self.name)?;
        let key = or(self.public_key.as_ref(), "(none)");
        writeln!(f, "  public key: {key}")?;
        writeln!(f, "  listening port: {}", or(port, "any free one"))?;
        writeln!(f, "  address: {}", list(&self.address))?;
        writeln!(f, "  mtu: {}", or(self.mtu, "the route's MTU less 80"))?;
        writeln!(f, "  table: {}", self.table)?;
        writeln!(f, "  fwmark: {}", or(mark, "off"))?;
        writeln!(f, "  leak guard: {}", on_or_off(self.leak_guard))?;
        if !self.guard_prefixes.is_empty() {
            writeln!(f, "  guard prefixes: {}", list(&self.guard_prefixes))?;
        }
        writeln!(f, "  clamp mss: {}", on_or_off(self.clamp_mss))?;
        if self.multipath {
            writeln!(f, "  multipath: on")?;
        }
        if !self.source_address.is_empty() {
            writeln!(f, "  source address: {}", list(&self.source_address))?;
        }
        let hooks = [
            (self.hooks.pre_up, "pre-up"),
            (self.hooks.post_up, "post-up"),
            (self.hooks.pre_down, "pre-down"),
            (self.hooks.post_down, "post-down"),
        ];
        let hooks = hooks.iter().filter(|(count, _)| *count > 0);
        let hooks = list(hooks.map(|(count, when)| format!("{count} {when}")));
        writeln!(f, "  hooks: {hooks}")?;
        writeln!(f, "  dns: {}", list(&self.dns))?;
        if !self.dns_search.is_empty() {
            writeln!(f, "  dns search: {}", list(&self.dns_search))?;
        }
        writeln!(f, "  save config: {}", on_or_off(self.save_config))
    }
}

impl Display for Dataplane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "dataplane:")?;
        let auto = self.auto_ports.then_some("auto");
        writeln!(f, "  ports: {}", or(auto, &list(&self.ports)))?;
        writeln!(f, "  threading: {}", self.threading)?;
        if let Some(lanes) = self.lanes {
            writeln!(f, "  lanes: {lanes}")?;
        }
        let unlisted = if self.pinned { "auto" } else { "not pinned" };
        writeln!(f, "  cpus: {}", or(self.cpus.as_ref().map(list), unlisted))?;
        writeln!(f, "  busy poll: {}", on_or_off(self.busy_poll))?;
        match &self.interrupt_cpus[..] {
            [] => writeln!(f, "  interrupts: {}", self.interrupts)?,
            cpus => writeln!(f, "  interrupts: on CPUs {}", list(cpus))?,
        }
        writeln!(f, "  xdp: {}", self.xdp)?;
        writeln!(f, "  firewall: {}", self.firewall)?;
        if !self.bypass_prefixes.is_empty() {
            writeln!(f, "  bypass prefixes: {}", list(&self.bypass_prefixes))?;
        }
        Ok(())
    }
}

impl Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_peer_heading(f, &self.public_key, self.name.as_deref())?;
        if self.has_preshared_key {
            writeln!(f, "  preshared key: (hidden)")?;
        }
        writeln!(f, "  endpoint: {}", or(self.endpoint.as_ref(), "(none)"))?;
        writeln!(f, "  allowed ips: {}", list(&self.allowed_ips))?;
        if let Some(seconds) = self.persistent_keepalive {
            writeln!(f, "  persistent keepalive: every {seconds} s")?;
        }
        Ok(())
    }
}
