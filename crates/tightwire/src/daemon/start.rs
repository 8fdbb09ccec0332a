//! Start-up. After the PreUp hooks, the steps that do not touch the host's routes come first, so
//! that most failures leave the routes alone.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::thread::JoinHandle;

use crossbeam::channel::{self, Receiver, Sender};
use tightwire_config::{self as config, Dataplane, Metrics, XdpMode};
use tightwire_dataplane::{Engine, TunnelSetup};
use tightwire_host::netlink::Netlink;
use tightwire_host::routed_nics;
use tightwire_host::topology::NicLocation;
use tightwire_io::udp::Listener;
use tightwire_io::{FastPath, Filters, KernelPaths, LaneNics, LanePorts, Mode, NicsState};
use tightwire_sandbox::Reserve;
use tightwire_sandbox::threads::{Role, spawn};

use super::control::{Channels, Control, Firewall, LaneThreads, Resolver, Router, Shared, Tunnel};
use super::layout::Layout;
use super::server::ControlServer;
use super::supervisor::{self, Beginning, ManagedTunnel, Request, SignalThread, Supervisor};
use super::{advice, safeguards, systemd};
use crate::Failure;
use crate::api::{control_socket, metrics};

const _: () = assert!(config::limits::LANES <= tightwire_dataplane::MAX_LANES);

/// The signals' thread and the supervisor's. They are started first, because nothing may fail once
/// the start has succeeded.
pub struct Threads {
    pub server: Arc<ControlServer>,
    pub signals: SignalThread,
    pub requests: Receiver<Request>,
    launch: Sender<(Supervisor, Beginning)>,
    supervisor: JoinHandle<Result<(), Failure>>,
}

impl Threads {
    pub fn start() -> Result<(Self, Channels), Failure> {
        let (channels, handle, requests) = Channels::new()?;
        let signals = SignalThread::start(channels.supervisor.clone())?;
        let (launch, launched) = channel::bounded::<(Supervisor, Beginning)>(1);
        let supervise = move || launched.recv().map_or(Ok(()), |(it, how)| it.run(how));
        let threads = Self {
            server: ControlServer::new(handle, channels.supervisor.clone()),
            signals,
            requests,
            launch,
            supervisor: spawn("keeper", Role::SUPERVISOR, supervise)?,
        };
        Ok((threads, channels))
    }

    /// Leaves the calling thread only the control thread's privileges, and lets the supervisor run.
    pub fn supervise(
        self,
        supervisor: Supervisor,
        beginning: Beginning,
    ) -> JoinHandle<Result<(), Failure>> {
        let dataplane = &supervisor.process.0;
        let has_ports = dataplane.auto_ports || !dataplane.ports.is_empty();
        let role = Role::of_control(has_ports).with_access_to(control_socket::DIRECTORY);
        role.assume();
        supervisor::unblock_signals();
        safeguards::missing().for_each(|it| tracing::warn!("{it}"));
        self.server.is_running.store(true, Ordering::Release);
        let _ = self.launch.send((supervisor, beginning));
        self.supervisor
    }
}

/// Returns once the gateway forwards. A reserve of memory and descriptors is held meanwhile, so
/// that the caller can undo a start that failed for lack of those.
pub fn start(
    managed: &mut [ManagedTunnel],
    (mut dataplane, metrics): (Dataplane, Option<Metrics>),
    server: &Arc<ControlServer>,
    channels: Channels,
) -> Result<(Control, Option<metrics::Listener>), Failure> {
    let reserve = Reserve::take()?;
    let mut states = Vec::new();
    for tunnel in &mut *managed {
        advice::on_guard(&tunnel.file);
        states.push(tunnel.begin_start()?);
    }
    let (layout, nics) = choose_layout(&mut dataplane)?;
    let metrics = metrics
        .map(|it| metrics::Listener::bind(it.listen))
        .transpose()?;
    let mut resolver = Resolver::new(Arc::clone(&channels.waker));
    let answers = resolver.resolve_all(managed.iter().map(|it| (it.id, &*it.file)));
    let bind = |ManagedTunnel { file, .. }: &ManagedTunnel| {
        let readers = KernelPaths::readers(layout.threads, managed.len(), file.peers.len());
        Listener::bind(file.listen_port, file.mark(), readers)
    };
    let listeners: Vec<_> = managed.iter().map(bind).collect::<Result<_, _>>()?;

    reserve.check()?;
    let ports = Ports::open(&dataplane, &layout, &channels, None)?;

    reserve.check()?;
    let create = |(tunnel, listener)| Tunnel::create(tunnel, listener, &answers);
    let tunnels = managed.iter().zip(listeners).map(create);
    let tunnels = tunnels.collect::<Result<_, _>>()?;
    let mut control = ports.connect(tunnels, resolver, layout, channels)?;
    reserve.check()?;
    control.start(answers, states)?;

    advice::on_dataplane(&dataplane);
    advice::on_busy_polling(&dataplane, &nics);
    serve_clients(managed, metrics.as_ref(), server)?;
    reserve.check()?;
    Ok((control, metrics))
}

/// Also chooses the ports, if the configuration leaves that to us.
pub fn choose_layout(dataplane: &mut Dataplane) -> Result<(Layout, Vec<NicLocation>), Failure> {
    if dataplane.auto_ports {
        dataplane.ports = routed_nics(&mut Netlink::open()?)?;
        dataplane.ports.truncate(config::limits::PORTS);
    }
    let nics = FastPath::locations(&dataplane.ports)?;
    Ok((Layout::choose(dataplane, &nics)?, nics))
}

pub fn filters(dataplane: &Dataplane) -> Filters {
    let prefixes = dataplane.bypass_prefixes.clone();
    Filters::new(!dataplane.bypass_firewall, prefixes)
}

/// The bound NICs, which take no frames yet.
pub struct Ports {
    firewall: Firewall,
    fast_path: FastPath,
    supplies: Vec<LaneNics>,
}

impl Ports {
    pub fn open(
        dataplane: &Dataplane,
        layout: &Layout,
        channels: &Channels,
        inherited: Option<NicsState<OwnedFd>>,
    ) -> Result<Self, Failure> {
        let waker = Waker::from(Arc::clone(&channels.waker));
        let firewall = Firewall::watch(dataplane, waker.clone())?;
        let (fast_path, supplies) = FastPath::open(
            dataplane.ports.clone(),
            insisted_mode(dataplane.xdp),
            filters(dataplane),
            layout.tuning(),
            waker,
            inherited,
        )?;
        Ok(Self {
            firewall,
            fast_path,
            supplies,
        })
    }

    /// Starts the lanes for these ports and tunnels. The tunnels have no peers yet.
    pub fn connect(
        self,
        tunnels: Vec<Tunnel>,
        resolver: Resolver,
        layout: Layout,
        channels: Channels,
    ) -> Result<Control, Failure> {
        let waker = Waker::from(Arc::clone(&channels.waker));
        let interfaces =
            (tunnels.iter()).map(|it| (it.device.name().to_owned(), it.interface.index));
        let kernel_paths = KernelPaths::new(tunnels.len(), self.firewall.udp_gro.clone())?;
        super::merging::start(kernel_paths.clone())?;
        let mut router = Router::new(self.fast_path, self.firewall, interfaces, waker.clone())?;
        let lane_ports = LanePorts::for_lanes(layout.threads, self.supplies, &kernel_paths)?;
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
            is_restarting: false,
        };
        Ok(Control::new(
            tunnels,
            shared,
            lane_threads,
            layout,
            channels,
        ))
    }
}

/// Starts the threads that serve `wg`, the metrics and systemd's watchdog.
pub fn serve_clients(
    managed: &mut [ManagedTunnel],
    metrics: Option<&metrics::Listener>,
    server: &Arc<ControlServer>,
) -> Result<(), Failure> {
    for tunnel in managed {
        let is_inherited = tunnel.uapi.is_some();
        match server.serve_uapi(tunnel) {
            Err(failure) if !is_inherited => tracing::warn!("`wg` will not work: {failure}"),
            served => served?,
        }
    }
    if let Some(metrics) = metrics {
        server.serve_metrics(metrics)?;
    }
    systemd::feed_watchdog(server.control.clone())
}

/// The XDP mode that the configuration requires, if it names one.
pub fn insisted_mode(xdp: XdpMode) -> Option<Mode> {
    match xdp {
        XdpMode::Auto => None,
        XdpMode::ZeroCopy => Some(Mode::ZeroCopy),
        XdpMode::Copy => Some(Mode::Copy),
    }
}
