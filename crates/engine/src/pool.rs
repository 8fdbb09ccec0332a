//! The frames of each arena, and where they are: free, lent to a ring, or held as a [`Frame`].
#![allow(unsafe_code)]

use std::ops::{Index, IndexMut};
use std::ptr::NonNull;

use crate::{ArenaId, Frame};

/// No UDP datagram is longer than such a frame. Pages that no packet reaches take no memory.
const KERNEL_FRAME_SIZE: usize = 1 << 16;
/// Eight batches. While all are in use, packets wait in the kernel's queues.
const KERNEL_FRAMES: usize = 8 * crate::BATCH;

/// Those of all arenas. The rest are lent to rings.
#[derive(Clone, Copy, Debug)]
pub struct FrameCounts {
    pub total: usize,
    pub free: usize,
    pub held: usize,
}

/// All the arenas of a lane.
pub struct Pools(Vec<Pool>);

impl Default for Pools {
    /// The kernel path's arena alone.
    fn default() -> Self {
        let mut pools = Self(Vec::new());
        pools.add_on_heap(KERNEL_FRAME_SIZE, KERNEL_FRAMES);
        pools
    }
}

impl Pools {
    pub fn add(&mut self, mut pool: Pool) -> ArenaId {
        assert_eq!(pool.held(), 0, "a frame would name another arena");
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

    /// How many frames are neither free nor lent.
    pub fn held(&self) -> usize {
        self.0.iter().map(Pool::held).sum()
    }

    pub(crate) fn count(&self) -> FrameCounts {
        FrameCounts {
            total: self.0.iter().map(|pool| pool.count).sum(),
            free: self.0.iter().map(|pool| pool.free.len()).sum(),
            held: self.held(),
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
    count: usize,
    /// Last in, first out: the frame that was used last is still in the cache.
    free: Vec<usize>,
    lent: usize,
    /// By frame, in debug builds: it catches a ring that returns what it does not have.
    is_lent: Vec<bool>,
    owner: Option<Box<dyn Send>>,
}

// SAFETY: the pool owns the free frames behind `base`, and `owner` is `Send`.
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
            count,
            free: (0..count).rev().map(|frame| frame * size).collect(),
            lent: 0,
            is_lent: vec![false; if cfg!(debug_assertions) { count } else { 0 }],
            owner: Some(owner),
        }
    }

    /// A free frame with `len` bytes of stale content after `headroom`, if there is one that large.
    #[inline]
    pub fn take(&mut self, headroom: usize, len: usize) -> Option<Frame> {
        if headroom + len > self.capacity() {
            return None;
        }
        let offset = self.free.pop()?;
        // SAFETY: a free frame has no other user.
        Some(unsafe { self.frame_at(offset, headroom, len) })
    }

    pub fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    /// The bytes that a frame can hold, headroom included.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity.into()
    }

    /// Lends a free frame to a fill ring, and returns its address.
    #[inline]
    pub fn lend_free(&mut self) -> Option<usize> {
        let offset = self.free.pop()?;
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
        // SAFETY: the chunk lies within the arena, which `drop` keeps while a frame is held.
        unsafe { Frame::new(self.arena, self.base.add(offset), self.capacity, start, len) }
    }

    #[inline]
    fn offset_of(&self, frame: &Frame) -> usize {
        let offset = frame.chunk_address().wrapping_sub(self.base.addr().get());
        assert!(offset < self.size * self.count, "a frame of another pool");
        offset
    }

    #[inline]
    fn note_lent(&mut self, address: usize, is_lent: bool) {
        self.lent = if is_lent {
            self.lent + 1
        } else {
            self.lent - 1
        };
        if cfg!(debug_assertions) {
            let was_lent = std::mem::replace(&mut self.is_lent[address / self.size], is_lent);
            assert_ne!(was_lent, is_lent, "frame {address:#x} is in two places");
        }
    }

    fn held(&self) -> usize {
        self.count - self.free.len() - self.lent
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // A frame that is still held somewhere must never dangle.
        if self.held() > 0 {
            std::mem::forget(self.owner.take());
        }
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
        assert_eq!(pools.held(), 1);

        let (address, len) = pools[arena].lend(first);
        assert_eq!((address, len, filled, pools.held()), (256, 5, 2048, 0));
        // SAFETY: both frames were lent above, and each comes back once.
        let back = unsafe {
            pools[arena].completed(filled + 300);
            pools[arena].received(address, len)
        };
        assert_eq!(&back[..], b"hello");
        assert_eq!(pools[arena].lend_free(), Some(2048));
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
