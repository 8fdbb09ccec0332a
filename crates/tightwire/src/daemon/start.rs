//! Start-up. Whatever can fail without touching the host's routes comes first.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;

use tightwire_config::{self as config, Config, Endpoint, XdpMode};
use tightwire_engine::{Engine, TunnelId, TunnelSetup};
use tightwire_linux::netlink::Netlink;
use tightwire_linux::provision::{self, Device, Plan};
use tightwire_linux::udp::Listener;
use tightwire_linux::{Bell, Error, FastPath, Filters, KernelPath, LanePorts, Mode};
use tightwire_packet::PrefixTable;
use tightwire_protocol::PeerId;

use super::control::{Control, Inputs};
use super::firewall::Firewall;
use super::mailbox::Mailbox;
use super::overflows::Overflows;
use super::router::Router;
use super::threads::Layout;
use super::tunnel::{Identity, Tunnel};
use super::{advice, resolver};
use crate::Failure;

const _: () = assert!(config::limits::LANES <= tightwire_engine::MAX_LANES);

/// Returns once the gateway forwards.
pub fn start(mut config: Config) -> Result<Control, Failure> {
    for warning in &config.warnings {
        tracing::warn!("{warning}");
    }
    config.tunnels.iter().for_each(advice::on_guard);
    let nics = FastPath::sites(&config.dataplane.ports)?;
    let layout = Layout::choose(&config.dataplane, &nics)?;
    let bell = Bell::new()?;
    let (mailbox, requests) = Mailbox::new(Arc::clone(&bell));
    mailbox.forward_signals()?;
    let mut claims = Vec::new();
    for (tunnel, id) in config.tunnels.iter().zip((0..).map(TunnelId)) {
        claims.push((mailbox.forward_commands(id, &tunnel.name)?, id));
    }
    let resolved = resolver::start(&config.tunnels, &bell)?;
    for (tunnel, peer, address) in resolved.try_iter() {
        let peers = &mut config.tunnels[usize::from(tunnel.0)].peers;
        peers[peer.0 as usize].endpoint = Some(Endpoint::Address(address));
    }
    let bind = |tunnel: &config::Tunnel| Listener::bind(tunnel.listen_port, tunnel.mark());
    let listeners: Vec<_> = config.tunnels.iter().map(bind).collect::<Result<_, _>>()?;

    let mut host = Host::open()?;
    let waker = Waker::from(Arc::clone(&bell));
    let dataplane = &config.dataplane;
    let firewall = Firewall::watch(dataplane, waker.clone())?;
    let (fast_path, supplies) = FastPath::open(
        dataplane.ports.clone(),
        insisted_mode(dataplane.xdp),
        Filters::new(dataplane.bypass_prefixes.clone()),
        layout.tuning(),
        waker.clone(),
    )?;

    let (mut setups, mut paths, mut tunnels) = (vec![], vec![], vec![]);
    for ((tunnel, listener), (claim, id)) in config.tunnels.into_iter().zip(listeners).zip(claims) {
        let plan = plan(&tunnel, listener.port);
        let Device { tun, index, mtu } = host.apply(&plan)?;
        let Listener {
            port,
            control,
            lane,
        } = listener;
        let identity = Identity {
            id,
            device: index,
            listen_port: port,
            mark: plan.mark,
        };
        let overflows = Overflows::new(&mut host.netlink, &plan.name, &lane)?;
        setups.push(lane_setup(&tunnel, mtu));
        paths.push(KernelPath { tun, udp: lane });
        tunnels.push(Tunnel::new(
            tunnel, plan, identity, mtu, control, overflows, claim,
        )?);
    }

    let router = Router::new(fast_path, firewall, &tunnels, waker.clone())?;
    let equipment = LanePorts::for_lanes(layout.threads, supplies, paths)?;
    let engine = Engine::new(layout.threads, equipment, setups, waker);
    let inputs = Inputs {
        bell,
        requests,
        resolved,
    };
    let control = Control::start(engine, layout, router, tunnels, inputs)?;
    advice::on_dataplane(&config.dataplane, control.view());
    advice::on_busy_polling(&config.dataplane, &nics);
    for Tunnel { plan, .. } in control.tunnels() {
        advice::on_tunnel(plan, &config.dataplane);
    }
    host.keep_all();
    mailbox.announce_ready();
    Ok(control)
}

fn insisted_mode(xdp: XdpMode) -> Option<Mode> {
    match xdp {
        XdpMode::Auto => None,
        XdpMode::ZeroCopy => Some(Mode::ZeroCopy),
        XdpMode::Copy => Some(Mode::Copy),
    }
}

fn plan(tunnel: &config::Tunnel, listen_port: u16) -> Plan {
    let prefixes = tunnel.peers.iter().flat_map(|peer| &peer.allowed_ips);
    let route = |&prefix| Some((tunnel.table.for_prefix(prefix, tunnel.fwmark)?, prefix));
    let routes: Vec<_> = prefixes.filter_map(route).collect();
    let full_tunnel = routes
        .iter()
        .filter(|(_, prefix)| tunnel.table.is_full_tunnel(*prefix));
    let endpoints: Vec<SocketAddr> = tunnel
        .peers
        .iter()
        .filter_map(config::Peer::address)
        .collect();
    Plan {
        name: tunnel.name.clone(),
        addresses: tunnel.addresses.clone(),
        mtu: tunnel.mtu,
        endpoints,
        listen_port,
        mark: tunnel.mark(),
        full_tunnel: full_tunnel.copied().collect(),
        routes,
        leak_guard: tunnel.leak_guard,
        guard_prefixes: tunnel.guard_prefixes.clone(),
    }
}

fn lane_setup(tunnel: &config::Tunnel, mtu: u16) -> TunnelSetup {
    let peers = tunnel.peers.iter().zip((0..).map(PeerId));
    let prefixes =
        peers.flat_map(|(peer, id)| peer.allowed_ips.iter().map(move |&net| (0, net, id)));
    TunnelSetup {
        mtu,
        clamp_mss: tunnel.clamp_mss,
        peers: tunnel.peers.len(),
        allowed_ips: PrefixTable::from_ranked(prefixes),
    }
}

/// Undoes a start that fails. An earlier run's leak guard stays, since only `down` may lift it.
struct Host {
    netlink: Netlink,
    new_tunnels: Vec<String>,
}

impl Host {
    fn open() -> Result<Self, Error> {
        Ok(Self {
            netlink: Netlink::open()?,
            new_tunnels: Vec::new(),
        })
    }

    fn apply(&mut self, plan: &Plan) -> Result<Device, Error> {
        if !provision::has_remains(&mut self.netlink, &plan.name)? {
            self.new_tunnels.push(plan.name.clone());
        }
        provision::apply(&mut self.netlink, plan)
    }

    fn keep_all(mut self) {
        self.new_tunnels.clear();
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        for name in &self.new_tunnels {
            if let Err(error) = provision::remove(&mut self.netlink, name) {
                tracing::warn!("{error}; run `tightwire down {name}`");
            }
        }
    }
}
