//! The control thread's loop: routing changes, the lanes' reports, handshakes, timers and requests.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::Receiver;
use tightwire_crypto::Backend;
use tightwire_engine::{Engine, Lanes, Report, TunnelId, Update};
use tightwire_linux::netlink::Netlink;
use tightwire_linux::routing::View;
use tightwire_linux::{Bell, LanePorts, PollSet, clock, provision};
use tightwire_protocol::Instant;

use super::lane_threads::LaneThreads;
use super::mailbox::Request;
use super::report;
use super::resolver::Resolved;
use super::router::Router;
use super::threads::Layout;
use super::tunnel::Tunnel;
use crate::Failure;
use crate::control_socket::Caller;
use crate::status::Status;

/// A lane answers between two batches, unless it has lost its core.
const LANE_PATIENCE: Duration = Duration::from_secs(5);
/// Reports to take in one round: all that the lanes' queue holds.
const REPORT_BUDGET: usize = 4096;

/// What other threads send. Each rings the bell, as the lane does for its reports.
pub struct Inputs {
    pub bell: Arc<Bell>,
    pub requests: Receiver<Request>,
    pub resolved: Receiver<Resolved>,
}

pub struct Control {
    /// Those that run, in the order of their ids.
    tunnels: Vec<Tunnel>,
    router: Router,
    lanes: Lanes,
    lane_threads: LaneThreads,
    layout: Layout,
    inputs: Inputs,
    /// The bell, the router, and then each tunnel's sockets.
    poll: PollSet,
}

const BELL: usize = 0;
const ROUTER: usize = 1;

/// Why the process ends.
enum End {
    Stop,
    /// Of the last tunnel.
    Down(Caller),
}

impl Control {
    /// Returns once the lane has its routes.
    pub fn start(
        engine: Engine<LanePorts>,
        layout: Layout,
        mut router: Router,
        mut tunnels: Vec<Tunnel>,
        inputs: Inputs,
    ) -> Result<Self, Failure> {
        let (lanes, lane_threads) = LaneThreads::launch(engine, &layout)?;
        // Endpoints first: packets may be waiting in the TUN device, and the ports open below.
        for tunnel in &mut tunnels {
            tunnel.work(clock::now(), &mut router, &lanes);
        }
        router.rebuild(clock::now(), &mut tunnels, &lanes)?;
        let mut control = Self {
            tunnels,
            router,
            lanes,
            lane_threads,
            layout,
            inputs,
            poll: PollSet::default(),
        };
        control.list_descriptors();
        Ok(control)
    }

    pub fn view(&self) -> &View {
        self.router.view()
    }

    pub fn tunnels(&self) -> &[Tunnel] {
        &self.tunnels
    }

    pub fn run(mut self) -> Result<(), Failure> {
        let (threading, cipher) = (self.layout.threading(), Backend::best());
        for Tunnel {
            name,
            identity,
            mtu,
            peers,
            ..
        } in &self.tunnels
        {
            tracing::info!(
                "{name} is up: UDP port {}, MTU {mtu}, peers: {}, threading: {threading}, cipher: {cipher}",
                identity.listen_port,
                peers.len(),
            );
        }
        loop {
            let deadline = self.round(clock::now());
            if let Some(end) = self.serve_requests() {
                return self.finish(end);
            }
            self.poll
                .wait(Some(deadline.saturating_duration_since(clock::now())));
            if self.poll.is_ready(BELL) {
                self.inputs.bell.silence();
            }
        }
    }

    /// Returns when the next is due.
    fn round(&mut self, now: Instant) -> Instant {
        let wall = clock::wall();
        for tunnel in &mut self.tunnels {
            tunnel.protocol.set_wall_clock(now, wall);
        }
        // Before handshakes, so that the neighbour that one has resolved serves the first packets.
        if self.poll.is_ready(ROUTER) {
            self.router.read_events();
        }
        let mut deadline = self.router.work(now, &mut self.tunnels, &self.lanes);
        self.take_reports(now);
        let balance = (self.lanes).balance(now, |lane| self.lane_threads.waited(lane));
        deadline = balance.map_or(deadline, |due| deadline.min(due));
        for (id, peer, address) in self.inputs.resolved.try_iter() {
            if let Some(tunnel) = find(&mut self.tunnels, id) {
                tunnel.offer_endpoint(now, peer, address);
            }
        }
        let mut place = ROUTER + 1;
        for tunnel in &mut self.tunnels {
            let places = place..place + tunnel.sockets.iter().count();
            place = places.end;
            if places.into_iter().any(|place| self.poll.is_ready(place)) {
                tunnel.receive(clock::now());
            }
            let due = tunnel.work(clock::now(), &mut self.router, &self.lanes);
            deadline = due.map_or(deadline, |due| deadline.min(due));
        }
        deadline
    }

    fn take_reports(&mut self, now: Instant) {
        for report in std::iter::from_fn(|| self.lanes.poll_report()).take(REPORT_BUDGET) {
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

    /// Takes one request, so that a busy client cannot starve handshakes.
    fn serve_requests(&mut self) -> Option<End> {
        let view = self.router.view();
        let is_deleted = |tunnel: &Tunnel| !view.links.contains_key(&tunnel.identity.device);
        if let Some(place) = self.tunnels.iter().position(is_deleted) {
            tracing::warn!("the device {} has been deleted", self.tunnels[place].name);
            if self.tunnels.len() == 1 {
                return Some(End::Stop);
            }
            let stopped = self
                .detach(place)
                .and_then(|tunnel| clean_up(tunnel, false));
            stopped.unwrap_or_else(|failure| tracing::warn!("{}", failure.cause));
            self.inputs.bell.ring();
        }

        let request = self.inputs.requests.try_recv().ok()?;
        // For further requests, and for the work that this one may leave.
        self.inputs.bell.ring();
        match request {
            Request::Stop => return Some(End::Stop),
            Request::Show(id, reply) => {
                let _ = reply.send(self.status(id).transpose()?);
            }
            Request::Down(id, caller) => match place_of(&self.tunnels, id) {
                Some(_) if self.tunnels.len() == 1 => return Some(End::Down(caller)),
                Some(place) => {
                    caller.answer(self.detach(place).and_then(|tunnel| clean_up(tunnel, true)))
                }
                None => caller.answer(Ok(())),
            },
        }
        None
    }

    /// `None` if the tunnel has stopped.
    fn status(&mut self, id: TunnelId) -> Result<Option<Status>, Failure> {
        let lanes = self.lanes.status(LANE_PATIENCE).ok_or_else(|| {
            let cause = format_args!("a lane has not answered for {LANE_PATIENCE:?}");
            Failure::new(cause, "see whether another process has taken its CPU")
        })?;
        self.take_reports(clock::now());
        let tunnel = find(&mut self.tunnels, id);
        let status = tunnel
            .map(|tunnel| report::status(tunnel, &lanes, &self.lanes, &self.router, &self.layout));
        status.transpose()
    }

    /// Takes a tunnel out of the XDP program and the lane, while the others go on.
    fn detach(&mut self, place: usize) -> Result<Tunnel, Failure> {
        let tunnel = self.tunnels.remove(place);
        self.list_descriptors();
        self.lanes.send(Update::RemoveTunnel(tunnel.identity.id));
        self.router.remove_tunnel(tunnel.identity)?;
        // Once it answers, the lane has closed the tunnel's device and sockets.
        self.lanes.status(LANE_PATIENCE);
        Ok(tunnel)
    }

    fn finish(self, end: End) -> Result<(), Failure> {
        // The ports go back to Linux before their sockets close.
        drop(self.router);
        self.lanes.send(Update::Stop);
        self.lane_threads.join();

        let is_down = matches!(end, End::Down(_));
        let outcomes = self
            .tunnels
            .into_iter()
            .map(|tunnel| clean_up(tunnel, is_down));
        let outcome = outcomes.fold(Ok(()), Result::and);
        if let End::Down(caller) = end {
            caller.answer(outcome.clone());
        }
        outcome
    }

    fn list_descriptors(&mut self) {
        self.poll = PollSet::default();
        self.poll.add(&self.inputs.bell);
        self.poll.add(&self.router);
        for socket in self.tunnels.iter().flat_map(|tunnel| tunnel.sockets.iter()) {
            self.poll.add(socket);
        }
    }
}

fn place_of(tunnels: &[Tunnel], id: TunnelId) -> Option<usize> {
    tunnels
        .binary_search_by_key(&id.0, |tunnel| tunnel.identity.id.0)
        .ok()
}

fn find(tunnels: &mut [Tunnel], id: TunnelId) -> Option<&mut Tunnel> {
    place_of(tunnels, id).map(|place| &mut tunnels[place])
}

/// Removes what the tunnel has set up, unless its leak guard is to stay. Its name is freed last.
fn clean_up(tunnel: Tunnel, lift_guard: bool) -> Result<(), Failure> {
    let name = &tunnel.name;
    if tunnel.plan.leak_guard && !lift_guard {
        tracing::info!("{name} has stopped; its routes stay guarded until `tightwire down {name}`");
    } else {
        provision::remove(&mut Netlink::open()?, name)?;
        tracing::info!("{name} is down");
    }
    drop((tunnel.sockets, tunnel.overflows));
    drop(tunnel.claim);
    Ok(())
}
