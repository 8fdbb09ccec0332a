//! Keeps a flooding peer from filling a receive ring that other peers need too.
//!
//! A full ring drops whatever comes next. Finding a packet's peer is cheap, so a lane that cannot
//! keep up drops the flood itself, and the ring has room again. If there is no other peer to
//! protect, the lane leaves the dropping to the ring, where it costs nothing.

use std::time::Duration;

use arrayvec::ArrayVec;
use tightwire_protocol::Instant;

use super::batch::Stream;
use super::{Action, Batch, Packet};
use crate::geometry::RX_RING;
use crate::{BATCH, DropReason};

/// A lane is overloaded once it has found a ring this full for a whole ring's worth of batches.
/// A burst does not last that long.
const NEARLY_FULL: usize = RX_RING - 3 * BATCH;
/// A nearly full ring outweighs this many batches from a ring with room, which may be another queue.
const FULL_WEIGHT: usize = 4;
const OVERLOADED: usize = RX_RING / BATCH * FULL_WEIGHT;
/// An overloaded lane keeps the ring below this level, which leaves room for one batch's time.
const TARGET_LEVEL: usize = RX_RING / 4;
/// The overload is over once the ring has stayed below the target for this long.
const HOLD_DOWN: Duration = Duration::from_millis(10);
/// Shedding goes on for this long after each packet of a peer that does not flood.
const PROTECTION: Duration = Duration::from_secs(10);
/// A peer floods if it has a quarter of a batch.
const MAX_FLOODERS: usize = 4;
/// After shedding this many batches in a row, the lane serves one, so that a flooder never starves.
const MAX_SHED: usize = 7;

#[derive(Default)]
pub(crate) struct Overload {
    score: usize,
    overloaded_until: Instant,
    protects_until: Instant,
    shed_in_a_row: usize,
    /// Whether the current batch comes from a ring that is too full.
    is_above_target: bool,
}

impl Overload {
    /// `level` is the number of packets that the lane has left in the ring.
    #[inline]
    pub(super) fn note_ring_level(&mut self, now: Instant, level: usize) {
        self.score = match level {
            ..NEARLY_FULL => self.score.saturating_sub(1),
            _ => (self.score + FULL_WEIGHT).min(OVERLOADED),
        };
        let is_overloaded = self.score == OVERLOADED || now < self.overloaded_until;
        self.is_above_target = is_overloaded && level >= TARGET_LEVEL;
        if self.is_above_target {
            self.overloaded_until = now + HOLD_DOWN;
        }
    }

    /// Drops the flooders' packets, if the ring is too full.
    #[inline]
    pub fn shed(&mut self, now: Instant, batch: &mut Batch) {
        if std::mem::take(&mut self.is_above_target) {
            self.shed_flooders(now, &mut batch.packets.0);
        }
    }

    fn shed_flooders(&mut self, now: Instant, packets: &mut [Packet]) {
        let streams: ArrayVec<_, BATCH> = packets.iter().filter_map(Packet::stream).collect();
        if streams.is_empty() {
            return;
        }
        let flooders = find_flooders(&streams);
        // A flooder's packets in the other direction, such as TCP's ACKs, are no reason to shed.
        let is_of_flooder = |stream: &Stream| flooders.iter().any(|it| it.has_peer_of(*stream));
        if !streams.iter().all(is_of_flooder) {
            self.protects_until = now + PROTECTION;
        }
        if flooders.is_empty() || now >= self.protects_until || self.shed_in_a_row == MAX_SHED {
            self.shed_in_a_row = 0;
            return;
        }
        self.shed_in_a_row += 1;
        for packet in packets {
            if packet.stream().is_some_and(|it| flooders.contains(&it)) {
                packet.action = Action::Drop(DropReason::Overload);
            }
        }
    }
}

/// A few samples find most flooders.
fn find_flooders(streams: &[Stream]) -> ArrayVec<Stream, MAX_FLOODERS> {
    let mut flooders = ArrayVec::new();
    for sample in 0..MAX_FLOODERS {
        let stream = streams[sample * (streams.len() - 1) / (MAX_FLOODERS - 1)];
        if !flooders.contains(&stream) {
            let count = streams.iter().filter(|&&it| it == stream).count();
            if count >= BATCH / MAX_FLOODERS {
                flooders.push(stream);
            }
        }
    }
    flooders
}
