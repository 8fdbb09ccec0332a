//! The loop that moves packets.

mod forward;
mod inbound;
mod orders;
mod outbound;
mod reporter;
mod shedder;
mod sleep;
mod state;
mod steering;
mod sweep;
mod tapping;

use std::collections::VecDeque;
use std::sync::Arc;

use crossbeam::channel::Receiver;
use tightwire_protocol::Instant;

use crate::batch::Batch;
use crate::counters::Tally;
use crate::crew::Crew;
use crate::gauges::Gauges;
use crate::handoff::{CONGESTED, Inbox, Outbox};
use crate::messages::{Order, PeerOrder};
use crate::parcel::{Departure, Parcel};
use crate::policy::Policy;
use crate::team::Team;
use crate::{BATCH, DropReason, Frame, PeerRef, Pools, PortId, Ports, Slots, TunnelId, TxQueue};
pub(crate) use reporter::Reporter;
use shedder::Shedder;
pub(crate) use sleep::SPIN;
pub use sleep::Sleep;
pub(crate) use state::{Seat, Tunnels};
pub(crate) use sweep::Sweep;
use sweep::Sweeping;
use tapping::Taps;

/// Packets that a lane holds back while their peers move. It stops receiving two batches before.
const MAX_HELD: usize = CONGESTED + 2 * BATCH;

/// A lane's ties to the other threads.
pub(crate) struct Links {
    pub team: Arc<Team>,
    pub number: usize,
    pub orders: Receiver<Order>,
    pub reporter: Reporter,
    pub parcels: (Outbox<Parcel>, Inbox<Parcel>),
    pub departures: (Outbox<Departure>, Inbox<Departure>),
}

/// What a turn was spent on.
#[derive(Clone, Copy, PartialEq)]
enum Occupation {
    Own,
    Helping,
    Idle,
}

/// Owns queues and peers, and does lookups, counters and transmission.
pub struct Lane<P> {
    number: usize,
    ports: P,
    /// By port.
    tx_queues: Vec<TxQueue>,
    pools: Pools,
    tunnels: Tunnels,
    policy: Arc<Policy>,

    /// On their way from `ports` to `ready`, `held` or another lane, within a turn.
    addressed: Vec<Parcel>,
    /// For our own peers. None is received while a batch of them waits.
    ready: VecDeque<Parcel>,
    /// For peers that are moving.
    held: Vec<Parcel>,
    parcels_out: Outbox<Parcel>,
    parcels_in: Inbox<Parcel>,
    departures_out: Outbox<Departure>,
    departures_in: Inbox<Departure>,
    /// From other lanes, within a turn.
    departing: Vec<Departure>,

    crew: Crew,
    shedder: Shedder,
    /// Turns in a row that found a full batch to receive.
    full_turns: usize,
    /// Whether the last batch had so many that their state is unlikely to be in the cache.
    has_many_peers: bool,
    /// The rate limiter for ICMP errors.
    next_unreachable: Instant,
    last_turn: (Instant, Occupation),
    taps: Taps,

    team: Arc<Team>,
    reporter: Reporter,
    orders: Receiver<Order>,
    sweeping: Option<Sweeping>,
    /// Orders that wait for the end of the sweep.
    postponed: VecDeque<Order>,
    /// For peers that are on their way here.
    awaiting_peers: Vec<(PeerRef, PeerOrder)>,
    stopped: bool,
}

impl<P: Ports> Lane<P> {
    pub(crate) fn new(
        ports: P,
        pools: Pools,
        tunnels: Tunnels,
        policy: Policy,
        links: Links,
    ) -> Self {
        let relayed = Crew::batches(links.team.threads) * BATCH;
        Self {
            number: links.number,
            tx_queues: ports.tx_queues(),
            ports,
            pools,
            tunnels,
            policy: Arc::new(policy),
            addressed: Vec::with_capacity(BATCH),
            ready: VecDeque::with_capacity(4 * BATCH + relayed + MAX_HELD),
            held: Vec::with_capacity(MAX_HELD),
            parcels_out: links.parcels.0,
            parcels_in: links.parcels.1,
            departures_out: links.departures.0,
            departures_in: links.departures.1,
            departing: Vec::with_capacity(CONGESTED),
            crew: Crew::new(Arc::clone(&links.team), links.number),
            shedder: Shedder::default(),
            full_turns: 0,
            has_many_peers: false,
            next_unreachable: Instant::default(),
            last_turn: (Instant::default(), Occupation::Idle),
            taps: Taps::default(),
            team: links.team,
            reporter: links.reporter,
            orders: links.orders,
            sweeping: None,
            postponed: VecDeque::new(),
            awaiting_peers: Vec::new(),
            stopped: false,
        }
    }

    /// One turn of a lane. Returns whether it found work.
    pub fn poll(&mut self, now: Instant) -> bool {
        let mut slots = Slots::new();
        let received = self.receive(now, &mut slots);
        // After receiving, so that a session is here before any packet that answers its handshake.
        let adopted = self.adopt_orders(now);
        self.steer(now, &mut slots);
        let dispatched = self.dispatch(now);
        let finished = self.collect(now);
        self.flush(now);
        let swept = self.sweeping.is_some() && self.sweep(now);

        let occupation = if received || adopted || dispatched || finished || swept {
            Occupation::Own
        } else if self.crew.help() {
            Occupation::Helping
        } else {
            Occupation::Idle
        };
        self.account(now, occupation);
        occupation != Occupation::Idle
    }

    /// For ports in memory, whose other side is the caller.
    pub fn ports_and_pools(&mut self) -> (&mut P, &mut Pools) {
        (&mut self.ports, &mut self.pools)
    }

    /// Takes up to a batch from the other lanes, and one from the ports. Returns whether any came.
    #[inline(always)]
    fn receive(&mut self, now: Instant, slots: &mut Slots) -> bool {
        let departing = (self.departures_in).take(CONGESTED, |it| self.departing.push(it));
        let (mut handed, mut backlog) = (0, 0);
        if self.has_room() {
            handed = self
                .parcels_in
                .take(BATCH * usize::from(self.may_take_parcels()), |parcel| {
                    parcel.frame.prefetch_headers();
                    self.ready.push_back(parcel);
                });
            if self.may_receive() {
                backlog = self.ports.receive(now, &mut self.pools, slots);
            }
            let is_full = handed + slots.len() >= BATCH;
            self.full_turns = if is_full { self.full_turns + 1 } else { 0 };
        }
        if !slots.is_empty() {
            self.shedder.note_backlog(now, backlog);
        }
        departing + handed + slots.len() > 0
    }

    /// Without room, the rings overflow before any work is spent on a packet.
    fn has_room(&self) -> bool {
        self.ready.len() < BATCH && self.crew.has_spare()
    }

    fn may_receive(&self) -> bool {
        let is_congested = self.parcels_out.is_congested() || self.departures_out.is_congested();
        !is_congested && self.can_hold() && !self.is_paused()
    }

    /// Opened, they may be for a moving peer. But the move itself waits for those that are marked.
    fn may_take_parcels(&self) -> bool {
        self.can_hold() || self.parcels_in.has_marked()
    }

    fn can_hold(&self) -> bool {
        self.held.len() <= MAX_HELD - 2 * BATCH
    }

    /// One full batch may be a burst, for which waking a helper does not pay.
    fn has_backlog(&self) -> bool {
        self.full_turns > 1
    }

    /// Fills one batch and sends it on its way through the cipher.
    #[inline(always)]
    fn dispatch(&mut self, now: Instant) -> bool {
        // A lane that only hands its packets over has nothing to lend, and time to help.
        (self.crew).note_backlog(now, self.has_backlog() && self.ready.len() >= BATCH / 2);
        let has_unsent = self.reporter.has_unsent() && !self.is_paused();
        let mut dispatched = false;
        if (has_unsent || !self.ready.is_empty())
            && let Some(mut batch) = self.crew.take_spare()
        {
            // Packets that have waited for a handshake are older than any that are ready. If they
            // lack a frame and no batch will bring one back, those pass them: they may hold it.
            let released = has_unsent && self.release_unsent(now, &mut batch);
            let are_left = has_unsent && self.reporter.has_unsent();
            let may_admit = !are_left || (!released && self.crew.is_idle());
            dispatched = may_admit && self.admit_ready(now, &mut batch) || released;
            self.crew.deal(batch);
        }
        // Helpers must not run dry while this lane is busy with a batch of its own.
        let stocks_up = dispatched && self.has_backlog() && self.crew.has_spare();
        !stocks_up && self.crew.take_back() || dispatched
    }

    /// Moves packets into the batch, as far as there is room. Returns whether there were any.
    #[inline(never)]
    fn admit_ready(&mut self, now: Instant, batch: &mut Batch) -> bool {
        let waiting = self.ready.len();
        if self.has_many_peers {
            (self.tunnels).prefetch(self.ready.iter().map(|parcel| parcel.label));
        }
        while batch.room() > 0
            && let Some(label) = self.ready.front().map(|parcel| parcel.label)
        {
            if label.is_sealed() {
                self.admit_sealed(now, batch, label);
            } else {
                self.admit_plain(now, batch, label, batch.room());
            }
        }
        self.has_many_peers = batch.has_many_peers();
        if !batch.inbound.is_empty() {
            batch.policy = Some(Arc::clone(&self.policy));
        }
        let admitted = waiting - self.ready.len();
        if self.ready.is_empty() {
            // Back to the start of its buffer, which is in the cache.
            self.ready.clear();
        }
        self.gauges().packets.add(admitted as u64);
        if let Some(sweeping) = &mut self.sweeping {
            sweeping.note_admitted(admitted);
        }
        admitted > 0
    }

    /// Sends on the packets of each batch that is done, oldest first.
    #[inline(always)]
    fn collect(&mut self, now: Instant) -> bool {
        let mut finished = false;
        while let Some(mut batch) = self.crew.collect() {
            if !batch.outbound.is_empty() {
                if self.taps.are_open() {
                    self.taps.show_sealed(now, &batch);
                }
                self.send_sealed(&mut batch);
            }
            if !batch.inbound.is_empty() {
                let mut relayed = Slots::new();
                self.deliver_opened(now, &mut batch, &mut relayed);
                self.steer(now, &mut relayed);
            }
            self.crew.recycle(batch);
            finished = true;
        }
        finished
    }

    #[inline(always)]
    fn flush(&mut self, now: Instant) {
        if !self.departing.is_empty() {
            let mut departing = std::mem::take(&mut self.departing);
            for it in departing.drain(..) {
                self.transmit(it.port, it.frame, it.tunnel, it.tally);
            }
            self.departing = departing;
        }
        self.parcels_out.flush(&self.team.boards);
        self.departures_out.flush(&self.team.boards);
        self.ports.flush(&mut self.pools);
        while let Some(refused) = self.ports.take_kernel_drops() {
            self.tunnels.counters(refused.tunnel).take_back(&refused);
        }
        self.pools.send_spares_home();
        self.reporter.flush(now, &mut self.tunnels);
    }

    #[inline(always)]
    fn transmit(&mut self, port: PortId, frame: Frame, tunnel: TunnelId, tally: Tally) {
        let lane = self.outlet(port).lane;
        if lane != self.number {
            let departure = Departure {
                frame,
                port,
                tunnel,
                tally,
            };
            if let Err(refused) = self.departures_out.push(lane, departure) {
                self.discard(tunnel, refused.frame, DropReason::LaneQueueFull);
            }
        } else if let Err(frame) = self.ports.transmit(port, frame, &mut self.pools) {
            self.discard(tunnel, frame, DropReason::TransmitRingFull);
        } else {
            self.tunnels.counters(tunnel).count(tally);
        }
    }

    /// A turn's length is known when the next one begins.
    #[inline(always)]
    fn account(&mut self, now: Instant, occupation: Occupation) {
        let (since, last) = std::mem::replace(&mut self.last_turn, (now, occupation));
        let (gauges, nanos) = (
            self.gauges(),
            now.as_nanos().saturating_sub(since.as_nanos()),
        );
        match last {
            Occupation::Own => gauges.own_nanos.add(nanos),
            Occupation::Helping => gauges.helping_nanos.add(nanos),
            Occupation::Idle => {}
        }
        if occupation == Occupation::Helping {
            gauges.batches_helped.add(1);
        }
    }

    #[inline(always)]
    fn outlet(&self, port: PortId) -> TxQueue {
        self.tx_queues[usize::from(port.0)]
    }

    #[inline(always)]
    fn gauges(&self) -> &Gauges {
        &self.team.gauges[self.number]
    }

    #[cold]
    fn discard(&mut self, tunnel: TunnelId, frame: Frame, cause: DropReason) {
        self.tunnels.counters(tunnel).count_drops(cause, 1);
        self.pools.put(frame);
    }
}
