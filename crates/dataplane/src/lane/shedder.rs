//! Keeps a flooding peer from filling a receive ring that other peers need too.
//!
//! A full ring drops whatever comes next. Finding a packet's peer is cheap, so a lane that cannot
//! keep up drops the flood itself, and the ring has room again. With nobody to protect it does
//! not, since the ring drops for free.

use std::time::Duration;

use arrayvec::ArrayVec;
use tightwire_protocol::Instant;

use crate::BATCH;
use crate::geometry::RX_RING;
use crate::parcel::{Parcel, Stream};

/// A lane is overloaded once it has found a ring all but full for a whole ring's worth of batches.
/// A burst does not last that long.
const NEARLY_FULL: usize = RX_RING - 3 * BATCH;
const FULL_TURNS: usize = RX_RING / BATCH;
/// So many batches from a ring with room make up for one of those. They may be another queue's.
const WEIGHT: usize = 4;
/// It then keeps the ring below this, which leaves room for what comes during one batch.
const LEVEL: usize = RX_RING / 4;
/// The overload is over after so long below that level.
const CALM: Duration = Duration::from_millis(10);
/// Another peer is protected for so long after each of its packets that gets through.
const PROTECTION: Duration = Duration::from_secs(10);
/// A peer floods if it has a quarter of a batch.
const MAX_FLOODERS: usize = 4;
/// Batches in a row. So the flooder is served too, however much it sends.
const MAX_SHED: usize = 7;

#[derive(Default)]
pub(super) struct Shedder {
    strain: usize,
    overloaded_until: Instant,
    protects_until: Instant,
    shed: usize,
    /// Whether the next packets come from a ring that is too full.
    is_due: bool,
}

impl Shedder {
    #[inline]
    pub(crate) fn note_backlog(&mut self, now: Instant, backlog: usize) {
        self.strain = match backlog {
            ..NEARLY_FULL => self.strain.saturating_sub(1),
            _ => (self.strain + WEIGHT).min(FULL_TURNS * WEIGHT),
        };
        let is_overloaded = self.strain == FULL_TURNS * WEIGHT || now < self.overloaded_until;
        self.is_due = is_overloaded && backlog >= LEVEL;
        if self.is_due {
            self.overloaded_until = now + CALM;
        }
    }

    /// Whose packets to drop among those just received.
    #[inline]
    pub fn choose(
        &mut self,
        now: Instant,
        parcels: &[Parcel],
    ) -> Option<ArrayVec<Stream, MAX_FLOODERS>> {
        if !std::mem::take(&mut self.is_due) || parcels.is_empty() {
            return None;
        }
        let (flooders, flood) = find_flooders(parcels);
        if flood < parcels.len() {
            self.protects_until = now + PROTECTION;
        }
        let sheds = flood > 0 && now < self.protects_until && self.shed < MAX_SHED;
        self.shed = (self.shed + 1) * usize::from(sheds);
        sheds.then_some(flooders)
    }
}

/// With the number of their packets. A few samples find most of them.
fn find_flooders(parcels: &[Parcel]) -> (ArrayVec<Stream, MAX_FLOODERS>, usize) {
    let (mut flooders, mut flood) = (ArrayVec::new(), 0);
    for sample in 0..MAX_FLOODERS {
        let place = sample * (parcels.len() - 1) / (MAX_FLOODERS - 1);
        let stream = parcels[place].label.stream();
        if !flooders.contains(&stream) {
            let count = parcels
                .iter()
                .filter(|it| it.label.stream() == stream)
                .count();
            if count >= BATCH / MAX_FLOODERS {
                flooders.push(stream);
                flood += count;
            }
        }
    }
    (flooders, flood)
}
