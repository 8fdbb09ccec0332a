//! Start-up. After the first hooks, whatever can fail without touching the host's routes comes first.

use std::sync::Arc;
use std::task::Waker;

use crossbeam::channel::Receiver;
use tightwire_config::{self as config, Dataplane, Metrics, XdpMode};
use tightwire_dataplane::{Engine, TunnelSetup};
use tightwire_host::netlink::Netlink;
use tightwire_host::routed_nics;
use tightwire_io::udp::Listener;
use tightwire_io::{FastPath, Filters, KernelPaths, LanePorts, Mode};
use tightwire_sandbox::Reserve;
use tightwire_sys::EventFd;

use super::control::{Common, Control, Inputs};
use super::firewall::Firewall;
use super::lane_threads::LaneThreads;
use super::layout::Layout;
use super::mailbox::Job;
use super::requests::Desk;
use super::resolver::Resolver;
use super::router::Router;
use super::supervisor::Kept;
use super::tunnel::Tunnel;
use super::{advice, systemd};
use crate::Failure;
use crate::api::metrics;

const _: () = assert!(config::limits::LANES <= tightwire_dataplane::MAX_LANES);

/// Returns once the gateway forwards. After a failure there is enough memory, and there are enough
/// descriptors, to undo what it has done.
pub fn start(
    kept: &mut [Kept],
    (mut dataplane, metrics): (Dataplane, Option<Metrics>),
    desk: &Desk,
    (bell, jobs): (Arc<EventFd>, Receiver<Job>),
) -> Result<Control, Failure> {
    let reserve = Reserve::take()?;
    for tunnel in &mut *kept {
        advice::on_guard(&tunnel.file);
        tunnel.begin_start()?;
    }
    if dataplane.auto_ports {
        dataplane.ports = routed_nics(&mut Netlink::open()?)?;
        dataplane.ports.truncate(config::limits::PORTS);
    }
    let nics = FastPath::sites(&dataplane.ports)?;
    let layout = Layout::choose(&dataplane, &nics)?;
    let metrics = metrics
        .map(|it| metrics::Listener::bind(it.listen))
        .transpose()?;
    let mut resolver = Resolver::new(Arc::clone(&bell));
    let answers = resolver.resolve_all(kept.iter().map(|it| &*it.file));
    let bind = |Kept { file, .. }: &Kept| {
        let readers = KernelPaths::readers(layout.threads, kept.len(), file.peers.len());
        Listener::bind(file.listen_port, file.mark(), readers)
    };
    let listeners: Vec<_> = kept.iter().map(bind).collect::<Result<_, _>>()?;

    let waker = Waker::from(Arc::clone(&bell));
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

    let provide = |(kept, listener): (&Kept, _)| Tunnel::provide(kept, listener, &answers);
    let tunnels: Vec<_> = kept
        .iter()
        .zip(listeners)
        .map(provide)
        .collect::<Result<_, _>>()?;
    let router = Router::new(fast_path, firewall, &tunnels, waker.clone())?;
    let paths = KernelPaths::new(tunnels.len());
    let equipment = LanePorts::for_lanes(layout.threads, supplies, &paths)?;
    let setups = tunnels.iter().map(|tunnel| TunnelSetup {
        mtu: tunnel.mtu,
        ..TunnelSetup::default()
    });
    let engine = Engine::new(layout.threads, equipment, setups.collect(), waker);
    let (lanes, lane_threads) = LaneThreads::launch(engine, &layout)?;
    let common = Common {
        router,
        lanes,
        paths,
        resolver,
    };
    let wishes = desk.wishes.clone();
    let inputs = Inputs { bell, jobs, wishes };
    let mut control = Control::new(tunnels, common, lane_threads, layout, inputs);
    reserve.check()?;
    control.begin(answers)?;

    advice::on_dataplane(&dataplane);
    advice::on_busy_polling(&dataplane, &nics);
    for tunnel in kept {
        let served = desk.serve_uapi(tunnel);
        tunnel.uapi = served
            .inspect_err(|it| tracing::warn!("`wg` will not work: {it}"))
            .ok();
    }
    if let Some(metrics) = metrics {
        let mailbox = desk.mailbox.clone();
        let statuses = move || mailbox.call(|control| control.statuses(None));
        metrics.serve(move || statuses().unwrap_or(Ok(Vec::new())))?;
    }
    systemd::feed_watchdog(desk.mailbox.clone())?;
    reserve.check()?;
    Ok(control)
}

pub fn insisted_mode(xdp: XdpMode) -> Option<Mode> {
    match xdp {
        XdpMode::Auto => None,
        XdpMode::ZeroCopy => Some(Mode::ZeroCopy),
        XdpMode::Copy => Some(Mode::Copy),
    }
}
