//! The control thread's end of the lanes. It knows which lane owns which peer, and migrates peers.

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Sender};
use tightwire_protocol::{Command, Event, Instant, PeerId};

use super::messages::{Message, PeerUpdate, QUEUE_LEN, Retired};
use crate::flow::SharedFlows;
use crate::pipeline::PeerSlot;
use crate::sched::{Assignment, Balancer, Demand, GracePeriod, LaneTimes, Shared, lock};
use crate::{
    FlowWriter, HugePageAdvice, Ownership, PeerPath, PeerRef, PendingStatus, PendingTransports,
    Report, Status, Threads, TunnelId, Update, Work,
};

#[derive(Clone, Copy, PartialEq)]
enum Urgency {
    Usual,
    /// For the thousands of sessions of a restart. Waking a lane for each would take longer than the
    /// work, and no packet waits for a single one.
    Bulk,
}

/// Once the lanes have stopped, whatever is sent to them is ignored.
pub struct Lanes {
    shared: Arc<Shared>,
    /// By lane.
    queues: Vec<Sender<Message>>,
    reports: Receiver<(Report, Demand)>,
    retired: Receiver<Retired>,
    assignment: Assignment,
    /// Lanes go through grace periods in order, so all are over once this one is.
    last_grace_period: Mutex<Option<Arc<GracePeriod>>>,
    moves: u64,
    balancer: Balancer,
    /// `None` once the writer has been made.
    flows: Option<SharedFlows>,
}

impl Lanes {
    pub(crate) fn new(
        shared: Arc<Shared>,
        queues: Vec<Sender<Message>>,
        (reports, retired): (Receiver<(Report, Demand)>, Receiver<Retired>),
        assignment: Assignment,
        flows: SharedFlows,
    ) -> Self {
        Self {
            flows: Some(flows),
            balancer: Balancer::new(queues.len()),
            shared,
            queues,
            reports,
            retired,
            assignment,
            last_grace_period: Mutex::default(),
            moves: 0,
        }
    }

    /// Returns the writer of the lanes' flow table, once. `secret` is random, and keys the table's
    /// hash. The lanes call `waker` when the writer has a notice.
    pub fn take_flow_writer(
        &mut self,
        secret: [u64; 4],
        waker: Waker,
        advise: HugePageAdvice,
    ) -> Option<FlowWriter> {
        Some(FlowWriter::new(self.flows.take()?, secret, waker, advise))
    }

    pub fn send(&self, update: Update) {
        self.free_retired();
        self.send_to_all(|| Message::Update(update.clone()));
    }

    /// Passes a command of the protocol to the lane that owns the peer. [`Command::Resume`] may wait
    /// for the next message that wakes the lane, such as the one that ends a restart's pause.
    pub fn command(&self, id: PeerRef, command: Command) {
        // The index goes first, since the peer may answer as soon as the session is installed.
        let announce = |index| move || Message::Session(id.tunnel, index, Some(id.peer));
        let urgency = match &command {
            Command::Resume(resumption) => {
                for index in resumption.local_indices() {
                    self.queue_for_all_as(Urgency::Bulk, announce(index));
                }
                Urgency::Bulk
            }
            Command::Install(session) => {
                self.queue_for_all(announce(session.local_index()));
                Urgency::Usual
            }
            _ => Urgency::Usual,
        };
        let owner = self.owner(id);
        if self.shared.threads.ownership == Ownership::Shared {
            let once = Arc::new(Mutex::new(Some(command)));
            let message = || Message::Peer(id, PeerUpdate::SharedCommand(once.clone()));
            self.queue_for_all_as(urgency, message);
        } else if let Some(lane) = owner {
            self.queue_as(
                urgency,
                lane,
                Message::Peer(id, PeerUpdate::Command(command)),
            );
        }
        if let Some(lane) = owner.filter(|_| urgency == Urgency::Usual) {
            self.wake(lane);
        }
    }

    /// The lane ignores the path if the peer has left that endpoint meanwhile.
    pub fn set_path(&self, id: PeerRef, path: PeerPath) {
        self.send_to_owner(id, PeerUpdate::Path(Box::new(path)));
    }

    /// The lanes finish their packets, forget every path through a port, and call
    /// [`Ports::exchange_nics`](crate::Ports::exchange_nics).
    pub fn exchange_nics(&self) {
        self.begin_grace_period(Arc::new(GracePeriod::exchanging_nics(self.queues.len())));
    }

    /// Returns the number for a new peer.
    pub fn add_peer(&mut self, tunnel: TunnelId) -> PeerId {
        if let Some(peer) = self.assignment.reuse(tunnel) {
            self.queue_for_all(|| Message::ResetCounters(PeerRef { tunnel, peer }));
            return peer;
        }
        let (peer, owner) = self.assignment.extend(tunnel);
        for (lane, (owner, slot)) in PeerSlot::for_lanes(self.shared.threads, owner).enumerate() {
            self.queue(lane, Message::AddPeer(tunnel, owner, slot));
        }
        peer
    }

    /// `indices` are those of the peer's sessions. Allowed IPs without the peer must follow before
    /// the next [`poll_report`](Self::poll_report).
    pub fn remove_peer(&mut self, id: PeerRef, indices: Vec<u32>) {
        self.command(id, Command::Forget);
        for index in indices {
            self.queue_for_all(|| Message::Session(id.tunnel, index, None));
        }
        self.assignment.note_removed(id);
    }

    /// Call this until it returns `None` whenever the lanes have woken the control thread. The last
    /// call also frees old tables and the numbers of removed peers.
    pub fn poll_report(&mut self) -> Option<Report> {
        let has_drained = self.assignment.has_drained();
        let Ok((report, demand)) = self.reports.try_recv() else {
            self.free_retired();
            if has_drained {
                self.assignment.free_drained();
            }
            if let Some(period) = self.assignment.next_grace_period() {
                self.begin_grace_period(period);
            }
            return None;
        };
        match report {
            Report::Event(tunnel, _, Event::Retired(index)) => {
                self.queue_for_all(|| Message::Session(tunnel, index, None));
            }
            Report::Activity(tunnel, peer, activity) if self.is_balanced() => {
                let bytes = activity.tx_bytes() + activity.rx_bytes();
                self.balancer.note(PeerRef { tunnel, peer }, demand, bytes);
            }
            _ => {}
        }
        Some(report)
    }

    pub fn ask_status(&self) -> PendingStatus {
        let lanes = self.queues.len();
        let (reply, answers) = channel::bounded(lanes);
        self.send_to_all(|| Message::Status(reply.clone()));
        PendingStatus { answers, lanes }
    }

    pub fn status(&self, timeout: Duration) -> Option<Status> {
        self.ask_status().wait(timeout)
    }

    /// Takes all peers' keypairs out of the lanes. A packet that has no counter yet stays behind, and
    /// so does a message that has not passed the replay window.
    pub fn detach_transports(&self) -> PendingTransports {
        let lanes = self.queues.len();
        let (reply, answers) = channel::bounded(lanes);
        self.send_to_all(|| Message::DetachTransports(reply.clone()));
        PendingTransports { answers, lanes }
    }

    pub fn threads(&self) -> Threads {
        self.shared.threads
    }

    /// By thread: first the lanes, then the workers.
    pub fn work(&self) -> Vec<Work> {
        self.shared.load.iter().map(|it| it.read()).collect()
    }

    /// The lane that owns the peer, or is about to. Under [`Ownership::Shared`], it is the lane that
    /// is woken for the peer's commands.
    pub fn owner(&self, id: PeerRef) -> Option<usize> {
        self.assignment.owner(id)
    }

    /// How often a peer has changed lanes.
    pub fn moves(&self) -> u64 {
        self.moves
    }

    /// Migrates peers if that evens the load, and returns when to call again. Call it after taking
    /// the reports. `waited` tells how long in all a lane has been runnable without a core.
    pub fn balance(&mut self, now: Instant, waited: impl Fn(usize) -> Duration) -> Option<Instant> {
        if now >= self.balancer.due()? {
            let times = |lane: usize| LaneTimes {
                work: self.shared.load[lane].read(),
                waited: waited(lane),
            };
            let times = (0..self.queues.len()).map(times).collect();
            let plan = self
                .balancer
                .plan(now, times, |id| self.assignment.owner(id));
            self.shared.work_queues.set_contended(plan.contended);
            self.move_peers(&plan.moves);
        }
        self.balancer.due()
    }

    /// Migrates each peer, named at most once, to its lane. During a grace period it does nothing
    /// and returns false: the new lane gets a peer's commands from now on, so a move cannot wait.
    pub fn move_peers(&mut self, moves: &[(PeerRef, usize)]) -> bool {
        let is_waiting = (lock(&self.last_grace_period).as_ref()).is_some_and(|it| !it.is_over());
        if !self.is_balanced() || is_waiting {
            return false;
        }
        let mut moves = Vec::from_iter(moves.iter().map(|&(id, lane)| (id, lane as u8)));
        moves.retain(|&(id, lane)| self.assignment.reassign(id, lane));
        if !moves.is_empty() {
            self.moves += moves.len() as u64;
            self.begin_grace_period(Arc::new(GracePeriod::migrating(self.queues.len(), moves)));
        }
        true
    }

    fn begin_grace_period(&self, period: Arc<GracePeriod>) {
        self.send_to_all(|| Message::GracePeriod(period.clone()));
        *lock(&self.last_grace_period) = Some(period);
    }

    fn is_balanced(&self) -> bool {
        self.shared.threads.ownership == Ownership::Balanced && self.queues.len() > 1
    }

    fn free_retired(&self) {
        self.retired.try_iter().for_each(drop);
    }

    fn send_to_owner(&self, id: PeerRef, update: PeerUpdate) {
        if let Some(lane) = self.owner(id) {
            self.queue(lane, Message::Peer(id, update));
            self.wake(lane);
        }
    }

    fn send_to_all(&self, message: impl Fn() -> Message) {
        self.queue_for_all(message);
        self.shared.work_queues.wake_lanes();
    }

    /// Does not wake the lanes. Each handles its queue before it classifies its next packet.
    fn queue_for_all(&self, message: impl Fn() -> Message) {
        self.queue_for_all_as(Urgency::Usual, message);
    }

    fn queue_for_all_as(&self, urgency: Urgency, message: impl Fn() -> Message) {
        (0..self.queues.len()).for_each(|lane| self.queue_as(urgency, lane, message()));
    }

    fn queue(&self, lane: usize, message: Message) {
        self.queue_as(Urgency::Usual, lane, message);
    }

    fn queue_as(&self, urgency: Urgency, lane: usize, message: Message) {
        let backlog = match urgency {
            // A lane that is woken by a packet must not need long to catch up.
            Urgency::Usual => QUEUE_LEN / 64,
            Urgency::Bulk => QUEUE_LEN / 2,
        };
        let queue = &self.queues[lane];
        if queue.send(message).is_ok() && queue.len() > backlog {
            self.wake(lane);
        }
    }

    fn wake(&self, lane: usize) {
        self.shared.work_queues.waker(lane).wake();
    }
}
