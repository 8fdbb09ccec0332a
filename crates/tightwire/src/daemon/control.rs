//! The control thread's loop: routing changes, the lanes' reports, handshakes, timers and requests.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Sender};
use tightwire_crypto::Backend;
use tightwire_dataplane::{self as engine, Lanes, Report, TunnelId, Update};
use tightwire_io::KernelPaths;
use tightwire_io::udp::Inbox;
use tightwire_protocol::Instant;
use tightwire_sandbox::secrets;
use tightwire_sandbox::threads::watchdog::{Patience, Pulse};
use tightwire_sys::{EventFd, PollSet, clock};

use super::lane_threads::LaneThreads;
use super::layout::Layout;
use super::mailbox::Job;
use super::report;
use super::resolver::{Answer, Resolver};
use super::router::Router;
use super::supervisor::Wish;
use super::tunnel::{File, Tunnel};
use crate::Failure;
use crate::api::status::Status;
use crate::api::uapi;

/// A lane answers between two batches, unless it has lost its core.
const LANE_PATIENCE: Duration = Duration::from_secs(5);
/// Reports to take in one round: all that the lanes' queue holds.
const REPORT_BUDGET: usize = 4096;

/// The ties to other threads. Each of those rings the bell, as the lanes do for their reports.
pub struct Inputs {
    pub bell: Arc<EventFd>,
    pub jobs: Receiver<Job>,
    pub wishes: Sender<Wish>,
}

/// What the tunnels share.
pub struct Common {
    pub router: Router,
    pub lanes: Lanes,
    pub paths: KernelPaths,
    pub resolver: Resolver,
}

impl Common {
    /// Until they have adopted all that they were sent.
    pub fn wait_for_lanes(&self) -> Option<engine::Status> {
        self.lanes.status(LANE_PATIENCE)
    }
}

pub struct Control {
    /// Those that run, in the order of their ids.
    tunnels: Vec<Tunnel>,
    common: Common,
    lane_threads: LaneThreads,
    layout: Layout,
    inputs: Inputs,
    /// The bell, the router, and then each tunnel's sockets.
    poll: PollSet,
    inbox: Inbox,
    /// Dropped when all else has been.
    ending: Option<Sender<()>>,
}

const BELL: usize = 0;
const ROUTER: usize = 1;

impl Control {
    pub fn new(
        tunnels: Vec<Tunnel>,
        common: Common,
        lane_threads: LaneThreads,
        layout: Layout,
        inputs: Inputs,
    ) -> Self {
        Self {
            tunnels,
            common,
            lane_threads,
            layout,
            inputs,
            poll: PollSet::default(),
            inbox: Inbox::default(),
            ending: None,
        }
    }

    /// Returns once the lanes have their peers and routes, and forward by the kernel path.
    pub fn begin(&mut self, answers: Vec<Answer>) -> Result<(), Failure> {
        for tunnel in &mut self.tunnels {
            let file = File::new(Arc::clone(&tunnel.file.settings));
            tunnel.reload(file, &mut self.common)?;
        }
        answers.into_iter().for_each(|it| self.take_answer(it));
        (self.tunnels.iter_mut()).try_for_each(|tunnel| tunnel.begin(&mut self.common))?;
        let Common { router, lanes, .. } = &mut self.common;
        router.rebuild(clock::now(), &mut self.tunnels, lanes)?;
        self.list_descriptors();
        Ok(())
    }

    pub fn router(&self) -> &Router {
        &self.common.router
    }

    pub fn tunnels(&self) -> &[Tunnel] {
        &self.tunnels
    }

    pub fn run(mut self) {
        let (threading, cipher) = (self.layout.threading(), Backend::best());
        for tunnel in &self.tunnels {
            tracing::info!(
                "{} is up: UDP port {}, MTU {}, peers: {}, threading: {threading}, cipher: {cipher}",
                tunnel.name,
                tunnel.identity.listen_port,
                tunnel.mtu,
                tunnel.peers.len(),
            );
        }
        let pulse = Pulse::start(Patience::LongJobs, Arc::clone(&self.inputs.bell).into());
        while self.ending.is_none() {
            pulse.beat();
            let deadline = secrets::without_traces(|| {
                let deadline = self.round(clock::now());
                self.notice_deleted();
                self.do_job();
                let Common { router, lanes, .. } = &mut self.common;
                super::loops::follow(&mut self.tunnels, router, lanes);
                deadline
            });
            self.poll
                .wait(Some(deadline.saturating_duration_since(clock::now())));
            if self.poll.is_ready(BELL) {
                self.inputs.bell.silence();
            }
        }
        // The ports go back to Linux before their sockets close.
        drop(self.common.router);
        self.common.lanes.send(Update::Stop);
        self.lane_threads.join();
        drop(self.tunnels);
    }

    /// Returns when the next is due.
    fn round(&mut self, now: Instant) -> Instant {
        let wall = clock::wall();
        for tunnel in &mut self.tunnels {
            tunnel.protocol.set_wall_clock(now, wall);
        }
        // Before handshakes, so that the neighbour that one has resolved serves the first packets.
        if self.poll.is_ready(ROUTER) {
            self.common.router.read_events();
        }
        let mut deadline = (self.common.router).work(now, &mut self.tunnels, &self.common.lanes);
        self.take_reports(now);
        let balance = (self.common.lanes).balance(now, |lane| self.lane_threads.waited(lane));
        deadline = balance.map_or(deadline, |due| deadline.min(due));
        while let Some(answer) = self.common.resolver.poll() {
            self.take_answer(answer);
        }
        let mut place = ROUTER + 1;
        for tunnel in &mut self.tunnels {
            let places = place..place + tunnel.descriptors.of_control_thread().count();
            place = places.end;
            if places.into_iter().any(|place| self.poll.is_ready(place)) {
                tunnel.receive(clock::now(), &mut self.inbox);
            }
            let due = tunnel.work(clock::now(), &mut self.common);
            deadline = due.map_or(deadline, |due| deadline.min(due));
        }
        deadline
    }

    fn take_reports(&mut self, now: Instant) {
        for report in std::iter::from_fn(|| self.common.lanes.poll_report()).take(REPORT_BUDGET) {
            let (Report::Event(id, ..) | Report::Activity(id, ..)) = report;
            let Some(tunnel) = find(&mut self.tunnels, id) else {
                continue;
            };
            match report {
                Report::Event(_, peer, event) => tunnel.protocol.handle_event(now, peer, event),
                Report::Activity(_, peer, activity) => {
                    if activity.tx_bytes() > 0 {
                        tunnel.routes.note_use(peer);
                    }
                    tunnel.protocol.handle_activity(peer, activity);
                }
            }
        }
    }

    fn take_answer(&mut self, answer: Answer) {
        if let Some(tunnel) = find(&mut self.tunnels, answer.question.tunnel) {
            tunnel.take_answer(clock::now(), answer);
        }
    }

    fn notice_deleted(&mut self) {
        let links = &self.common.router.view().links;
        for tunnel in self.tunnels.iter_mut().filter(|it| !it.is_deleted) {
            if !links.contains_key(&tunnel.identity.device)
                && (self
                    .inputs
                    .wishes
                    .try_send(Wish::Deleted(tunnel.identity.id)))
                .is_ok()
            {
                tracing::warn!("the device {} has been deleted", tunnel.name);
                tunnel.is_deleted = true;
            }
        }
    }

    /// Only one, so that a busy client cannot starve handshakes.
    fn do_job(&mut self) {
        if let Ok(job) = self.inputs.jobs.try_recv() {
            job(self);
            self.list_descriptors();
            // For further jobs, and for the work that this one may leave.
            self.inputs.bell.ring();
        }
    }

    fn list_descriptors(&mut self) {
        self.poll = PollSet::default();
        self.poll.add(&self.inputs.bell);
        self.poll.add(&self.common.router);
        for socket in self
            .tunnels
            .iter()
            .flat_map(|it| it.descriptors.of_control_thread())
        {
            self.poll.add(&socket);
        }
    }
}

// What other threads ask for. `None` means that the tunnel has stopped.
impl Control {
    pub fn with_tunnel<T>(
        &mut self,
        id: TunnelId,
        job: impl FnOnce(&mut Tunnel, &mut Common) -> T,
    ) -> Option<T> {
        find(&mut self.tunnels, id).map(|tunnel| job(tunnel, &mut self.common))
    }

    /// The lanes' counters. The peers' are up to date then too.
    pub fn gather(&mut self) -> Result<engine::Status, Failure> {
        let counts = self.common.wait_for_lanes().ok_or_else(|| {
            let cause = format_args!("a lane has not answered for {LANE_PATIENCE:?}");
            Failure::new(cause, "see whether another process has taken its CPU")
        })?;
        self.take_reports(clock::now());
        Ok(counts)
    }

    /// Of one tunnel, or of all.
    pub fn statuses(&mut self, only: Option<TunnelId>) -> Result<Vec<Status>, Failure> {
        let counts = self.gather()?;
        let wanted = |tunnel: &&Tunnel| only.is_none_or(|id| id == tunnel.identity.id);
        let status = |tunnel| report::status(tunnel, &counts, &self.common, &self.layout);
        self.tunnels.iter().filter(wanted).map(status).collect()
    }

    /// Lets the fast path carry what the firewall, as it is now, need not see. The up hooks must
    /// have run, or a packet could skip the rules that they add.
    pub fn open_ports(&mut self) {
        let Common { router, lanes, .. } = &mut self.common;
        router.open_ports(&mut self.tunnels, lanes);
        self.common.wait_for_lanes();
    }

    pub fn device(&mut self, id: TunnelId) -> Option<uapi::Device> {
        // Settings are worth having even without the latest counts.
        let _ = self.gather();
        self.with_tunnel(id, |tunnel, _| tunnel.device())
    }

    /// Takes a tunnel out of the XDP program and the lanes, while the others go on.
    pub fn detach(&mut self, id: TunnelId) -> Result<(), Failure> {
        self.common.lanes.send(Update::RemoveTunnel(id));
        let tunnel = self
            .tunnels
            .extract_if(.., |it| it.identity.id == id)
            .next();
        let removed = tunnel.map_or(Ok(()), |it| self.common.router.remove_tunnel(it.identity));
        // Once they answer, the lanes have closed the tunnel's device and sockets.
        self.common.wait_for_lanes();
        Ok(removed?)
    }

    /// The channel closes once the lanes have stopped, and all descriptors are closed.
    pub fn end(&mut self) -> Receiver<()> {
        let (ending, ended) = channel::bounded(0);
        self.ending = Some(ending);
        ended
    }
}

fn find(tunnels: &mut [Tunnel], id: TunnelId) -> Option<&mut Tunnel> {
    let place = tunnels.binary_search_by_key(&id.0, |tunnel| tunnel.identity.id.0);
    place.ok().map(|place| &mut tunnels[place])
}
