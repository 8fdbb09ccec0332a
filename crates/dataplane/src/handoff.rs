//! Rings from each lane to each other one.

use arrayvec::ArrayVec;
use rtrb::{Consumer, Producer, RingBuffer};

use crate::BATCH;
use crate::boards::Boards;

/// Packets that can wait between two lanes.
const RING: usize = 2048;
/// With this many in a ring, its sender stops receiving. The rest of the ring is for packets that
/// the sender has by then, or has held back while their peer moved.
pub(crate) const CONGESTED: usize = RING / 2 - 2 * BATCH;

/// The two ends for each lane.
pub(crate) fn mesh<T>(lanes: usize) -> Vec<(Outbox<T>, Inbox<T>)> {
    let mut all: Vec<_> = (0..lanes).map(|_| Default::default()).collect();
    for (from, to) in (0..lanes).flat_map(|from| (0..lanes).map(move |to| (from, to))) {
        let (ring, end) = RingBuffer::new(if from == to { 0 } else { RING });
        let (outbox, _): &mut (Outbox<T>, Inbox<T>) = &mut all[from];
        outbox.ways.push(Way {
            room: ring.slots(),
            ring,
            gathered: ArrayVec::new(),
        });
        if from != to {
            all[to].1.rings.push((end, 0));
        }
    }
    all
}

struct Way<T> {
    ring: Producer<T>,
    /// The ring had at least so much when it was last looked at.
    room: usize,
    /// They enter the ring together, so that its cache lines change cores once.
    gathered: ArrayVec<T, BATCH>,
}

impl<T> Way<T> {
    fn commit(&mut self) {
        let chunk = self.ring.write_chunk_uninit(self.gathered.len());
        let chunk = chunk.expect("`push` has seen the room");
        chunk.fill_from_iter(self.gathered.drain(..));
        self.room = self.ring.slots();
    }
}

pub(crate) struct Outbox<T> {
    /// By lane.
    ways: Vec<Way<T>>,
    /// A bit for each lane that has yet to be told of packets.
    used: u32,
    congested: u32,
}

impl<T> Default for Outbox<T> {
    fn default() -> Self {
        let (ways, used, congested) = Default::default();
        Self {
            ways,
            used,
            congested,
        }
    }
}

impl<T> Outbox<T> {
    /// Returns the item if that lane's ring is full.
    #[inline]
    pub fn push(&mut self, lane: usize, item: T) -> Result<(), T> {
        let way = &mut self.ways[lane];
        if way.gathered.len() == way.room.min(BATCH) {
            way.commit();
            if way.room == 0 {
                return Err(item);
            }
        }
        way.gathered.push(item);
        self.used |= 1 << lane;
        Ok(())
    }

    #[inline]
    pub fn flush<B>(&mut self, boards: &Boards<B>) {
        let mut lanes = self.used | self.congested;
        while lanes != 0 {
            let lane = lanes.trailing_zeros() as usize;
            lanes &= lanes - 1;
            let way = &mut self.ways[lane];
            if self.used >> lane & 1 == 1 {
                way.commit();
                boards.doorbell(lane).ring();
            } else {
                way.room = way.ring.slots();
            }
            self.congested &= !(1 << lane);
            self.congested |= u32::from(RING - way.room >= CONGESTED) << lane;
        }
        self.used = 0;
    }

    pub(crate) fn is_congested(&self) -> bool {
        self.congested != 0
    }
}

pub(crate) struct Inbox<T> {
    /// Each with how many of its items are marked.
    rings: Vec<(Consumer<T>, usize)>,
    /// Takes turns, so that a flooded lane starves no other.
    first: usize,
}

impl<T> Default for Inbox<T> {
    fn default() -> Self {
        let (rings, first) = Default::default();
        Self { rings, first }
    }
}

impl<T> Inbox<T> {
    /// Returns how many it took.
    #[inline]
    pub fn take(&mut self, most: usize, mut accept: impl FnMut(T)) -> usize {
        let mut room = most;
        for place in (self.first..self.rings.len()).chain(0..self.first) {
            let (ring, marked) = &mut self.rings[place];
            let count = ring.slots().min(room);
            if count == 0 {
                continue;
            }
            let chunk = ring.read_chunk(count).expect("the ring has so many");
            chunk.into_iter().for_each(&mut accept);
            *marked = marked.saturating_sub(count);
            room -= count;
            if room == 0 {
                self.first = (place + 1) % self.rings.len();
                break;
            }
        }
        most - room
    }

    pub fn is_empty(&self) -> bool {
        self.rings.iter().all(|(ring, _)| ring.is_empty())
    }

    /// Marks the items that wait now.
    pub fn mark(&mut self) {
        for (ring, marked) in &mut self.rings {
            *marked = ring.slots();
        }
    }

    pub(crate) fn has_marked(&self) -> bool {
        self.rings.iter().any(|&(_, marked)| marked > 0)
    }
}
