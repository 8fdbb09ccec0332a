//! The control thread's event loop. It feeds each tunnel's device with routing changes, the lanes'
//! reports, DNS answers, handshake messages and the time, and runs other threads' jobs.
//!
//! Calls go one way: from the loop to [`HostMonitor`], to [`Tunnel`], to [`Shared`].

mod firewall;
mod handle;
mod handover;
mod hold;
mod interface;
mod lane_threads;
mod monitor;
mod peer_status;
mod resolver;
mod router;
mod sockets;
mod status;
mod totals;
mod tunnel;

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Sender};
pub use firewall::Firewall;
pub use handle::{ControlHandle, Job};
pub use handover::Absent;
use interface::Presence;
pub use interface::plan;
pub use lane_threads::LaneThreads;
use monitor::HostMonitor;
pub use peer_status::{PeerView, milliseconds};
pub use resolver::Resolver;
pub use router::Router;
use tightwire_crypto::Backend;
use tightwire_dataplane::{self as dataplane, Lanes, Report, TunnelId, Update};
use tightwire_device::state::State;
use tightwire_device::{File, NameAnswer, Snapshot, detect_loops};
use tightwire_io::KernelPaths;
use tightwire_io::udp::Inbox;
use tightwire_protocol::{Instant, PeerId};
use tightwire_sandbox::secrets;
use tightwire_sandbox::threads::watchdog::{self, HangLimit, Heartbeat};
use tightwire_sys::{EventFd, PollSet, clock};
pub use tunnel::{Tunnel, TunnelRecord};

use super::layout::Layout;
use super::supervisor::{self, Request};
use crate::Failure;
use crate::api::status::{PeerFilter, Status};

/// A lane answers between two batches, so it takes this long only if it has lost its CPU.
const LANE_TIMEOUT: Duration = Duration::from_secs(5);
/// Reports to take in one round: all that the lanes' queue holds.
const REPORT_BUDGET: usize = 4096;

/// The first entries of the poll set. Each tunnel's sockets follow.
const WAKER: usize = 0;
const ROUTER: usize = 1;

/// The control thread's links to other threads.
pub struct Channels {
    /// Signalled for each job, report from a lane, DNS answer and firewall or route change.
    pub waker: Arc<EventFd>,
    pub jobs: Receiver<Job>,
    pub supervisor: Sender<Request>,
}

impl Channels {
    /// Also returns the other ends.
    pub fn new() -> Result<(Self, ControlHandle, Receiver<Request>), Failure> {
        let waker = EventFd::new()?;
        let (handle, jobs) = ControlHandle::new(Arc::clone(&waker));
        let (supervisor, requests) = channel::bounded(supervisor::CAPACITY);
        let channels = Self {
            waker,
            jobs,
            supervisor,
        };
        Ok((channels, handle, requests))
    }
}

/// What all tunnels use to carry out their devices' actions.
pub struct Shared {
    pub router: Router,
    pub lanes: Lanes,
    pub kernel_paths: KernelPaths,
    pub resolver: Resolver,
    /// The next process has the tunnels' settings, and would not learn of a change.
    pub is_restarting: bool,
}

impl Shared {
    /// Returns once the lanes have applied all that they were sent.
    fn wait_for_lanes(&self) -> Option<dataplane::Status> {
        self.lanes.status(LANE_TIMEOUT)
    }

    fn new_peer_id(&mut self, tunnel: TunnelId) -> PeerId {
        // Each new peer costs a Diffie-Hellman operation, and one change may add a million.
        watchdog::note_progress();
        self.lanes.add_peer(tunnel)
    }
}

pub struct Control {
    /// The running tunnels, sorted by ID.
    tunnels: Vec<Tunnel>,
    shared: Shared,
    monitor: HostMonitor,
    lane_threads: LaneThreads,
    layout: Layout,
    channels: Channels,
    poll: PollSet,
    inbox: Inbox,
    /// Set to end the loop. It is dropped last, which tells the supervisor that all has stopped.
    stopping: Option<Sender<()>>,
    /// Another process has the sessions, and reads the sockets.
    has_handed_over: bool,
    hold: Option<hold::Hold>,
}

impl Control {
    pub fn new(
        tunnels: Vec<Tunnel>,
        shared: Shared,
        lane_threads: LaneThreads,
        layout: Layout,
        channels: Channels,
    ) -> Self {
        Self {
            tunnels,
            shared,
            monitor: HostMonitor::new(),
            lane_threads,
            layout,
            channels,
            poll: PollSet::default(),
            inbox: Inbox::default(),
            stopping: None,
            has_handed_over: false,
            hold: None,
        }
    }

    /// Returns once the lanes have their peers and routes, and forward on the kernel path.
    /// `states` has each tunnel's saved state.
    pub fn start(
        &mut self,
        answers: Vec<(TunnelId, NameAnswer)>,
        states: Vec<Option<State>>,
    ) -> Result<(), Failure> {
        for tunnel in &mut self.tunnels {
            let file = File::new(Arc::clone(&tunnel.device.file().settings));
            tunnel.reload(file, None, &mut self.shared)?;
        }
        answers
            .into_iter()
            .for_each(|it| self.handle_name_answer(it));
        for (tunnel, state) in self.tunnels.iter_mut().zip(states) {
            tunnel.start(state, &mut self.shared);
        }
        (self.monitor).rebuild(clock::now(), &mut self.tunnels, &mut self.shared)?;
        self.rebuild_poll_set();
        Ok(())
    }

    pub fn run(mut self) {
        let (threading, cipher) = (self.layout.threading(), Backend::best());
        for Tunnel {
            device, interface, ..
        } in &self.tunnels
        {
            tracing::info!(
                "{} is up: UDP port {}, MTU {}, peers: {}, threading: {threading}, cipher: {cipher}",
                device.name(),
                device.identity().listen_port,
                interface.mtu,
                device.peers().count(),
            );
        }
        let heartbeat =
            Heartbeat::start(HangLimit::LongJobs, Arc::clone(&self.channels.waker).into());
        while self.stopping.is_none() {
            heartbeat.beat();
            let deadline = secrets::with_stack_wipe(|| {
                let deadline = self.handle_events(clock::now());
                self.report_deleted_interfaces();
                self.run_job();
                self.detect_loops();
                self.release_overdue_traffic();
                deadline
            });
            (self.poll).wait(Some(deadline.saturating_duration_since(clock::now())));
            if self.poll.is_ready(WAKER) {
                self.channels.waker.clear();
            }
        }
        self.shared.router.offload().inspect(|it| it.stop());
        // The ports go back to Linux before their sockets close.
        drop(self.shared.router);
        self.shared.lanes.send(Update::Stop);
        self.lane_threads.join();
        drop(self.tunnels);
    }

    /// Returns when the next round is due.
    fn handle_events(&mut self, now: Instant) -> Instant {
        let wall = clock::wall();
        for tunnel in &mut self.tunnels {
            tunnel.device.set_wall_clock(now, wall);
        }
        // Routing comes first, so that a neighbour that a handshake has resolved is known when the
        // session's first packets are sent.
        if self.poll.is_ready(ROUTER) {
            self.shared.router.read_events();
        }
        let mut deadline = (self.monitor).poll(now, &mut self.tunnels, &mut self.shared);
        self.handle_reports(now);
        let balance = (self.shared.lanes).balance(now, |lane| self.lane_threads.run_delay(lane));
        deadline = balance.map_or(deadline, |due| deadline.min(due));
        while let Some(answer) = self.shared.resolver.poll() {
            self.handle_name_answer(answer);
        }
        let mut entries = 0..ROUTER + 1;
        for tunnel in &mut self.tunnels {
            entries = entries.end..entries.end + tunnel.sockets.descriptors().count();
            if entries.clone().any(|entry| self.poll.is_ready(entry)) {
                tunnel.receive(clock::now(), &mut self.inbox);
            }
            let due = tunnel.handle_timeout(clock::now(), &mut self.shared);
            deadline = due.map_or(deadline, |due| deadline.min(due));
        }
        deadline
    }

    fn handle_reports(&mut self, now: Instant) {
        for _ in 0..REPORT_BUDGET {
            let Some(report) = self.shared.lanes.poll_report() else {
                return;
            };
            self.handle_report(now, report);
        }
    }

    fn handle_report(&mut self, now: Instant, report: Report) {
        let (Report::Event(id, ..) | Report::Activity(id, ..)) = report;
        if let Some(tunnel) = find(&mut self.tunnels, id) {
            tunnel.device.handle_report(now, report);
        }
    }

    fn handle_name_answer(&mut self, (id, answer): (TunnelId, NameAnswer)) {
        if let Some(tunnel) = find(&mut self.tunnels, id) {
            tunnel.device.handle_name_answer(clock::now(), answer);
        }
    }

    fn report_deleted_interfaces(&mut self) {
        for Tunnel {
            device, interface, ..
        } in &mut self.tunnels
        {
            let request = Request::Stop(device.identity().id, None);
            if interface.presence == (Presence::Deleted { is_reported: false })
                && self.channels.supervisor.try_send(request).is_ok()
            {
                tracing::warn!("the device {} has been deleted", device.name());
                interface.presence = Presence::Deleted { is_reported: true };
            }
        }
    }

    /// Runs at most one job in a round, so that a busy client cannot starve handshakes.
    fn run_job(&mut self) {
        if let Ok(job) = self.channels.jobs.try_recv() {
            // The job must see what the lanes reported before it was sent. Otherwise a stop could
            // save a peer as idle whose first packet has just been delivered.
            self.handle_reports(clock::now());
            job(self);
            // The caller of that job ends this program.
            if self.has_handed_over {
                loop {
                    std::thread::park();
                }
            }
            self.rebuild_poll_set();
            // More jobs may be queued, and this one may have changed a deadline.
            self.channels.waker.notify();
        }
    }

    fn detect_loops(&mut self) {
        detect_loops(&mut Vec::from_iter(
            self.tunnels.iter_mut().map(|it| &mut it.device),
        ));
        (self.tunnels.iter_mut()).for_each(|it| it.run_actions(&mut self.shared));
    }

    fn rebuild_poll_set(&mut self) {
        self.poll = PollSet::default();
        self.poll.add(&self.channels.waker);
        self.poll.add(&self.shared.router);
        for socket in self.tunnels.iter().flat_map(|it| it.sockets.descriptors()) {
            self.poll.add(&socket);
        }
    }
}

// What other threads call through a `ControlHandle`.
impl Control {
    pub fn router(&self) -> &Router {
        &self.shared.router
    }

    pub fn tunnels(&self) -> &[Tunnel] {
        &self.tunnels
    }

    pub fn count_peers(&self) -> usize {
        self.tunnels
            .iter()
            .map(|it| it.device.peers().count())
            .sum()
    }

    /// Returns the lanes' counters, and brings the peers' counters up to date.
    pub fn gather(&mut self) -> Result<dataplane::Status, Failure> {
        let counts = self.shared.wait_for_lanes().ok_or_else(|| {
            let cause = format_args!("a lane has not answered for {LANE_TIMEOUT:?}");
            Failure::new(cause, "see whether another process has taken its CPU")
        })?;
        self.handle_reports(clock::now());
        Ok(counts)
    }

    /// The status of one tunnel, or of all.
    pub fn statuses(
        &mut self,
        only: Option<TunnelId>,
        peers: &PeerFilter,
    ) -> Result<Vec<Status>, Failure> {
        let counts = self.gather()?;
        let wanted = |tunnel: &&Tunnel| only.is_none_or(|id| id == tunnel.id());
        let status = |tunnel| status::status(tunnel, peers, &counts, &self.shared, &self.layout);
        self.tunnels.iter().filter(wanted).map(status).collect()
    }

    /// Returns `None` if the tunnel has stopped.
    pub fn snapshot(&mut self, id: TunnelId) -> Option<Snapshot> {
        // The settings are useful even if a lane does not answer with the latest counts.
        let _ = self.gather();
        Some(find(&mut self.tunnels, id)?.device.snapshot())
    }

    /// Lets the fast path carry what the current firewall need not see. The up hooks must have
    /// run, or a packet could skip the rules that they add.
    pub fn open_ports(&mut self) {
        self.monitor.open_ports(&mut self.tunnels, &mut self.shared);
        self.shared.wait_for_lanes();
    }

    /// Takes a tunnel out of the XDP program and the lanes, while the others go on.
    pub fn detach(&mut self, id: TunnelId) -> Result<(), Failure> {
        if let Some(tunnel) = find(&mut self.tunnels, id) {
            tunnel.follow_device(&mut self.shared);
        }
        self.shared.lanes.send(Update::RemoveTunnel(id));
        let tunnel = self.tunnels.extract_if(.., |it| it.id() == id).next();
        let identity = tunnel.map(|it| it.device.identity());
        identity.inspect(|it| self.shared.router.stop_offloading(it.ifindex));
        let removed =
            identity.map(|it| self.shared.router.remove_tunnel(it.ifindex, it.listen_port));
        // When the lanes answer, they have closed the tunnel's TUN device and sockets.
        self.shared.wait_for_lanes();
        Ok(removed.unwrap_or(Ok(()))?)
    }

    /// Ends the loop. The channel closes once the lanes have stopped and all sockets are closed.
    pub fn stop(&mut self) -> Receiver<()> {
        // Once its queues are closed, a device is found only where it was last seen.
        (self.tunnels.iter_mut()).for_each(|it| it.follow_device(&mut self.shared));
        let (stopping, stopped) = channel::bounded(0);
        self.stopping = Some(stopping);
        stopped
    }
}

fn find(tunnels: &mut [Tunnel], id: TunnelId) -> Option<&mut Tunnel> {
    let index = tunnels.binary_search_by_key(&id.0, |tunnel| tunnel.id().0);
    index.ok().map(|index| &mut tunnels[index])
}
