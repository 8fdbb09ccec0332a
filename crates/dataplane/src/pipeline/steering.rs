//! Hands each packet to the lane that owns its peer, and queues packets that must wait.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::batch::Stream;
use super::{Action, Batch, Packet};
use crate::sched::{CONGESTED, CryptoScheduler, Inbox, Outbox, Shared};
use crate::{BATCH, DropReason, Ownership, PeerRef, TunnelId};

/// The most packets that a lane holds while their peers migrate. It stops receiving two batches
/// before that.
const MAX_HELD: usize = CONGESTED + 2 * BATCH;
/// Stands for the owner of a peer that is between two lanes.
const MIGRATING: u8 = u8::MAX;

pub(crate) struct Steering {
    shared: Arc<Shared>,
    lane: u8,
    /// By tunnel and peer: the lane that takes the peer's packets.
    owners: Vec<Vec<u8>>,
    /// Classified packets for this lane that are in no batch yet, oldest first.
    backlog: VecDeque<Packet>,
    /// How many packets have ever left the backlog.
    dequeued: usize,
    /// Packets for migrating peers.
    held: Vec<Packet>,
    outbox: Outbox<Packet>,
    inbox: Inbox<Packet>,
}

impl Steering {
    pub fn new(
        shared: Arc<Shared>,
        lane: usize,
        tunnels: usize,
        (outbox, inbox): (Outbox<Packet>, Inbox<Packet>),
    ) -> Self {
        let relayed = CryptoScheduler::max_in_flight(shared.threads) * BATCH;
        Self {
            shared,
            lane: lane as u8,
            owners: vec![Vec::new(); tunnels],
            backlog: VecDeque::with_capacity(4 * BATCH + relayed + MAX_HELD),
            dequeued: 0,
            held: Vec::with_capacity(MAX_HELD),
            outbox,
            inbox,
        }
    }

    pub fn lane(&self) -> u8 {
        self.lane
    }

    /// Moves up to a batch from other lanes into the backlog. Returns how many packets that was.
    #[inline]
    pub(super) fn take_handoffs(&mut self) -> usize {
        let most = BATCH * usize::from(self.may_take_handoffs());
        self.inbox.take(most, |packet| {
            packet.frame.prefetch_headers();
            self.backlog.push_back(packet);
        })
    }

    /// Leaves in the batch only the packets that this lane goes on with.
    #[inline]
    pub fn steer(&mut self, batch: &mut Batch) {
        let packets = &mut batch.packets.0;
        if self.shared.threads.ownership == Ownership::Shared {
            sort_by_stream(packets);
        } else if self.shared.threads.lanes > 1 && !packets.is_empty() {
            self.hand_off(packets);
        }
    }

    /// Steers packets that cannot join the batch that is being filled.
    pub fn requeue(&mut self, batch: &mut Batch) {
        self.steer(batch);
        self.backlog.extend(batch.packets.0.drain(..));
    }

    /// Puts the backlog in front of the batch's packets, and keeps the oldest `room` in the batch.
    #[inline]
    pub(super) fn admit(&mut self, batch: &mut Batch, room: usize) {
        let packets = &mut batch.packets.0;
        let older = self.backlog.len().min(room);
        if packets.len() > room - older {
            self.backlog.extend(packets.drain(room - older..));
        }
        if older > 0 {
            batch.packets.prepend(self.backlog.drain(..older));
            self.dequeued += older;
            if self.backlog.is_empty() {
                // This returns to the start of the buffer, which is in the cache.
                self.backlog.clear();
            }
        }
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        self.outbox.flush(&self.shared.work_queues);
    }

    #[inline(never)]
    fn hand_off(&mut self, packets: &mut Vec<Packet>) {
        let owner_of = |packet: &Packet| {
            let owner = self.owners[usize::from(packet.tunnel.0)].get(packet.peer.0 as usize);
            *packet.stream().and(owner).unwrap_or(&self.lane)
        };
        let mut handed_over = 0;
        for packet in packets.extract_if(.., |it| owner_of(it) != self.lane) {
            let queued = match owner_of(&packet) {
                MIGRATING if self.held.len() == MAX_HELD => Err(packet),
                MIGRATING => {
                    self.held.push(packet);
                    Ok(())
                }
                owner => (self.outbox.push(owner.into(), packet)).inspect(|()| handed_over += 1),
            };
            if let Err(packet) = queued {
                let action = Action::Drop(DropReason::LaneQueueFull);
                self.backlog.push_back(Packet { action, ..packet });
            }
        }
        self.shared.load[usize::from(self.lane)]
            .handed_over
            .add(handed_over);
    }

    pub(super) fn backlog(&self) -> impl Iterator<Item = &Packet> {
        self.backlog.iter()
    }

    pub(super) fn backlog_len(&self) -> usize {
        self.backlog.len()
    }

    /// Whether new packets from the ports could overflow a hand-off ring or the hold queue.
    pub(super) fn is_congested(&self) -> bool {
        self.outbox.is_congested() || !self.can_hold()
    }

    pub(super) fn has_handoffs(&self) -> bool {
        self.may_take_handoffs() && !self.inbox.is_empty()
    }

    /// A decrypted packet may be relayed to a migrating peer, so it needs room in the hold queue.
    /// Marked packets are always taken, because the migration waits for them.
    fn may_take_handoffs(&self) -> bool {
        self.can_hold() || self.inbox.has_marked()
    }

    fn can_hold(&self) -> bool {
        self.held.len() <= MAX_HELD - 2 * BATCH
    }
}

/// Changes of ownership, and what a [grace period](crate::sched::GracePeriod) waits for.
impl Steering {
    pub fn add_peer(&mut self, tunnel: TunnelId, owner: u8) {
        self.owners[usize::from(tunnel.0)].push(owner);
    }

    /// Packets for the tunnel then stay on this lane, which drops them.
    pub fn remove_tunnel(&mut self, tunnel: TunnelId) {
        self.owners[usize::from(tunnel.0)].clear();
    }

    /// With no lane, the peer's packets are held from now on.
    pub fn set_owner(&mut self, id: PeerRef, lane: Option<u8>) {
        if let Some(owner) = self.owners[usize::from(id.tunnel.0)].get_mut(id.peer.0 as usize) {
            *owner = lane.unwrap_or(MIGRATING);
        }
    }

    pub fn is_migrating(&self, id: PeerRef) -> bool {
        self.owners[usize::from(id.tunnel.0)].get(id.peer.0 as usize) == Some(&MIGRATING)
    }

    pub fn inbox(&mut self) -> &mut Inbox<Packet> {
        &mut self.inbox
    }

    /// Returns how many packets have ever entered the backlog, and how many have left it.
    pub fn backlog_progress(&self) -> (usize, usize) {
        (self.dequeued + self.backlog.len(), self.dequeued)
    }

    pub fn take_held(&mut self) -> impl Iterator<Item = Packet> {
        self.held.drain(..)
    }

    /// Ends a migration. `inherited` are the packets that the peers' old lanes have held.
    pub fn release_held(&mut self, inherited: Vec<Packet>) {
        for packet in inherited.into_iter().rev() {
            self.backlog.push_front(packet);
        }
        let mut held = mem::take(&mut self.held);
        self.hand_off(&mut held);
        self.backlog.extend(held.drain(..));
        self.held = held;
    }
}

/// Groups the packets by peer and direction, so that the lane takes each peer's lock once. The
/// packets of a stream keep their order.
fn sort_by_stream(packets: &mut [Packet]) {
    if packets.is_sorted_by_key(Packet::stream) {
        return;
    }
    // Sorting small keys and then moving each packet once is faster than sorting the packets.
    let keys = packets
        .iter()
        .enumerate()
        .map(|(slot, it)| it.stream().map_or(0, Stream::bits) << 8 | slot as u64);
    let mut order: ArrayVec<_, BATCH> = keys.collect();
    order.sort_unstable();
    for slot in 0..order.len() {
        let mut from = usize::from(order[slot] as u8);
        // A packet that was swapped out of an earlier slot is where that slot's packet was.
        while from < slot {
            from = usize::from(order[from] as u8);
        }
        order[slot] = from as u64;
        packets.swap(slot, from);
    }
}
