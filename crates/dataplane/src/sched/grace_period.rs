//! Grace periods, for changes that must wait until every older packet has left: migrating peers,
//! reusing their numbers, and exchanging NICs.
//!
//! Each lane first stops feeding the old state. It holds the packets of migrating peers, or for an
//! exchange it stops receiving. Then the lanes go through epochs together. In each epoch, a lane
//! passes on all packets that it had when the epoch began. A packet changes lanes at most once in
//! an epoch, so after a known number of epochs none is left. Other peers' traffic flows meanwhile.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tightwire_protocol::Instant;

use super::epoch::EpochBarrier;
use super::lock;
use crate::pipeline::{Packet, Peer, Pipeline};
use crate::{PeerRef, PortSet, Ports};

/// A migration does not wait for a link that has sent nothing for this long.
const STALLED_LINK: Duration = Duration::from_millis(10);

/// The state of a grace period that all lanes share.
pub(crate) struct GracePeriod {
    barrier: EpochBarrier,
    exchanges_nics: bool,
    migrations: Vec<Migration>,
    /// The ports by which the migrating peers' packets have left.
    ports: AtomicU64,
    /// The packets that the old lanes have held. They go along with the peers. Otherwise a packet
    /// from one migrating peer to another could be overtaken by way of the sender's new lane.
    held: Mutex<Vec<Packet>>,
}

struct Migration {
    id: PeerRef,
    to: u8,
    /// The peer's state, from the old lane's last epoch until the new lane adopts it.
    peer: Mutex<Option<Box<Peer>>>,
}

impl GracePeriod {
    pub fn exchanging_nics(lanes: usize) -> Self {
        Self {
            exchanges_nics: true,
            ..Self::migrating(lanes, Vec::new())
        }
    }

    /// `moves` has each peer with its new lane.
    pub fn migrating(lanes: usize, moves: Vec<(PeerRef, u8)>) -> Self {
        let migration = |(id, to)| Migration {
            id,
            to,
            peer: Mutex::default(),
        };
        Self {
            barrier: EpochBarrier::new(lanes),
            exchanges_nics: false,
            migrations: moves.into_iter().map(migration).collect(),
            ports: AtomicU64::new(0),
            held: Mutex::default(),
        }
    }

    pub fn is_over(&self) -> bool {
        self.barrier.finished() == self.epochs()
    }

    /// One epoch stops the feed, one takes a packet through its peer's lane, and one through the
    /// lane that gets it from there. If that lane encrypts it again, its frame is in use for a fourth.
    fn epochs(&self) -> usize {
        3 + usize::from(self.exchanges_nics)
    }
}

/// One lane's progress through a grace period.
pub(crate) struct GraceProgress {
    period: Arc<GracePeriod>,
    /// The epochs that this lane has finished.
    finished: usize,
    waits_for: WaitsFor,
}

/// The steps of an epoch, in order.
#[derive(Clone, Copy)]
enum WaitsFor {
    OtherLanes,
    HandoffRings,
    Backlog { packets: usize },
    Cipher { batches: usize },
    TxRings { frames: usize, since: Instant },
    Nothing,
}

impl GraceProgress {
    pub fn begin<P>(period: Arc<GracePeriod>, lane: &mut Pipeline<P>) -> Self {
        lane.is_draining = period.exchanges_nics;
        (period.migrations.iter()).for_each(|it| lane.steering.set_owner(it.id, None));
        Self {
            period,
            finished: 0,
            waits_for: WaitsFor::Nothing,
        }
    }

    pub fn is_over(&self) -> bool {
        self.period.is_over()
    }

    /// Whether all lanes have finished the epoch that this lane finished last.
    pub fn is_due(&self) -> bool {
        matches!(self.waits_for, WaitsFor::OtherLanes)
            && self.period.barrier.finished() == self.finished
    }

    /// Call this after a flush. Returns whether the lane got any further.
    #[cold]
    pub fn advance<P: Ports>(&mut self, now: Instant, lane: &mut Pipeline<P>) -> bool {
        let mut has_advanced = false;
        while let Some(next) = self.next_step(now, lane) {
            (self.waits_for, has_advanced) = (next, true);
        }
        has_advanced
    }

    fn next_step<P: Ports>(&mut self, now: Instant, lane: &mut Pipeline<P>) -> Option<WaitsFor> {
        let (enqueued, dequeued) = lane.steering.backlog_progress();
        let (submitted, returned) = lane.crypto.progress();
        let has_marked = lane.steering.inbox().has_marked() || lane.tx.inbox().has_marked();
        let is_last_epoch = self.finished + 1 == self.period.epochs();
        Some(match self.waits_for {
            WaitsFor::OtherLanes if self.is_due() && !self.is_over() => {
                lane.steering.inbox().mark();
                lane.tx.inbox().mark();
                WaitsFor::HandoffRings
            }
            WaitsFor::HandoffRings if !has_marked => WaitsFor::Backlog { packets: enqueued },
            WaitsFor::Backlog { packets } if dequeued >= packets => {
                WaitsFor::Cipher { batches: submitted }
            }
            WaitsFor::Cipher { batches } if returned >= batches => {
                if self.period.exchanges_nics || !is_last_epoch {
                    return Some(WaitsFor::Nothing);
                }
                // The new lane sends on other queues, and its packets must not overtake.
                let ports = PortSet(self.period.ports.load(Ordering::Relaxed));
                lane.io.ports.mark_sending(ports);
                let (frames, since) = (usize::MAX, now);
                WaitsFor::TxRings { frames, since }
            }
            WaitsFor::TxRings { frames, since } => match lane.io.ports.marked_sending() {
                0 => WaitsFor::Nothing,
                left if left < frames => WaitsFor::TxRings {
                    frames: left,
                    since: now,
                },
                _ => (now >= since + STALLED_LINK).then_some(WaitsFor::Nothing)?,
            },
            WaitsFor::Nothing => {
                match is_last_epoch {
                    true => self.release_peers(lane),
                    false => self.publish_ports(lane),
                }
                self.finished += 1;
                if self.period.barrier.arrive() {
                    lane.crypto.wake_lanes();
                }
                WaitsFor::OtherLanes
            }
            _ => return None,
        })
    }

    fn publish_ports<P>(&self, lane: &mut Pipeline<P>) {
        for Migration { id, .. } in &self.period.migrations {
            (self.period.ports).fetch_or(lane.peers.take_ports(*id).0, Ordering::Relaxed);
        }
    }

    fn release_peers<P>(&self, lane: &mut Pipeline<P>) {
        if self.period.exchanges_nics {
            lane.peers.forget_ports();
        }
        for Migration { id, peer, .. } in &self.period.migrations {
            if let Some(released) = lane.peers.release(*id) {
                *lock(peer) = Some(released);
                lock(&self.period.held).extend(lane.steering.take_held());
            }
        }
        lane.peers.unlist_departed();
    }

    /// Makes the change, once the grace period [is over](Self::is_over).
    pub fn conclude<P: Ports>(self, lane: &mut Pipeline<P>) {
        if std::mem::take(&mut lane.is_draining) {
            lane.io.exchange_nics();
        }
        for &Migration { id, to, ref peer } in &self.period.migrations {
            lane.steering.set_owner(id, Some(to));
            if to == lane.steering.lane()
                && let Some(peer) = lock(peer).take()
            {
                lane.peers.adopt(id, peer);
            }
        }
        let is_ours = |packet: &mut Packet| lane.peers.is_here(packet.peer_ref());
        let inherited = lock(&self.period.held).extract_if(.., is_ours).collect();
        lane.steering.release_held(inherited);
    }
}
