//! The loop that moves packets.

mod inbound;
mod outbound;
mod reporter;
mod state;
mod updates;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crossbeam::channel::{self, Receiver};
use tightwire_packet::PrefixTable;
use tightwire_protocol::{Instant, PeerId, StagingBudget};

use crate::batch::Batch;
use crate::crew::Crew;
use crate::doorbell::Doorbell;
use crate::messages::QUEUE_LEN;
use crate::{
    ArenaId, Arrival, Arrivals, BATCH, Cause, Frame, LaneHandle, NextHops, Pools, Ports, TunnelId,
    Update, Via, Worker,
};
use reporter::Reporter;
use state::Tunnels;

/// How long a thread without work looks for more before it sleeps: about what a wake-up costs.
pub(crate) const SPIN: Duration = Duration::from_micros(20);

/// What a lane knows of a tunnel from the start.
pub struct TunnelSetup {
    pub mtu: u16,
    pub clamp_mss: bool,
    /// The peers are numbered from zero.
    pub peers: usize,
    pub allowed_ips: PrefixTable<PeerId>,
}

/// The parts of an engine. The lane and each worker want a thread; the handle stays with the
/// control thread.
pub struct Engine<P> {
    pub lane: Lane<P>,
    pub workers: Vec<Worker>,
    pub handle: LaneHandle,
}

impl<P: Ports> Engine<P> {
    /// `control` is woken when the handle has reports.
    pub fn new(
        ports: P,
        pools: Pools,
        tunnels: Vec<TunnelSetup>,
        workers: usize,
        control: Waker,
    ) -> Self {
        let doorbell = Arc::new(Doorbell::new(ports.waker()));
        let relayed = VecDeque::with_capacity((Crew::batches(workers) + 1) * BATCH);
        let (crew, workers) = Crew::new(workers, &doorbell);
        let (send_update, updates) = channel::bounded(QUEUE_LEN);
        let (send_report, reports) = channel::bounded(QUEUE_LEN);
        let peers = tunnels.iter().map(|tunnel| tunnel.peers).sum();
        let handle = LaneHandle {
            updates: send_update,
            reports,
            doorbell: Arc::clone(&doorbell),
        };
        let lane = Lane {
            ports,
            pools,
            tunnels: Tunnels::new(tunnels),
            next_hops: Arc::default(),
            arrivals: Arrivals::new(),
            relayed,
            crew,
            staging: StagingBudget::default(),
            next_unreachable: Instant::default(),
            reporter: Reporter::new(send_report, control, peers),
            updates,
            doorbell,
            stopped: false,
        };
        Self {
            lane,
            workers,
            handle,
        }
    }
}

/// Owns queues and peers, and does lookups, counters and transmission.
pub struct Lane<P> {
    ports: P,
    pools: Pools,
    tunnels: Tunnels,
    next_hops: Arc<NextHops>,
    /// The oldest is last.
    arrivals: Arrivals,
    /// Opened packets for a tunnel. None is received while any waits, so they are at most those
    /// that the batches and `arrivals` held.
    relayed: VecDeque<Arrival>,
    crew: Crew,
    staging: StagingBudget,
    /// The rate limiter for ICMP errors.
    next_unreachable: Instant,
    reporter: Reporter,
    updates: Receiver<Update>,
    doorbell: Arc<Doorbell>,
    stopped: bool,
}

impl<P: Ports> Lane<P> {
    /// Turns until told to stop.
    pub fn run(mut self, clock: impl Fn() -> Instant) {
        let mut idle_since = None;
        while !self.stopped {
            let now = clock();
            if self.turn(now) {
                idle_since = None;
            } else if now < *idle_since.get_or_insert(now) + SPIN {
                std::hint::spin_loop();
            } else {
                self.sleep(now);
            }
        }
    }

    /// One turn of a lane. Returns whether it found work.
    pub fn turn(&mut self, now: Instant) -> bool {
        self.receive(now);
        // After receiving, so that a session is here before any packet that answers its handshake.
        let adopted = self.adopt_updates(now);
        let dispatched = self.dispatch(now);
        let finished = self.collect(now);
        self.ports.flush(&mut self.pools);
        self.reporter.flush(now, &mut self.tunnels);
        adopted || dispatched || finished
    }

    /// For ports in memory, whose other side is the caller.
    pub fn ports_and_pools(&mut self) -> (&mut P, &mut Pools) {
        (&mut self.ports, &mut self.pools)
    }

    fn receive(&mut self, now: Instant) {
        // Under overload the receive rings overflow, before any work is spent on a packet.
        if self.arrivals.is_empty() && self.crew.has_spare() {
            if self.relayed.is_empty() {
                self.ports.receive(now, &mut self.pools, &mut self.arrivals);
            } else {
                let count = self.relayed.len().min(BATCH);
                self.arrivals.extend(self.relayed.drain(..count));
            }
            self.arrivals.reverse();
        }
    }

    /// Sends on every packet that the lane has, and takes no new one.
    #[cold]
    fn drain(&mut self, now: Instant) {
        while !(self.arrivals.is_empty() && self.relayed.is_empty() && self.crew.is_idle()) {
            if !self.relayed.is_empty() {
                self.receive(now);
            }
            self.dispatch(now);
            self.collect(now);
        }
        self.ports.flush(&mut self.pools);
    }

    /// Fills one batch and sends it on its way through the cipher.
    #[inline(always)]
    fn dispatch(&mut self, now: Instant) -> bool {
        if self.arrivals.is_empty() && !self.reporter.has_unsent() {
            return false;
        }
        let Some(mut batch) = self.crew.take_spare() else {
            return false;
        };
        // Packets that have waited for a handshake are older than any arrival. If they lack a
        // frame and no batch will bring one back, arrivals pass them: those may hold the frames.
        let released = self.reporter.has_unsent() && self.release_unsent(now, &mut batch);
        let may_admit = !self.reporter.has_unsent() || (!released && self.crew.is_idle());
        let admitted = may_admit && self.admit_arrivals(now, &mut batch);
        self.crew.deal(batch);
        released || admitted
    }

    /// Moves arrivals into the batch, as far as there is room. Returns whether there were any.
    fn admit_arrivals(&mut self, now: Instant, batch: &mut Batch) -> bool {
        let waiting = self.arrivals.len();
        let left = waiting.saturating_sub(batch.outbound.remaining_capacity());
        while self.arrivals.len() > left
            && let Some(Arrival { frame, tunnel, via }) = self.arrivals.pop()
        {
            match via {
                Via::PortPlain { .. } | Via::Tun => {
                    self.admit_plain(now, batch, tunnel, frame, via)
                }
                Via::PortSealed { device } => {
                    self.admit_datagram(now, batch, tunnel, frame, device)
                }
                Via::Socket { from, ecn } => {
                    self.admit_sealed(now, batch, tunnel, frame, from, ecn);
                }
            }
        }
        waiting > left
    }

    /// Sends on the packets of each batch that is done, oldest first.
    #[inline(always)]
    fn collect(&mut self, now: Instant) -> bool {
        let mut finished = false;
        while let Some(mut batch) = self.crew.collect() {
            for packet in batch.outbound.drain(..) {
                self.send_sealed(packet);
            }
            let authentic = batch.authentic;
            for (index, packet) in batch.inbound.drain(..).enumerate() {
                self.deliver_opened(now, packet, authentic >> index & 1 == 1);
            }
            self.crew.recycle(batch);
            finished = true;
        }
        finished
    }

    /// Arrivals or staged packets may be waiting, but only for a batch, whose worker will ring.
    fn sleep(&mut self, now: Instant) {
        let deadline = self.reporter.deadline();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(now));
        // A packet that cannot be received would end every sleep at once.
        let has_room = self.crew.has_spare() && self.pools[ArenaId::KERNEL].has_free();
        let for_packets = has_room || self.crew.is_idle();
        self.crew.forget_keys();
        self.doorbell.while_armed(|| {
            if self.updates.is_empty() && !self.crew.can_collect() {
                self.ports.wait(for_packets, timeout);
            }
        });
    }

    #[cold]
    fn discard(&mut self, tunnel: TunnelId, frame: Frame, cause: Cause) {
        self.tunnels.counters(tunnel).count_drops(cause, 1);
        self.pools.put(frame);
    }
}
