//! Frames for packets that fit no ordinary frame.
//!
//! A jumbo frame is a run of the UMEM's chunks, behind its ordinary frames. So a packet is contiguous for
//! the cipher, and a transmit ring can still take it chunk by chunk, without a copy.

use std::sync::Arc;

use super::Pool;
use crate::geometry::JUMBO_FRAME_SIZE;
use crate::{BATCH, Frame};

/// The most free jumbo frames that one of several lanes caches.
pub(crate) const JUMBO_CACHE_LIMIT: usize = 2 * BATCH;

pub(super) struct Jumbo {
    pub pool: Pool,
    /// By frame: its fragments that this lane's transmit rings have yet to return.
    unsent: Box<[u8]>,
}

impl Jumbo {
    pub fn new(pool: Pool) -> Box<Self> {
        let unsent = vec![0; pool.shared.count].into();
        Box::new(Self { pool, unsent })
    }

    /// # Safety
    ///
    /// The memory of `ordinary`'s owner goes on for `count` jumbo frames, which nothing else uses.
    pub unsafe fn behind(ordinary: &Pool, count: usize) -> Box<Self> {
        assert!(JUMBO_FRAME_SIZE.is_multiple_of(ordinary.size));
        let owner = Box::new(Arc::clone(&ordinary.shared));
        // SAFETY: the caller vouches for the memory, and the ordinary frames' UMEM keeps it.
        Self::new(unsafe {
            let base = ordinary.base.add(ordinary.bytes);
            Pool::of_any_size(base, JUMBO_FRAME_SIZE, count, owner)
        })
    }

    fn free(&mut self, offset: usize) {
        self.pool.free.push(offset);
        self.pool.release_surplus();
    }
}

impl Pool {
    /// As [`Self::take`], but a jumbo frame however short the packet is.
    #[cold]
    pub fn take_jumbo(&mut self, headroom: usize, len: usize) -> Option<Frame> {
        self.jumbo.as_mut()?.pool.take(headroom, len)
    }

    /// How many descriptors a transmit ring needs for this frame's packet.
    pub fn fragments(&self, frame: &Frame) -> usize {
        (frame.headroom() % self.size + frame.len()).div_ceil(self.size)
    }

    /// Lends a jumbo frame to a transmit ring, and gives the address and length of each fragment. The
    /// frame is free once all have been [completed](Self::completed) with this pool.
    pub fn lend_fragments(&mut self, frame: Frame) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (count, size, ordinary) = (self.fragments(&frame), self.size, self.bytes);
        let jumbo = self.jumbo();
        let (address, len) = jumbo.pool.lend(frame);
        jumbo.unsent[address / JUMBO_FRAME_SIZE] = count as u8;
        let (start, end) = (ordinary + address, ordinary + address + len);
        (start / size..).take(count).map(move |chunk| {
            let from = start.max(chunk * size);
            (from, end.min((chunk + 1) * size) - from)
        })
    }

    #[cold]
    pub(super) fn put_jumbo(&mut self, frame: Frame) {
        let jumbo = self.jumbo();
        jumbo.free(jumbo.pool.offset_of(&frame));
    }

    /// Returns whether that was the frame's last fragment.
    #[cold]
    pub(super) fn complete_fragment(&mut self, address: usize) -> bool {
        let number = (address - self.bytes) / JUMBO_FRAME_SIZE;
        let jumbo = self.jumbo();
        jumbo.unsent[number] -= 1;
        let is_last = jumbo.unsent[number] == 0;
        if is_last {
            jumbo.pool.note_lent(number * JUMBO_FRAME_SIZE, false);
            jumbo.free(number * JUMBO_FRAME_SIZE);
        }
        is_last
    }

    fn jumbo(&mut self) -> &mut Jumbo {
        self.jumbo.as_mut().expect("a frame of another pool")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pools;
    use crate::geometry::LARGE_FRAME_SIZE;

    #[test]
    fn a_jumbo_frame_leaves_chunk_by_chunk_and_is_free_after_the_last() {
        let mut pools = Pools::default();
        let umem = pools.add_with_jumbo_frames(LARGE_FRAME_SIZE, 1, 1);
        let cases: [(_, _, &[_]); 5] = [
            (200, 9014, &[(4296, 3896), (8192, 4096), (12288, 1022)]),
            (200, 3896, &[(4296, 3896)]),
            (200, 3897, &[(4296, 3896), (8192, 1)]),
            (4100, 60, &[(8196, 60)]),
            (0, 12288, &[(4096, 4096), (8192, 4096), (12288, 4096)]),
        ];
        for (headroom, len, expected) in cases {
            let pool = &mut pools[umem];
            let frame = pool.take_jumbo(headroom, len).unwrap();
            assert_eq!(
                frame.as_ptr().addr() - pool.base.addr().get(),
                expected[0].0
            );
            assert_eq!(Vec::from_iter(pool.lend_fragments(frame)), expected);
            for (left, &(address, _)) in expected.iter().enumerate().rev() {
                assert!(pool.take(0, 5000).is_none());
                // SAFETY: each fragment was lent above, and comes back once.
                assert_eq!(unsafe { pool.completed(address) }, left == 0);
            }
            assert_eq!(pools.count().free(), pools.count().total);
        }
    }

    #[test]
    fn only_a_packet_that_needs_one_gets_a_jumbo_frame() {
        let mut pools = Pools::default();
        let umem = pools.add_with_jumbo_frames(LARGE_FRAME_SIZE, 1, 1);
        assert!(pools[umem].take(1, JUMBO_FRAME_SIZE).is_none());
        let frames = [3840, 3841].map(|len| pools[umem].take(256, len).unwrap());
        assert_eq!(frames.each_ref().map(Frame::is_jumbo), [false, true]);
        assert_eq!(pools.count().held(), 2);
        frames.into_iter().for_each(|frame| pools.put(frame));
        assert_eq!(pools.count().held(), 0);
    }

    #[test]
    fn jumbo_frames_return_to_the_lane_that_receives() {
        let mut pools = Pools::for_lanes(2);
        let umem = pools.add_with_jumbo_frames(LARGE_FRAME_SIZE, 1, 500);
        let mut lanes = pools.split(2);
        for _ in 0..3 {
            let frames: Vec<_> = std::iter::from_fn(|| lanes[1][umem].take(0, 9000)).collect();
            assert!(frames.len() >= 500 - JUMBO_CACHE_LIMIT);
            assert_eq!(
                lanes[0].count().merge(lanes[1].count()).held(),
                frames.len()
            );
            frames.into_iter().for_each(|frame| lanes[0].put(frame));
        }
    }
}
