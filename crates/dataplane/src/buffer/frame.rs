//! The handle to one packet buffer.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::geometry::JUMBO_FRAME_SIZE;
use super::{CACHE_LINE, prefetch};

/// Names the UMEM that a frame lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UmemId(pub(crate) u8);

impl UmemId {
    /// The kernel path's buffers. They are on the heap, and large enough for any datagram.
    pub const KERNEL: Self = Self(0);
}

/// Sole ownership of one buffer. It reads as the packet in it, which can grow at both ends.
///
/// A frame must go back to its pool; one that is dropped is lost.
#[must_use]
pub struct Frame {
    packet: NonNull<u8>,
    /// Length, headroom, capacity and UMEM, 16 bits each. A frame of two words travels in registers,
    /// whereas copying fields that were just written one by one would stall the core.
    // Invariant: headroom + length <= capacity, and `packet` is `headroom` bytes into the chunk.
    layout: u64,
}

const LEN: u64 = 1;
const HEADROOM: u64 = 1 << 16;
const CAPACITY: u64 = 1 << 32;
const UMEM: u64 = 1 << 48;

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
        umem: UmemId,
        chunk: NonNull<u8>,
        capacity: u16,
        start: usize,
        len: usize,
    ) -> Self {
        let start = start.min(capacity.into());
        let len = len.min(usize::from(capacity) - start);
        let place = start as u64 * HEADROOM + len as u64 * LEN;
        Self {
            // SAFETY: start <= capacity, so this stays within the chunk.
            packet: unsafe { chunk.add(start) },
            layout: place + u64::from(capacity) * CAPACITY + u64::from(umem.0) * UMEM,
        }
    }

    #[inline(always)]
    fn field(&self, unit: u64) -> usize {
        usize::from((self.layout / unit) as u16)
    }

    #[inline(always)]
    pub(crate) fn chunk_address(&self) -> usize {
        self.packet.addr().get() - self.headroom()
    }

    #[inline(always)]
    pub fn umem(&self) -> UmemId {
        UmemId(self.field(UMEM) as u8)
    }

    /// Whether a transmit ring must take it [in fragments](crate::Pool::lend_fragments).
    #[inline(always)]
    pub fn is_jumbo(&self) -> bool {
        self.field(CAPACITY) == JUMBO_FRAME_SIZE
    }

    #[inline(always)]
    pub fn headroom(&self) -> usize {
        self.field(HEADROOM)
    }

    #[inline(always)]
    pub fn tailroom(&self) -> usize {
        self.field(CAPACITY) - self.headroom() - self.len()
    }

    /// Panics without that much headroom.
    #[inline(always)]
    pub(crate) fn grow_front(&mut self, by: usize) {
        assert!(by <= self.headroom());
        // SAFETY: the chunk has that headroom.
        self.packet = unsafe { self.packet.sub(by) };
        self.layout -= by as u64 * (HEADROOM - LEN);
    }

    /// Panics without that much tailroom.
    #[inline(always)]
    pub fn grow_back(&mut self, by: usize) {
        assert!(by <= self.tailroom());
        self.layout += by as u64 * LEN;
    }

    /// Removes the first `len` bytes, or all if there are fewer.
    #[inline(always)]
    pub fn skip(&mut self, len: usize) {
        let by = len.min(self.len());
        // SAFETY: the packet has that many bytes.
        self.packet = unsafe { self.packet.add(by) };
        self.layout += by as u64 * (HEADROOM - LEN);
    }

    /// Removes all beyond the first `len` bytes.
    #[inline(always)]
    pub fn truncate(&mut self, len: usize) {
        self.layout -= self.len().saturating_sub(len) as u64 * LEN;
    }

    /// Moves the packet's end. Returns false, and does nothing, if the frame is too short.
    #[inline(always)]
    #[must_use]
    pub(crate) fn resize(&mut self, len: usize) -> bool {
        let fits = len <= self.field(CAPACITY) - self.headroom();
        if fits {
            self.layout = self.layout - self.len() as u64 * LEN + len as u64 * LEN;
        }
        fits
    }

    /// Starts to fetch the two cache lines that hold the headers.
    #[inline(always)]
    pub fn prefetch_headers(&self) {
        self.prefetch_at(0);
    }

    #[inline(always)]
    pub(crate) fn prefetch_at(&self, offset: usize) {
        prefetch(self.as_ptr().wrapping_add(offset));
        prefetch(self.as_ptr().wrapping_add(offset + CACHE_LINE));
    }

    /// Starts to fetch the cache line into which the outer headers grow.
    #[inline(always)]
    pub(crate) fn prefetch_headroom(&self) {
        prefetch(self.as_ptr().wrapping_sub(CACHE_LINE));
    }

    #[inline(always)]
    fn packet(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.packet, self.field(LEN))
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
