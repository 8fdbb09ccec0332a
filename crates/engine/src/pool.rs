//! A lane's frames of each arena, and where they are: free, lent to a ring, or held as a [`Frame`].
#![allow(unsafe_code)]

use std::ops::{Index, IndexMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::arena::Arena;
use crate::{ArenaId, BATCH, Frame};

/// No UDP datagram is longer than such a frame. Pages that no packet reaches take no memory.
const KERNEL_FRAME_SIZE: usize = 1 << 16;
/// Eight batches for each lane. While all are in use, packets wait in the kernel's queues.
const KERNEL_FRAMES: usize = 8 * BATCH;
/// The most free frames of an arena that one of several lanes keeps to itself. One that sends as
/// much as it receives then never needs the depot.
pub(crate) const STOCK: usize = 4 * BATCH;

/// Those of all arenas. The rest are held.
#[derive(Clone, Copy, Debug, Default)]
pub struct FrameCounts {
    pub total: usize,
    in_depots: usize,
    in_stock: usize,
    /// For one lane alone, this may have wrapped below zero.
    lent: usize,
}

impl FrameCounts {
    /// Adds those of another lane.
    pub fn merge(self, other: Self) -> Self {
        Self {
            in_stock: self.in_stock + other.in_stock,
            lent: self.lent.wrapping_add(other.lent),
            ..other
        }
    }

    /// Lanes count one after the other, and may count a frame twice that passes between them.
    pub fn free(self) -> usize {
        (self.in_depots + self.in_stock).min(self.total.saturating_sub(self.lent))
    }

    pub fn held(self) -> usize {
        self.total.saturating_sub(self.free() + self.lent)
    }
}

/// A lane's share of all arenas.
pub struct Pools(Vec<Pool>);

impl Default for Pools {
    fn default() -> Self {
        Self::for_lanes(1)
    }
}

impl Pools {
    /// The kernel path's arena alone. [`Self::split`] shares it, and those that are added.
    pub fn for_lanes(lanes: usize) -> Self {
        let mut pools = Self(Vec::new());
        pools.add_on_heap(KERNEL_FRAME_SIZE, lanes * KERNEL_FRAMES);
        pools
    }

    /// One for each lane. A frame may go back to any of them.
    pub fn split(mut self, lanes: usize) -> Vec<Self> {
        if lanes > 1 {
            self.0.iter_mut().for_each(|pool| pool.stock = STOCK);
            self.send_spares_home();
        }
        let sibling = |_| Self(self.0.iter().map(Pool::sibling).collect());
        let mut all: Vec<_> = (1..lanes).map(sibling).collect();
        all.insert(0, self);
        all
    }

    pub fn add(&mut self, mut pool: Pool) -> ArenaId {
        let accounted = pool.free.len() + pool.lent;
        assert_eq!(
            accounted, pool.shared.count,
            "a frame would name another arena"
        );
        let arena = ArenaId(u8::try_from(self.0.len()).expect("fewer than 256 arenas"));
        pool.arena = arena;
        self.0.push(pool);
        arena
    }

    /// Adds an arena in ordinary memory, aligned as a UMEM is.
    pub fn add_on_heap(&mut self, size: usize, count: usize) -> ArenaId {
        let mut memory = vec![0u8; size * (count + 1)];
        let start = memory.as_mut_ptr();
        let base = start.wrapping_add(start.addr().wrapping_neg() % size);
        let base = NonNull::new(base).expect("an allocation is not null");
        // SAFETY: aligning skips less than the one spare frame, and the pool now owns the vector.
        self.add(unsafe { Pool::new(base, size, count, Box::new(memory)) })
    }

    #[inline]
    pub fn put(&mut self, frame: Frame) {
        let pool = &mut self[frame.arena()];
        let offset = pool.offset_of(&frame);
        pool.free.push(offset);
    }

    /// Leaves what exceeds the lane's stock to the others.
    #[inline]
    pub(crate) fn send_spares_home(&mut self) {
        for pool in &mut self.0 {
            while pool.free.len() > pool.stock {
                pool.deposit();
            }
        }
    }

    pub fn count(&self) -> FrameCounts {
        let sum = |count: fn(&Pool) -> usize| self.0.iter().map(count).fold(0, usize::wrapping_add);
        FrameCounts {
            total: sum(|pool| pool.shared.count),
            in_depots: sum(|pool| pool.shared.in_depot()),
            in_stock: sum(|pool| pool.free.len()),
            lent: sum(|pool| pool.lent),
        }
    }
}

impl Index<ArenaId> for Pools {
    type Output = Pool;

    #[inline]
    fn index(&self, arena: ArenaId) -> &Pool {
        &self.0[usize::from(arena.0)]
    }
}

impl IndexMut<ArenaId> for Pools {
    #[inline]
    fn index_mut(&mut self, arena: ArenaId) -> &mut Pool {
        &mut self.0[usize::from(arena.0)]
    }
}

/// The frames of one arena. An *address* is an offset from the arena's start, as AF_XDP has it.
pub struct Pool {
    arena: ArenaId,
    base: NonNull<u8>,
    size: usize,
    capacity: u16,
    bytes: usize,
    /// Last in, first out: the frame that was used last is still in the cache.
    free: Vec<usize>,
    stock: usize,
    /// It wraps below zero for a lane whose queues another pool has filled.
    lent: usize,
    shared: Arc<Arena>,
}

// SAFETY: the pool owns its free frames behind `base`, which `shared` keeps valid.
unsafe impl Send for Pool {}

impl Pool {
    /// An arena of `count` frames of `size` bytes, a power of two.
    ///
    /// # Safety
    ///
    /// `base` points to `size * count` initialised bytes, valid while `owner` lives. Nothing else
    /// uses them, except for a ring while a frame is lent to it.
    pub unsafe fn new(base: NonNull<u8>, size: usize, count: usize, owner: Box<dyn Send>) -> Self {
        assert!(size.is_power_of_two());
        Self {
            arena: ArenaId::KERNEL,
            base,
            size,
            capacity: u16::try_from(size).unwrap_or(u16::MAX),
            bytes: size * count,
            free: (0..count).rev().map(|frame| frame * size).collect(),
            stock: count,
            lent: 0,
            shared: Arc::new(Arena::new(base, count, owner)),
        }
    }

    fn sibling(&self) -> Self {
        Self {
            base: self.shared.base,
            free: Vec::with_capacity(self.shared.count),
            lent: 0,
            shared: Arc::clone(&self.shared),
            ..*self
        }
    }

    /// A free frame with `len` bytes of stale content after `headroom`, if there is one that large.
    #[inline]
    pub fn take(&mut self, headroom: usize, len: usize) -> Option<Frame> {
        if headroom + len > self.capacity() {
            return None;
        }
        let offset = self.pop_free()?;
        // SAFETY: a free frame has no other user.
        Some(unsafe { self.frame_at(offset, headroom, len) })
    }

    pub fn has_free(&self) -> bool {
        !self.free.is_empty() || !self.shared.depot.is_empty()
    }

    /// The bytes that a frame can hold, headroom included.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity.into()
    }

    /// Lends a free frame to a fill ring, and returns its address.
    #[inline]
    pub fn lend_free(&mut self) -> Option<usize> {
        let offset = self.pop_free()?;
        self.note_lent(offset, true);
        Some(offset)
    }

    /// Lends a frame to a transmit ring, and returns the address and length of its packet.
    #[inline]
    pub fn lend(&mut self, frame: Frame) -> (usize, usize) {
        let offset = self.offset_of(&frame);
        self.note_lent(offset, true);
        (offset + frame.headroom(), frame.len())
    }

    /// Takes back a frame that now holds a packet.
    ///
    /// # Safety
    ///
    /// `address` lies in a frame that this pool lent, and that the ring has returned just once.
    #[inline]
    pub unsafe fn received(&mut self, address: usize, len: usize) -> Frame {
        self.note_lent(address, false);
        let start = address & (self.size - 1);
        // SAFETY: the ring was the frame's only user.
        unsafe { self.frame_at(address - start, start, len) }
    }

    /// Takes back a frame that has been sent.
    ///
    /// # Safety
    ///
    /// As for [`Self::received`].
    #[inline]
    pub unsafe fn completed(&mut self, address: usize) {
        self.note_lent(address, false);
        self.free.push(address & !(self.size - 1));
    }

    /// # Safety
    ///
    /// `offset` is the start of a frame of this pool that has no other user.
    #[inline]
    unsafe fn frame_at(&self, offset: usize, start: usize, len: usize) -> Frame {
        // SAFETY: the chunk lies within the arena, which is kept while a frame is held.
        unsafe { Frame::new(self.arena, self.base.add(offset), self.capacity, start, len) }
    }

    #[inline]
    fn offset_of(&self, frame: &Frame) -> usize {
        let offset = frame.chunk_address().wrapping_sub(self.base.addr().get());
        assert!(offset < self.bytes, "a frame of another pool");
        offset
    }

    #[inline]
    fn note_lent(&mut self, address: usize, is_lent: bool) {
        self.lent = self.lent.wrapping_add_signed(if is_lent { 1 } else { -1 });
        if cfg!(debug_assertions) {
            let was_lent =
                self.shared.is_lent[address / self.size].swap(is_lent, Ordering::Relaxed);
            assert_ne!(was_lent, is_lent, "frame {address:#x} is in two places");
        }
    }

    #[inline]
    fn pop_free(&mut self) -> Option<usize> {
        if self.free.is_empty() {
            self.withdraw();
        }
        self.free.pop()
    }

    #[cold]
    fn withdraw(&mut self) {
        let numbers = self.shared.depot.pop().into_iter().flatten();
        (self.free).extend(numbers.map(|number| number as usize * self.size));
    }

    #[cold]
    fn deposit(&mut self) {
        let kept = self.free.len() - BATCH;
        let number = |place| (self.free[kept + place] >> self.size.ilog2()) as u32;
        let pushed = self.shared.depot.push(std::array::from_fn(number));
        pushed.expect("the depot has room for all frames");
        self.free.truncate(kept);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let settled = self.lent.wrapping_add(self.free.len());
        self.shared.settled.fetch_add(settled, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_in_one_place_at_a_time() {
        let mut pools = Pools::default();
        let arena = pools.add_on_heap(2048, 2);
        let mut first = pools[arena].take(256, 5).unwrap();
        first.copy_from_slice(b"hello");
        let filled = pools[arena].lend_free().unwrap();
        assert!(pools[arena].take(0, 0).is_none());
        assert_eq!(pools.count().held(), 1);

        let (address, len) = pools[arena].lend(first);
        assert_eq!(
            (address, len, filled, pools.count().held()),
            (256, 5, 2048, 0)
        );
        // SAFETY: both frames were lent above, and each comes back once.
        let back = unsafe {
            pools[arena].completed(filled + 300);
            pools[arena].received(address, len)
        };
        assert_eq!(&back[..], b"hello");
        assert_eq!(pools[arena].lend_free(), Some(2048));
    }

    #[test]
    fn a_lane_that_only_receives_gets_the_frames_of_one_that_only_sends() {
        let mut pools = Pools::for_lanes(2);
        let arena = pools.add_on_heap(2048, 1000);
        let Ok([mut receiver, mut sender]) = <[_; 2]>::try_from(pools.split(2)) else {
            panic!("not two");
        };
        for _ in 0..10 {
            let frames: Vec<_> = std::iter::from_fn(|| receiver[arena].take(0, 0)).collect();
            let mut addresses: Vec<_> = frames.iter().map(Frame::chunk_address).collect();
            addresses.sort();
            addresses.dedup();
            assert!(addresses.len() == frames.len() && frames.len() >= 1000 - STOCK);
            assert_eq!(receiver.count().merge(sender.count()).held(), frames.len());
            frames.into_iter().for_each(|frame| sender.put(frame));
            sender.send_spares_home();
        }
    }

    #[test]
    fn a_packet_never_leaves_its_frame() {
        let mut pools = Pools::default();
        let arena = pools.add_on_heap(2048, 1);
        assert!(pools[arena].take(256, 1793).is_none());
        let mut frame = pools[arena].take(256, 100).unwrap();
        frame.truncate(5000);
        assert_eq!(
            (frame.headroom(), frame.len(), frame.tailroom()),
            (256, 100, 1692)
        );
        frame.skip(5000);
        assert_eq!(
            (frame.headroom(), frame.len(), frame.tailroom()),
            (356, 0, 1692)
        );
    }

    #[test]
    #[cfg(debug_assertions)]
    #[should_panic(expected = "in two places")]
    fn a_frame_that_comes_back_twice_is_noticed() {
        let pool = &mut Pools::default()[ArenaId::KERNEL];
        let [address, _] = [(); 2].map(|()| pool.lend_free().unwrap());
        pool.note_lent(address, false);
        pool.note_lent(address + 256, false);
    }

    #[test]
    #[should_panic(expected = "another pool")]
    fn a_foreign_frame_is_refused() {
        let frame = Pools::default()[ArenaId::KERNEL].take(0, 0).unwrap();
        Pools::default().put(frame);
    }
}
