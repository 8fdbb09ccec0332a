//! The stages of a lane, in the order in which [`Lane::poll`](crate::Lane::poll) runs them.
//!
//! ```text
//! receive -> translate -> classify -> shed -> steer -> admit -> assign keys -> cipher
//!                            ^                  |        ^                       |
//!                            |                  other lanes                      v
//!                            +-- peer to peer -- send <-- forward <-- check counters
//! ```
//!
//! The stages work on the slots of one [`Batch`], from the receive ring to the transmit ring. A
//! packet leaves its slot only to change lanes or to wait. A stage that is done with a packet sets
//! its [`Action`]. `send` carries out every action, and counts and frees the batch's packets.

mod batch;
mod cipher;
mod classify;
mod forward;
mod keys;
mod offload;
mod overload;
mod peers;
mod replay;
mod reporter;
mod steering;
mod taps;
mod tx;

use tightwire_protocol::Instant;

pub use batch::Slots;
pub(crate) use batch::{Action, Batch, Packet};
pub(crate) use forward::forward;
pub(crate) use overload::Overload;
pub(crate) use peers::{Peer, PeerSlot, Peers};
pub(crate) use reporter::Reporter;
pub(crate) use steering::Steering;
pub(crate) use taps::Taps;
pub(crate) use tx::Tx;

use crate::counters::SentCounter;
use crate::forward::Tables;
use crate::sched::CryptoScheduler;
use crate::{BATCH, Pools, PortId, Ports, TunnelId, TxQueue};

/// A lane's ports, and the frames that they send from and receive into.
pub(crate) struct Io<P> {
    pub ports: P,
    pub pools: Pools,
    /// By port.
    tx_queues: Vec<TxQueue>,
}

impl<P: Ports> Io<P> {
    pub fn new(ports: P, pools: Pools) -> Self {
        Self {
            tx_queues: ports.tx_queues(),
            ports,
            pools,
        }
    }

    #[inline(always)]
    fn tx_queue(&self, port: PortId) -> TxQueue {
        self.tx_queues[usize::from(port.0)]
    }

    pub fn exchange_nics(&mut self) {
        self.ports.exchange_nics(&mut self.pools);
        self.tx_queues = self.ports.tx_queues();
    }
}

/// Each stage keeps its state private. The methods here only pass one stage what it needs of others.
pub(crate) struct Pipeline<P> {
    pub io: Io<P>,
    pub overload: Overload,
    pub steering: Steering,
    pub peers: Peers,
    pub crypto: CryptoScheduler,
    pub tables: Tables,
    pub tx: Tx,
    pub taps: Taps,
    /// While the NICs are exchanged, no new packet may enter.
    pub is_draining: bool,
}

impl<P: Ports> Pipeline<P> {
    /// Fills the batch from the ports, and takes what other lanes have handed over. Returns
    /// whether any packet came.
    #[inline(always)]
    pub fn receive(&mut self, now: Instant, batch: &mut Batch) -> bool {
        let to_transmit = self.tx.take_handoffs();
        if !self.has_room() {
            return to_transmit > 0;
        }
        let mut count = self.steering.take_handoffs();
        if self.may_read_ports() {
            let left = (self.io.ports).receive(now, &mut self.io.pools, &mut batch.packets);
            if !batch.packets.is_empty() {
                self.overload.note_ring_level(now, left);
            }
            count += batch.packets.len();
        }
        self.crypto.note_received(count);
        to_transmit + count > 0
    }

    /// Applies the NAT of offloaded flows to packets for peers.
    #[inline(always)]
    pub fn translate(&mut self, batch: &mut Batch) {
        if !batch.packets.is_empty()
            && let Some(flows) = self.tables.flows()
        {
            offload::translate_to_peers(batch, flows);
        }
    }

    /// Finds each packet's peer.
    #[inline(always)]
    pub fn classify(&mut self, now: Instant, batch: &mut Batch) {
        if !batch.packets.is_empty() {
            self.taps.capture_received(now, batch);
            classify::classify(batch, &self.tables, &self.peers, self.steering.lane());
        }
    }

    /// Puts older packets in front of the new ones: first those that have waited for a handshake,
    /// then the backlog. What does not fit waits in the backlog.
    #[inline(always)]
    pub fn admit(&mut self, now: Instant, batch: &mut Batch) {
        let waiting = || {
            batch.packets.0.iter().filter_map(Packet::stream).count() + self.steering.backlog_len()
        };
        self.crypto.decide_lending(now, waiting);
        if !self.crypto.has_room() {
            self.steering.admit(batch, 0);
        } else if self.peers.has_staged() && !self.is_draining {
            self.admit_staged(now, batch);
        } else {
            self.steering.admit(batch, BATCH);
        }
    }

    #[cold]
    fn admit_staged(&mut self, now: Instant, batch: &mut Batch) {
        let staged = (self.peers).take_staged::<P>(now, &mut self.io.pools, &self.steering);
        // Newer packets may overtake only if the staged ones lack a frame and no batch in flight
        // will free one. The newer packets may be holding the very frames.
        let is_stuck = staged.is_empty() && self.crypto.is_idle();
        // A keepalive may announce a new source address. A message from that peer in the same batch
        // would bring the old address back before the keepalive is sent.
        let must_go_first = |it: &Packet| {
            let mut newer = self.steering.backlog().take(BATCH).chain(&batch.packets.0);
            matches!(it.counts_as, SentCounter::Keepalive)
                && newer.any(|new| new.action == Action::Decrypt && new.peer_ref() == it.peer_ref())
        };
        let admits_newer =
            (!self.peers.has_staged() || is_stuck) && !staged.iter().any(must_go_first);
        let room = match admits_newer {
            true => BATCH - staged.len(),
            false => 0,
        };
        self.steering.admit(batch, room);
        batch.staged = staged.iter().filter_map(Packet::stream).count();
        batch.packets.prepend(staged);
    }

    /// Groups the packets into runs, and gives each run its key and counters.
    #[inline(always)]
    pub fn assign_keys(&mut self, now: Instant, batch: &mut Batch) {
        if !batch.packets.is_empty() {
            let may_leave_lane = !self.crypto.runs_on_lane();
            let (io, tables, stats) = (&mut self.io, &self.tables, self.tx.stats());
            (self.peers).assign_keys(now, batch, may_leave_lane, io, tables, stats);
        }
    }

    /// Carries out each packet's action.
    #[inline(always)]
    pub fn send(&mut self, now: Instant, batch: &mut Batch) {
        self.taps.capture_processed(now, batch);
        self.tx.send(now, batch, &mut self.io, &mut self.peers);
    }

    /// Submits what this poll has queued for the NICs, Linux, other lanes and the control thread.
    #[inline(always)]
    pub fn flush(&mut self, now: Instant) {
        self.steering.flush();
        self.tx.flush(&mut self.io);
        self.io.pools.release_surplus();
        self.peers.flush_reports(now);
    }

    pub fn add_peer(&mut self, tunnel: TunnelId, owner: u8, slot: PeerSlot) {
        self.steering.add_peer(tunnel, owner);
        self.peers.add(tunnel, slot);
        self.tx.stats().add_peer(tunnel);
    }

    /// Without room the lane stops receiving, so that the rings overflow before any work is spent.
    pub fn has_room(&self) -> bool {
        self.steering.backlog_len() < BATCH && self.crypto.has_room()
    }

    pub fn may_read_ports(&self) -> bool {
        !self.steering.is_congested() && !self.tx.is_congested() && !self.is_draining
    }

    /// Covers everything for which another lane or a worker wakes this lane.
    pub fn has_work_from_other_threads(&self) -> bool {
        self.crypto.has_finished_elsewhere()
            || self.tx.has_handoffs()
            || self.has_room() && self.steering.has_handoffs()
    }
}
