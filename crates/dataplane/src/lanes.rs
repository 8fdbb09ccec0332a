//! The control thread's end of the lanes. It knows which lane has which peer, and moves them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Sender};
use tightwire_protocol::{Command, Event, Instant, PeerId};

use crate::balance::{Balancer, Times};
use crate::lane::{Seat, Sweep};
use crate::messages::{Letter, Order, PeerOrder, QUEUE_LEN};
use crate::roster::Roster;
use crate::team::{Team, lock};
use crate::{
    Ownership, PeerPath, PeerRef, PendingStatus, Report, Status, Threads, TunnelId, Update, Work,
};

pub struct Lanes {
    team: Arc<Team>,
    /// By lane.
    queues: Vec<Sender<Order>>,
    reports: Receiver<Letter>,
    roster: Roster,
    /// Lanes go through sweeps in order, so all are over once this one is.
    last_sweep: Mutex<Option<Arc<Sweep>>>,
    moves: u64,
    balancer: Balancer,
}

impl Lanes {
    pub(crate) fn new(
        team: Arc<Team>,
        queues: Vec<Sender<Order>>,
        reports: Receiver<Letter>,
        roster: Roster,
    ) -> Self {
        Self {
            balancer: Balancer::new(queues.len()),
            team,
            queues,
            reports,
            roster,
            last_sweep: Mutex::default(),
            moves: 0,
        }
    }

    /// Does nothing once the lanes have stopped.
    pub fn send(&self, update: Update) {
        match update {
            Update::ForwardingTable(next_hops) => {
                self.tell_all(|| Order::ForwardingTable(next_hops.clone()))
            }
            Update::Mtu(tunnel, mtu) => self.tell_all(|| Order::Mtu(tunnel, mtu)),
            Update::ClampMss(tunnel, is_on) => self.tell_all(|| Order::ClampMss(tunnel, is_on)),
            Update::AllowedIps(tunnel, table) => {
                self.tell_all(|| Order::AllowedIps(tunnel, table.clone()));
            }
            Update::Tap(tap) => self.tell_all(|| Order::Tap(tap.clone())),
            Update::ReopenTunnel(tunnel) => self.tell_all(|| Order::ReopenTunnel(tunnel)),
            Update::RemoveTunnel(tunnel) => self.tell_all(|| Order::RemoveTunnel(tunnel)),
            Update::Stop => self.tell_all(|| Order::Stop),
        }
    }

    /// A number for a new peer.
    pub fn add_peer(&mut self, tunnel: TunnelId) -> PeerId {
        if let Some(peer) = self.roster.reuse(tunnel) {
            self.leave_for_all(|| Order::ForgetStrays(PeerRef { tunnel, peer }));
            return peer;
        }
        let (peer, owner) = self.roster.extend(tunnel);
        for (lane, seat) in Seat::for_lanes(self.team.threads, owner).enumerate() {
            self.leave(lane, Order::AddSeat(tunnel, seat));
        }
        peer
    }

    /// `indices` are those of its sessions. Allowed IPs without it must follow before the next
    /// [`poll_report`](Self::poll_report).
    pub fn remove_peer(&mut self, id: PeerRef, indices: Vec<u32>) {
        self.command(id, Command::Forget);
        for index in indices {
            self.leave_for_all(|| Order::Session(id.tunnel, index, None));
        }
        self.roster.note_removed(id);
    }

    pub fn poll_report(&mut self) -> Option<Report> {
        let has_drained = self.roster.has_drained();
        let Ok((report, demand)) = self.reports.try_recv() else {
            if has_drained {
                self.roster.free_drained();
            }
            if let Some(sweep) = self.roster.next_sweep() {
                self.begin_sweep(sweep);
            }
            return None;
        };
        match report {
            Report::Event(tunnel, _, Event::Retired(index)) => {
                self.leave_for_all(|| Order::Session(tunnel, index, None));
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
        self.tell_all(|| Order::Status(reply.clone()));
        PendingStatus { answers, lanes }
    }

    pub fn status(&self, timeout: Duration) -> Option<Status> {
        self.ask_status().wait(timeout)
    }

    pub fn threads(&self) -> Threads {
        self.team.threads
    }

    /// By thread: first the lanes, then the workers.
    pub fn work(&self) -> Vec<Work> {
        self.team.gauges.iter().map(|it| it.read()).collect()
    }

    /// The lane that has the peer, or is about to. Under [`Ownership::Shared`], the one that is woken
    /// for its commands.
    pub fn owner(&self, id: PeerRef) -> Option<usize> {
        self.roster.owner(id)
    }

    /// How often a peer has changed lanes.
    pub fn moves(&self) -> u64 {
        self.moves
    }

    /// Moves peers if that evens the load, and returns when to call it again. To be called after
    /// reports have been taken. `waited` tells how long a lane has waited for a core in all.
    pub fn balance(&mut self, now: Instant, waited: impl Fn(usize) -> Duration) -> Option<Instant> {
        let due = self.balancer.due()?;
        if now >= due {
            let times = |lane: usize| Times {
                work: self.team.gauges[lane].read(),
                waited: waited(lane),
            };
            let times = (0..self.queues.len()).map(times).collect();
            let plan = self.balancer.plan(now, times, |id| self.roster.owner(id));
            self.team.boards.set_crowded(plan.crowded);
            self.move_peers(&plan.moves);
        }
        self.balancer.due()
    }

    /// Gives each peer, named once, to that lane. Returns false, and does nothing, while any
    /// sweep is under way: the new lane gets a peer's commands from now on, so a move cannot wait.
    pub fn move_peers(&mut self, moves: &[(PeerRef, usize)]) -> bool {
        let is_sweeping = (lock(&self.last_sweep).as_ref()).is_some_and(|it| !it.is_over());
        if !self.is_balanced() || is_sweeping {
            return false;
        }
        let moves = moves.iter().map(|&(id, lane)| (id, lane as u8));
        let moves: Vec<_> = (moves.filter(|&(id, lane)| self.roster.reassign(id, lane))).collect();
        if !moves.is_empty() {
            self.moves += moves.len() as u64;
            self.begin_sweep(Arc::new(Sweep::moving(self.queues.len(), moves)));
        }
        true
    }

    fn begin_sweep(&self, sweep: Arc<Sweep>) {
        self.tell_all(|| Order::Sweep(sweep.clone()));
        *lock(&self.last_sweep) = Some(sweep);
    }

    fn is_balanced(&self) -> bool {
        self.team.threads.ownership == Ownership::Balanced && self.queues.len() > 1
    }

    pub fn set_path(&self, id: PeerRef, path: PeerPath) {
        self.tell_owner(id, PeerOrder::Path(Box::new(path)));
    }

    pub fn exchange_nics(&self) {
        self.begin_sweep(Arc::new(Sweep::exchanging_nics(self.queues.len())));
    }

    pub fn command(&self, id: PeerRef, command: Command) {
        // First, since the peer may answer as soon as the command has been carried out.
        if let Command::Install(session) = &command {
            self.leave_for_all(|| Order::Session(id.tunnel, session.local_index(), Some(id.peer)));
        }
        if self.team.threads.ownership == Ownership::Shared {
            let once = Arc::new(Mutex::new(Some(command)));
            self.leave_for_all(|| Order::Peer(id, PeerOrder::SharedCommand(once.clone())));
            self.owner(id).inspect(|&lane| self.ring(lane));
        } else {
            self.tell_owner(id, PeerOrder::Command(command));
        }
    }

    fn tell_owner(&self, id: PeerRef, order: PeerOrder) {
        if let Some(lane) = self.owner(id) {
            self.leave(lane, Order::Peer(id, order));
            self.ring(lane);
        }
    }

    fn tell_all(&self, order: impl Fn() -> Order) {
        self.leave_for_all(order);
        self.team.boards.ring_lanes();
    }

    /// For what can wait for a lane's next packet, before which it adopts all that it has.
    fn leave_for_all(&self, order: impl Fn() -> Order) {
        (0..self.queues.len()).for_each(|lane| self.leave(lane, order()));
    }

    fn leave(&self, lane: usize, order: Order) {
        let queue = &self.queues[lane];
        // A lane that is woken by a packet must not have long to catch up.
        if queue.send(order).is_ok() && queue.len() > QUEUE_LEN / 64 {
            self.ring(lane);
        }
    }

    fn ring(&self, lane: usize) {
        self.team.boards.doorbell(lane).ring();
    }
}
