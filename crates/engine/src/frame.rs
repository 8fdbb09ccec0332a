//! The handle to one packet buffer.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

/// Names the memory that a frame lies in: a UMEM, or the kernel path's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArenaId(pub(crate) u8);

impl ArenaId {
    /// Buffers for the kernel path, large enough for any datagram.
    pub const KERNEL: Self = Self(0);
}

/// Sole ownership of one buffer. It reads as the packet in it, which can grow at both ends.
///
/// A frame must go back to its pool; one that is dropped is lost.
#[must_use]
pub struct Frame {
    chunk: NonNull<u8>,
    // Invariant: start <= end <= capacity.
    start: u16,
    end: u16,
    capacity: u16,
    arena: ArenaId,
}

// SAFETY: a frame is the only way to its chunk, like a `Box<[u8]>`.
unsafe impl Send for Frame {}

impl Frame {
    /// A frame with a packet of `len` bytes at `start`, or as much of that as fits.
    ///
    /// # Safety
    ///
    /// `chunk` points to `capacity` initialised bytes that nothing else reads, writes or frees
    /// while the frame exists.
    #[inline]
    pub(crate) unsafe fn new(
        arena: ArenaId,
        chunk: NonNull<u8>,
        capacity: u16,
        start: usize,
        len: usize,
    ) -> Self {
        let clamped = |offset: usize| offset.min(capacity.into()) as u16;
        Self {
            chunk,
            start: clamped(start),
            end: clamped(start.saturating_add(len)),
            capacity,
            arena,
        }
    }

    #[inline]
    pub(crate) fn chunk_address(&self) -> usize {
        self.chunk.addr().get()
    }

    #[inline]
    pub fn arena(&self) -> ArenaId {
        self.arena
    }

    #[inline]
    pub fn headroom(&self) -> usize {
        self.start.into()
    }

    #[inline]
    pub fn tailroom(&self) -> usize {
        (self.capacity - self.end).into()
    }

    /// Panics without that much headroom.
    #[inline]
    pub fn grow_front(&mut self, by: usize) {
        assert!(by <= self.headroom());
        self.start -= by as u16;
    }

    /// Panics without that much tailroom.
    #[inline]
    pub fn grow_back(&mut self, by: usize) {
        assert!(by <= self.tailroom());
        self.end += by as u16;
    }

    /// Leaves out the first `len` bytes, or all if there are fewer.
    #[inline]
    pub fn skip(&mut self, len: usize) {
        self.start += len.min(self.len()) as u16;
    }

    /// Leaves out all beyond the first `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.end = self.start + len.min(self.len()) as u16;
    }

    /// Starts to fetch the two cache lines that hold the headers.
    #[inline]
    pub fn prefetch_headers(&self) {
        #[cfg(target_arch = "x86_64")]
        for offset in [0, 64] {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: a prefetch is a hint, and faults on no address.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(self.as_ptr().wrapping_add(offset).cast()) }
        }
    }

    #[inline]
    fn packet(&self) -> NonNull<[u8]> {
        // SAFETY: start <= capacity, so this stays within the chunk.
        let start = unsafe { self.chunk.add(self.start.into()) };
        NonNull::slice_from_raw_parts(start, (self.end - self.start).into())
    }
}

impl Deref for Frame {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the packet lies within the chunk, which this frame owns.
        unsafe { self.packet().as_ref() }
    }
}

impl DerefMut for Frame {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the packet lies within the chunk, which this frame owns, and `self` is unique.
        unsafe { self.packet().as_mut() }
    }
}
