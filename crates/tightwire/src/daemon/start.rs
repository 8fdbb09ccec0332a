//! Start-up. After the PreUp hooks, the steps that do not touch the host's routes come first, so
//! that most failures leave the routes alone.

use std::sync::Arc;
use std::task::Waker;

use tightwire_config::{self as config, Dataplane, Metrics, XdpMode};
use tightwire_dataplane::{Engine, TunnelSetup};
use tightwire_host::netlink::Netlink;
use tightwire_host::routed_nics;
use tightwire_io::udp::Listener;
use tightwire_io::{FastPath, Filters, KernelPaths, LanePorts, Mode};
use tightwire_sandbox::Reserve;

use super::control::{Channels, Control, Firewall, LaneThreads, Resolver, Router, Shared, Tunnel};
use super::layout::Layout;
use super::server::ControlServer;
use super::supervisor::ManagedTunnel;
use super::{advice, systemd};
use crate::Failure;
use crate::api::metrics;

const _: () = assert!(config::limits::LANES <= tightwire_dataplane::MAX_LANES);

/// Returns once the gateway forwards. A reserve of memory and descriptors is held meanwhile, so
/// that the caller can undo a start that failed for lack of those.
pub fn start(
    managed: &mut [ManagedTunnel],
    (mut dataplane, metrics): (Dataplane, Option<Metrics>),
    server: &Arc<ControlServer>,
    channels: Channels,
) -> Result<Control, Failure> {
    let reserve = Reserve::take()?;
    let mut states = Vec::new();
    for tunnel in &mut *managed {
        advice::on_guard(&tunnel.file);
        states.push(tunnel.begin_start()?);
    }
    if dataplane.auto_ports {
        dataplane.ports = routed_nics(&mut Netlink::open()?)?;
        dataplane.ports.truncate(config::limits::PORTS);
    }
    let nics = FastPath::locations(&dataplane.ports)?;
    let layout = Layout::choose(&dataplane, &nics)?;
    let metrics = metrics
        .map(|it| metrics::Listener::bind(it.listen))
        .transpose()?;
    let mut resolver = Resolver::new(Arc::clone(&channels.waker));
    let answers = resolver.resolve_all(managed.iter().map(|it| &*it.file));
    let bind = |ManagedTunnel { file, .. }: &ManagedTunnel| {
        let readers = KernelPaths::readers(layout.threads, managed.len(), file.peers.len());
        Listener::bind(file.listen_port, file.mark(), readers)
    };
    let listeners: Vec<_> = managed.iter().map(bind).collect::<Result<_, _>>()?;

    let waker = Waker::from(Arc::clone(&channels.waker));
    let firewall = Firewall::watch(&dataplane, waker.clone())?;
    reserve.check()?;
    let (fast_path, supplies) = FastPath::open(
        dataplane.ports.clone(),
        insisted_mode(dataplane.xdp),
        Filters::new(
            !dataplane.bypass_firewall,
            dataplane.bypass_prefixes.clone(),
        ),
        layout.tuning(),
        waker.clone(),
    )?;

    reserve.check()?;
    let create = |(tunnel, listener)| Tunnel::create(tunnel, listener, &answers);
    let tunnels: Vec<_> = managed
        .iter()
        .zip(listeners)
        .map(create)
        .collect::<Result<_, _>>()?;
    let interfaces = (tunnels.iter()).map(|it| (it.device.name().to_owned(), it.interface.index));
    let kernel_paths = KernelPaths::new(tunnels.len(), firewall.udp_gro.clone());
    let mut router = Router::new(fast_path, firewall, interfaces, waker.clone())?;
    let lane_ports = LanePorts::for_lanes(layout.threads, supplies, &kernel_paths)?;
    let setups = tunnels.iter().map(|tunnel| TunnelSetup {
        mtu: tunnel.interface.mtu,
        ..TunnelSetup::default()
    });
    let engine = Engine::new(layout.threads, lane_ports, setups.collect(), waker);
    let (mut lanes, lane_threads) = LaneThreads::launch(engine, &layout)?;
    router.start_offload(&mut lanes)?;
    let shared = Shared {
        router,
        lanes,
        kernel_paths,
        resolver,
    };
    let mut control = Control::new(tunnels, shared, lane_threads, layout, channels);
    reserve.check()?;
    control.start(answers, states)?;

    advice::on_dataplane(&dataplane);
    advice::on_busy_polling(&dataplane, &nics);
    for tunnel in managed {
        let served = server.serve_uapi(tunnel);
        tunnel.uapi = served
            .inspect_err(|it| tracing::warn!("`wg` will not work: {it}"))
            .ok();
    }
    if let Some(metrics) = metrics {
        server.serve_metrics(metrics)?;
    }
    systemd::feed_watchdog(server.control.clone())?;
    reserve.check()?;
    Ok(control)
}

/// The XDP mode that the configuration requires, if it names one.
pub fn insisted_mode(xdp: XdpMode) -> Option<Mode> {
    match xdp {
        XdpMode::Auto => None,
        XdpMode::ZeroCopy => Some(Mode::ZeroCopy),
        XdpMode::Copy => Some(Mode::Copy),
    }
}
