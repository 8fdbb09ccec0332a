//! A lane's frames of each UMEM, and where they are: free, lent to a ring, or held as a [`Frame`].
#![allow(unsafe_code)]

mod jumbo;
#[cfg(test)]
mod tests;

use std::ops::{Index, IndexMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::geometry::JUMBO_FRAME_SIZE;
use super::umem::Umem;
use crate::{BATCH, Frame, UmemId};
pub(crate) use jumbo::JUMBO_CACHE_LIMIT;
use jumbo::Jumbo;

/// No UDP datagram is longer than such a frame. Pages that no packet reaches take no memory.
const KERNEL_FRAME_SIZE: usize = 1 << 16;
/// Eight batches for each lane. While all are in use, packets wait in the kernel's queues.
const KERNEL_FRAMES: usize = 8 * BATCH;
/// The most free frames of a UMEM that one of several lanes caches. A lane that sends as much as it
/// receives then never needs the shared pool.
pub(crate) const CACHE_LIMIT: usize = 4 * BATCH;

/// Where the frames of all UMEMs are. A frame that is neither free nor lent is held by a lane.
#[derive(Clone, Copy, Debug, Default)]
pub struct FrameCounts {
    pub total: usize,
    shared_free: usize,
    cached: usize,
    /// For one lane alone, this may have wrapped below zero.
    lent: usize,
}

impl FrameCounts {
    /// Adds the counts of another lane.
    pub fn merge(self, other: Self) -> Self {
        Self {
            cached: self.cached + other.cached,
            lent: self.lent.wrapping_add(other.lent),
            ..other
        }
    }

    /// Lanes count one after the other, and may count a frame twice that passes between them.
    pub fn free(self) -> usize {
        (self.shared_free + self.cached).min(self.total.saturating_sub(self.lent))
    }

    pub fn held(self) -> usize {
        self.total.saturating_sub(self.free() + self.lent)
    }
}

/// A lane's share of all UMEMs.
pub struct Pools(Vec<Pool>);

impl Default for Pools {
    fn default() -> Self {
        Self::for_lanes(1)
    }
}

impl Pools {
    /// The address space that [`Self::for_lanes`] takes for each lane.
    pub const LANE_BYTES: usize = KERNEL_FRAME_SIZE * KERNEL_FRAMES;

    /// Makes pools with only the kernel path's frames. Add the UMEMs, and then [`Self::split`].
    pub fn for_lanes(lanes: usize) -> Self {
        let mut pools = Self(Vec::new());
        pools.add_on_heap(KERNEL_FRAME_SIZE, lanes * KERNEL_FRAMES);
        pools
    }

    /// Returns pools for each lane. A frame may go back to the pools of any lane.
    pub fn split(mut self, lanes: usize) -> Vec<Self> {
        if lanes > 1 {
            self.0
                .iter_mut()
                .for_each(|pool| pool.limit_cache(CACHE_LIMIT));
        }
        let sibling = |_| Self(self.0.iter().map(Pool::sibling).collect());
        let mut all: Vec<_> = (1..lanes).map(sibling).collect();
        all.insert(0, self);
        all
    }

    pub fn add(&mut self, mut pool: Pool) -> UmemId {
        let accounted = pool.free.len() + pool.lent;
        assert_eq!(
            accounted, pool.shared.count,
            "a frame would name another umem"
        );
        let umem = UmemId(u8::try_from(self.0.len()).expect("fewer than 256 umems"));
        pool.umem = umem;
        (pool.jumbo.iter_mut()).for_each(|jumbo| jumbo.pool.umem = umem);
        self.0.push(pool);
        umem
    }

    /// Adds a UMEM in ordinary memory, aligned as a UMEM is.
    pub fn add_on_heap(&mut self, size: usize, count: usize) -> UmemId {
        self.add_with_jumbo_frames(size, count, 0)
    }

    /// As [`Self::add_on_heap`], with `jumbo` jumbo frames besides.
    pub fn add_with_jumbo_frames(&mut self, size: usize, count: usize, jumbo: usize) -> UmemId {
        let mut memory = vec![0u8; size * (count + 1) + JUMBO_FRAME_SIZE * jumbo];
        let start = memory.as_mut_ptr();
        let base = start.wrapping_add(start.addr().wrapping_neg() % size);
        let base = NonNull::new(base).expect("an allocation is not null");
        // SAFETY: aligning skips less than the one spare frame, and the pool now owns the vector.
        self.add(unsafe { Pool::new(base, size, count, jumbo, Box::new(memory)) })
    }

    #[inline]
    pub fn put(&mut self, frame: Frame) {
        self[frame.umem()].put(frame);
    }

    /// Returns the frames beyond the lane's cache limit to the shared pool.
    #[inline]
    pub(crate) fn release_surplus(&mut self) {
        self.0.iter_mut().for_each(Pool::release_surplus);
    }

    pub fn count(&self) -> FrameCounts {
        let jumbo = self.0.iter().flat_map(|pool| &pool.jumbo);
        let all = self.0.iter().chain(jumbo.map(|it| &it.pool));
        let sum = |count: fn(&Pool) -> usize| all.clone().map(count).fold(0, usize::wrapping_add);
        FrameCounts {
            total: sum(|pool| pool.shared.count),
            shared_free: sum(|pool| pool.shared.shared_free_count()),
            cached: sum(|pool| pool.free.len()),
            lent: sum(|pool| pool.lent),
        }
    }
}

impl Index<UmemId> for Pools {
    type Output = Pool;

    #[inline]
    fn index(&self, umem: UmemId) -> &Pool {
        &self.0[usize::from(umem.0)]
    }
}

impl IndexMut<UmemId> for Pools {
    #[inline]
    fn index_mut(&mut self, umem: UmemId) -> &mut Pool {
        &mut self.0[usize::from(umem.0)]
    }
}

/// The frames of one UMEM. An *address* is an offset from the UMEM's start, as AF_XDP has it.
pub struct Pool {
    umem: UmemId,
    base: NonNull<u8>,
    size: usize,
    capacity: u16,
    bytes: usize,
    /// Last in, first out: the frame that was used last is still in the cache.
    free: Vec<usize>,
    cache_limit: usize,
    /// The frames in rings. The count wraps below zero if another pool has filled this lane's queues.
    lent: usize,
    shared: Arc<Umem>,
    jumbo: Option<Box<Jumbo>>,
}

// SAFETY: the pool owns its free frames behind `base`, which `shared` keeps valid.
unsafe impl Send for Pool {}

impl Pool {
    /// A UMEM of `count` frames of `size` bytes, a power of two, and then `jumbo` jumbo frames.
    ///
    /// # Safety
    ///
    /// `base` points to that many initialised bytes, valid while `owner` lives. Nothing else
    /// uses them, except for a ring while a frame is lent to it.
    pub unsafe fn new(
        base: NonNull<u8>,
        size: usize,
        count: usize,
        jumbo: usize,
        owner: Box<dyn Send>,
    ) -> Self {
        assert!(size.is_power_of_two());
        // SAFETY: the caller vouches for the memory of both kinds of frame.
        unsafe {
            let mut pool = Self::of_any_size(base, size, count, owner);
            pool.jumbo = (jumbo > 0).then(|| Jumbo::behind(&pool, jumbo));
            pool
        }
    }

    /// # Safety
    ///
    /// As for [`Self::new`]. Only frames whose size is a power of two may be given to
    /// [`Self::received`] and [`Self::completed`].
    unsafe fn of_any_size(
        base: NonNull<u8>,
        size: usize,
        count: usize,
        owner: Box<dyn Send>,
    ) -> Self {
        Self {
            umem: UmemId::KERNEL,
            base,
            size,
            capacity: u16::try_from(size).unwrap_or(u16::MAX),
            bytes: size * count,
            free: (0..count).rev().map(|frame| frame * size).collect(),
            cache_limit: count,
            lent: 0,
            shared: Arc::new(Umem::new(base, count, owner)),
            jumbo: None,
        }
    }

    fn sibling(&self) -> Self {
        Self {
            base: self.shared.base,
            free: Vec::with_capacity(self.shared.count),
            lent: 0,
            shared: Arc::clone(&self.shared),
            jumbo: self.jumbo.as_ref().map(|it| Jumbo::new(it.pool.sibling())),
            ..*self
        }
    }

    fn limit_cache(&mut self, cache_limit: usize) {
        self.cache_limit = cache_limit;
        self.release_surplus();
        (self.jumbo.iter_mut()).for_each(|jumbo| jumbo.pool.limit_cache(JUMBO_CACHE_LIMIT));
    }

    #[inline]
    fn release_surplus(&mut self) {
        while self.free.len() > self.cache_limit {
            self.flush_cache();
        }
    }

    #[inline]
    pub fn put(&mut self, frame: Frame) {
        match frame.chunk_address().wrapping_sub(self.base.addr().get()) {
            offset if offset < self.bytes => self.free.push(offset),
            _ => self.put_jumbo(frame),
        }
    }

    /// A free frame with `len` bytes of stale content after `headroom`, if there is one that large.
    #[inline]
    pub fn take(&mut self, headroom: usize, len: usize) -> Option<Frame> {
        if headroom + len > self.capacity() {
            return self.take_jumbo(headroom, len);
        }
        let offset = self.pop_free()?;
        // SAFETY: a free frame has no other user.
        Some(unsafe { self.frame_at(offset, headroom, len) })
    }

    pub fn has_free(&self) -> bool {
        !self.free.is_empty() || !self.shared.shared_free.is_empty()
    }

    /// The bytes that an ordinary frame can hold, headroom included.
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

    /// Lends an ordinary frame to a transmit ring, and returns the address and length of its packet.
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

    /// Takes back a frame that has been sent, or a fragment of one. Returns whether the frame is free.
    ///
    /// # Safety
    ///
    /// As for [`Self::received`].
    #[inline]
    pub unsafe fn completed(&mut self, address: usize) -> bool {
        if address >= self.bytes {
            return self.complete_fragment(address);
        }
        self.note_lent(address, false);
        self.free.push(address & !(self.size - 1));
        true
    }

    /// # Safety
    ///
    /// `offset` is the start of a frame of this pool that has no other user.
    #[inline]
    unsafe fn frame_at(&self, offset: usize, start: usize, len: usize) -> Frame {
        // SAFETY: the chunk lies within the UMEM, which is kept while a frame is held.
        unsafe { Frame::new(self.umem, self.base.add(offset), self.capacity, start, len) }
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
            self.refill_cache();
        }
        self.free.pop()
    }

    #[cold]
    fn refill_cache(&mut self) {
        let numbers = self.shared.shared_free.pop().into_iter().flatten();
        (self.free).extend(numbers.map(|number| (number as usize) << self.size.trailing_zeros()));
    }

    #[cold]
    fn flush_cache(&mut self) {
        let kept = self.free.len() - BATCH;
        let number = |index| (self.free[kept + index] >> self.size.trailing_zeros()) as u32;
        let pushed = self.shared.shared_free.push(std::array::from_fn(number));
        pushed.expect("the shared pool has room for all frames");
        self.free.truncate(kept);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let accounted = self.lent.wrapping_add(self.free.len());
        self.shared
            .accounted
            .fetch_add(accounted, Ordering::Relaxed);
    }
}
