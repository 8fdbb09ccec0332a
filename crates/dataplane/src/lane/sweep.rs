//! Changes that must wait until every older packet has left: moving peers, reusing their numbers,
//! and exchanging NICs.
//!
//! Each lane first stops feeding the old state. It holds back the packets of peers that move, or
//! for an exchange it stops receiving. Then the lanes go through rounds together. In each, a lane
//! sends on all packets that it had when the round began. A packet changes lanes at most once a
//! round, so after a known number none is left. Other peers' traffic flows all the while.

use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tightwire_protocol::Instant;

use super::Lane;
use super::state::{MOVING, Peer, Slot};
use crate::parcel::Parcel;
use crate::rounds::Rounds;
use crate::team::lock;
use crate::{PeerRef, PortSet, Ports};

/// A link that sends nothing for so long is not waited for.
const STALLED_LINK: Duration = Duration::from_millis(10);

pub(crate) struct Sweep {
    rounds: Rounds,
    is_exchange: bool,
    moves: Vec<Move>,
    /// Those by which the moving peers' packets have left.
    ports: AtomicU64,
    /// What the old lanes have held back. It goes along with the peers, because a packet that one
    /// moving peer has sent to another would be overtaken by way of the sender's new lane.
    luggage: Mutex<Vec<Parcel>>,
}

struct Move {
    id: PeerRef,
    to: u8,
    /// From the old lane's last round until the new one has seen all finish.
    peer: Mutex<Option<Box<Peer>>>,
}

impl Sweep {
    pub(crate) fn exchanging_nics(lanes: usize) -> Self {
        Self {
            is_exchange: true,
            ..Self::moving(lanes, Vec::new())
        }
    }

    pub fn moving(lanes: usize, moves: Vec<(PeerRef, u8)>) -> Self {
        let plan = |(id, to)| Move {
            id,
            to,
            peer: Mutex::default(),
        };
        Self {
            rounds: Rounds::new(lanes),
            is_exchange: false,
            moves: moves.into_iter().map(plan).collect(),
            ports: AtomicU64::new(0),
            luggage: Mutex::default(),
        }
    }

    pub fn is_over(&self) -> bool {
        self.rounds.finished() == self.length()
    }

    /// One round to stop the feed, one for a packet to pass its peer's lane, and one for the lane
    /// that takes it from there. If that one seals it again, its frame is in use for a fourth.
    fn length(&self) -> usize {
        3 + usize::from(self.is_exchange)
    }
}

/// A lane's progress through a sweep.
pub(super) struct Sweeping {
    sweep: Arc<Sweep>,
    /// The rounds that it has finished.
    finished: usize,
    stage: Stage,
}

/// What a lane waits for, in this order.
#[derive(Clone, Copy)]
enum Stage {
    /// For the other lanes to finish the round before.
    Others,
    Inboxes,
    Ready {
        packets: usize,
    },
    Cipher {
        dealt: usize,
    },
    Links {
        frames: usize,
        since: Instant,
    },
    Nothing,
}

impl Sweeping {
    pub(crate) fn note_admitted(&mut self, admitted: usize) {
        if let Stage::Ready { packets } = &mut self.stage {
            *packets = packets.saturating_sub(admitted);
        }
    }

    pub(crate) fn is_due(&self) -> bool {
        matches!(self.stage, Stage::Others) && self.sweep.rounds.finished() == self.finished
    }

    fn is_in_last_round(&self) -> bool {
        self.finished + 1 == self.sweep.length()
    }
}

impl<P: Ports> Lane<P> {
    #[inline(always)]
    pub(super) fn is_paused(&self) -> bool {
        (self.sweeping.as_ref()).is_some_and(|it| it.sweep.is_exchange)
    }

    pub(super) fn begin_sweep(&mut self, sweep: Arc<Sweep>) {
        for Move { id, .. } in &sweep.moves {
            if let Some(owner) = self.tunnels.owner(*id) {
                *owner = MOVING;
            }
        }
        self.sweeping = Some(Sweeping {
            sweep,
            finished: 0,
            stage: Stage::Nothing,
        });
    }

    /// To be called when all that the turn has sent is in the rings. Returns whether it got further.
    #[cold]
    pub(super) fn sweep(&mut self, now: Instant) -> bool {
        let Some(mut sweeping) = self.sweeping.take() else {
            return false;
        };
        let mut progressed = false;
        while let Some(stage) = self.next_stage(now, &mut sweeping) {
            (sweeping.stage, progressed) = (stage, true);
        }
        self.sweeping = Some(sweeping);
        progressed
    }

    fn next_stage(&mut self, now: Instant, sweeping: &mut Sweeping) -> Option<Stage> {
        let (dealt, collected) = self.crew.progress();
        Some(match sweeping.stage {
            Stage::Others if sweeping.is_due() && !sweeping.sweep.is_over() => {
                self.parcels_in.mark();
                self.departures_in.mark();
                Stage::Inboxes
            }
            Stage::Inboxes if !self.parcels_in.has_marked() && !self.departures_in.has_marked() => {
                let packets = self.ready.len();
                Stage::Ready { packets }
            }
            Stage::Ready { packets: 0 } => Stage::Cipher { dealt },
            // The new lane sends on other queues, and its packets must not overtake.
            Stage::Cipher { dealt } if collected >= dealt => {
                if sweeping.sweep.is_exchange || !sweeping.is_in_last_round() {
                    return Some(Stage::Nothing);
                }
                (self.ports).mark_sending(PortSet(sweeping.sweep.ports.load(Ordering::Relaxed)));
                let (frames, since) = (usize::MAX, now);
                Stage::Links { frames, since }
            }
            Stage::Links { frames, since } => match self.ports.marked_sending() {
                0 => Stage::Nothing,
                left if left < frames => Stage::Links {
                    frames: left,
                    since: now,
                },
                _ => (now >= since + STALLED_LINK).then_some(Stage::Nothing)?,
            },
            Stage::Nothing => {
                if sweeping.is_in_last_round() {
                    self.let_go(&sweeping.sweep);
                } else {
                    self.name_ports(&sweeping.sweep);
                }
                sweeping.finished += 1;
                if sweeping.sweep.rounds.finish_one() {
                    self.team.boards.ring_lanes();
                }
                Stage::Others
            }
            _ => return None,
        })
    }

    fn name_ports(&mut self, sweep: &Sweep) {
        for Move { id, .. } in &sweep.moves {
            let ports = self.tunnels.with(*id, |peer| mem::take(&mut peer.ports));
            (sweep.ports).fetch_or(ports.unwrap_or_default().0, Ordering::Relaxed);
        }
    }

    fn let_go(&mut self, sweep: &Sweep) {
        if sweep.is_exchange {
            self.tunnels.forget_ports();
        }
        for Move { id, peer, .. } in &sweep.moves {
            if let Some(slot) = self.tunnels.slot(*id)
                && let Slot::Own(own) = mem::replace(slot, Slot::Away)
            {
                *lock(peer) = Some(own);
                lock(&sweep.luggage).append(&mut self.held);
            }
        }
        let is_here = |id: PeerRef| self.tunnels.with(id, |_| ()).is_some();
        self.reporter.retain(is_here);
    }

    /// Makes the change if all lanes have finished. Returns whether they had.
    #[cold]
    pub(super) fn conclude_sweep(&mut self, now: Instant) -> bool {
        let Some(Sweeping { sweep, .. }) = self.sweeping.take_if(|it| it.sweep.is_over()) else {
            return false;
        };
        if sweep.is_exchange {
            self.edit_policy().next_hops = Arc::default();
            self.ports.exchange_nics(&mut self.pools);
            self.tx_queues = self.ports.tx_queues();
        }
        sweep.moves.iter().for_each(|it| self.settle(it));
        let is_ours =
            |parcel: &mut Parcel| self.tunnels.with(parcel.label.peer(), |_| ()).is_some();
        let luggage: Vec<_> = lock(&sweep.luggage).extract_if(.., is_ours).collect();
        (luggage.into_iter().rev()).for_each(|parcel| self.ready.push_front(parcel));
        for (id, order) in mem::take(&mut self.awaiting_peers) {
            self.adopt_for_peer(now, id, order);
        }
        let mut held = mem::take(&mut self.held);
        self.route(&mut held);
        self.held = held;
        true
    }

    fn settle(&mut self, &Move { id, to, ref peer }: &Move) {
        if let Some(owner) = self.tunnels.owner(id) {
            *owner = to;
        }
        if usize::from(to) == self.number
            && let Some(mut peer) = lock(peer).take()
            && let Some(slot) = self.tunnels.slot(id)
        {
            self.reporter.take_over(&mut peer, id);
            *slot = Slot::Own(peer);
        }
    }
}
