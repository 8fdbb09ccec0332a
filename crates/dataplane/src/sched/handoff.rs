//! A single-producer ring from each lane to each other lane.

use arrayvec::ArrayVec;
use rtrb::{Consumer, Producer, RingBuffer};

use super::WorkQueues;
use crate::BATCH;

/// Packets that can wait between two lanes.
const RING: usize = 2048;
/// With this many in a ring, its sender stops receiving. The rest of the ring is for packets that
/// the sender has by then, or has held while their peer migrated.
pub(crate) const CONGESTED: usize = RING / 2 - 2 * BATCH;

/// Returns each lane's ends of the rings.
pub(crate) fn mesh<T>(lanes: usize) -> Vec<(Outbox<T>, Inbox<T>)> {
    let ends = |_| {
        let outbox = Outbox {
            links: Vec::new(),
            used: 0,
            congested: 0,
        };
        (
            outbox,
            Inbox {
                rings: Vec::new(),
                first: 0,
            },
        )
    };
    let mut all: Vec<_> = (0..lanes).map(ends).collect();
    for (from, to) in (0..lanes).flat_map(|from| (0..lanes).map(move |to| (from, to))) {
        let (ring, end) = RingBuffer::new(if from == to { 0 } else { RING });
        all[from].0.links.push(Link {
            room: ring.slots(),
            ring,
            pending: ArrayVec::new(),
        });
        if from != to {
            all[to].1.rings.push((end, 0));
        }
    }
    all
}

struct Link<T> {
    ring: Producer<T>,
    /// The ring's free slots when it was last looked at. It has at least that many now.
    room: usize,
    /// These items enter the ring together, so that its cache lines change cores only once.
    pending: ArrayVec<T, BATCH>,
}

impl<T> Link<T> {
    fn commit(&mut self) {
        let chunk = self.ring.write_chunk_uninit(self.pending.len());
        let chunk = chunk.expect("`push` has seen the room");
        chunk.fill_from_iter(self.pending.drain(..));
        self.room = self.ring.slots();
    }
}

pub(crate) struct Outbox<T> {
    /// By lane.
    links: Vec<Link<T>>,
    /// A bit for each lane that has yet to be woken for new items.
    used: u32,
    congested: u32,
}

impl<T> Outbox<T> {
    /// Returns the item if that lane's ring is full.
    #[inline]
    pub fn push(&mut self, lane: usize, item: T) -> Result<(), T> {
        let link = &mut self.links[lane];
        if link.pending.len() == link.room.min(BATCH) {
            link.commit();
            if link.room == 0 {
                return Err(item);
            }
        }
        link.pending.push(item);
        self.used |= 1 << lane;
        Ok(())
    }

    #[inline]
    pub fn flush<B>(&mut self, threads: &WorkQueues<B>) {
        let mut lanes = self.used | self.congested;
        while lanes != 0 {
            let lane = lanes.trailing_zeros() as usize;
            lanes &= lanes - 1;
            let link = &mut self.links[lane];
            if self.used >> lane & 1 == 1 {
                link.commit();
                threads.waker(lane).wake();
            } else {
                link.room = link.ring.slots();
            }
            self.congested &= !(1 << lane);
            self.congested |= u32::from(RING - link.room >= CONGESTED) << lane;
        }
        self.used = 0;
    }

    pub(crate) fn is_congested(&self) -> bool {
        self.congested != 0
    }
}

pub(crate) struct Inbox<T> {
    /// Each ring with the number of its marked items.
    rings: Vec<(Consumer<T>, usize)>,
    /// The ring that is read first. It rotates, so that a flooded lane starves no other.
    first: usize,
}

impl<T> Inbox<T> {
    /// Returns how many items it took.
    #[inline]
    pub fn take(&mut self, most: usize, mut accept: impl FnMut(T)) -> usize {
        let mut room = most;
        for index in (self.first..self.rings.len()).chain(0..self.first) {
            let (ring, marked) = &mut self.rings[index];
            let count = ring.slots().min(room);
            if count == 0 {
                continue;
            }
            let chunk = ring.read_chunk(count).expect("the ring has that many");
            chunk.into_iter().for_each(&mut accept);
            *marked = marked.saturating_sub(count);
            room -= count;
            if room == 0 {
                self.first = (index + 1) % self.rings.len();
                break;
            }
        }
        most - room
    }

    pub fn is_empty(&self) -> bool {
        self.rings.iter().all(|(ring, _)| ring.is_empty())
    }

    /// Marks the items that are in the rings now, so that a grace period can wait for them.
    pub fn mark(&mut self) {
        for (ring, marked) in &mut self.rings {
            *marked = ring.slots();
        }
    }

    pub(crate) fn has_marked(&self) -> bool {
        self.rings.iter().any(|&(_, marked)| marked > 0)
    }
}
