//! One socket, and the frames that it has for receiving.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use arrayvec::ArrayVec;
use rustix::net::RecvFlags;
use tightwire_dataplane::{BATCH, Frame, Pool, PortId, QueueCounters, UmemId};
use xsk_rs::FrameDesc;

use super::Shape;
use super::descriptor::{descriptor, is_continued};
use super::gather::Gatherer;
use super::group::{QueuePlan, Rings};

pub(super) type Descriptors = [FrameDesc; BATCH];

pub(crate) struct Queue {
    pub(super) rings: Rings,
    pub(crate) number: u32,
    /// Known once the group's pool is among the lane's.
    pub(crate) umem: UmemId,
    /// Frames in the fill ring, with the driver, or in the receive ring.
    filled: usize,
    fill_level: usize,
    fill_ring: usize,
    /// The pool could not top up the fill ring, since other lanes have the frames for now.
    pub(super) is_short: bool,
    busy_poll: bool,
    received: u64,
    /// Only on a multi-buffer socket.
    gatherer: Option<Gatherer>,
}

impl Queue {
    /// Fills it at once: in zero-copy mode the host hears nothing on a queue without frames.
    pub(super) fn new(
        rings: Rings,
        plan: QueuePlan,
        shape: Shape,
        fill_ring: usize,
        pool: &mut Pool,
    ) -> Self {
        let mut queue = Self {
            rings,
            umem: UmemId::KERNEL,
            filled: 0,
            number: plan.number,
            fill_level: plan.fill_level,
            fill_ring,
            is_short: false,
            busy_poll: plan.busy_poll,
            received: 0,
            gatherer: shape.is_multi_buffer.then(Gatherer::default),
        };
        queue.refill(pool, &mut [FrameDesc::default(); BATCH]);
        queue.wake_if_starved();
        queue
    }

    /// Takes as many packets as `scratch` is long, at most. Returns how many it left, if it took any.
    #[inline]
    pub(super) fn receive(
        &mut self,
        pool: &mut Pool,
        scratch: &mut [FrameDesc],
        frames: &mut ArrayVec<Frame, BATCH>,
    ) -> usize {
        // A full receive ring gives the driver its frames back, so it never runs out.
        if self.is_short {
            return 0;
        }
        // Only once the ring is empty, so that the driver works no faster than the lane.
        if self.busy_poll && !scratch.is_empty() && self.rings.rx.nb_avail_exact() == 0 {
            self.call_driver();
        }
        if self.gatherer.is_some() {
            return self.receive_pieces(pool, scratch, frames);
        }
        // SAFETY: the descriptors are only written to.
        let count = unsafe { self.rings.rx.consume(scratch) };
        self.filled -= count;
        self.received += count as u64;
        for packet in &scratch[..count] {
            // SAFETY: the ring returns each frame that `refill` lent it, once.
            let frame = unsafe { pool.received(packet.addr(), packet.lengths().data()) };
            // Another core wrote these frames, so let the misses overlap.
            frame.prefetch_headers();
            frames.push(frame);
        }
        if count == 0 || count < scratch.len() {
            return 0;
        }
        self.rings.rx.nb_avail_exact() as usize
    }

    /// The same on a multi-buffer socket. What is left is counted in pieces, and as if each packet
    /// had taken only one: so a full ring looks as full as it does with short packets.
    #[inline(never)]
    fn receive_pieces(
        &mut self,
        pool: &mut Pool,
        scratch: &mut [FrameDesc],
        frames: &mut ArrayVec<Frame, BATCH>,
    ) -> usize {
        let Some(gatherer) = &mut self.gatherer else {
            return 0;
        };
        // Packets that are lost count too, so that a flood of them cannot keep the lane here. No
        // more pieces are read than packets may end, so the last piece read ends one.
        let (mut room, before) = (scratch.len(), self.filled);
        while room > 0 {
            // SAFETY: the descriptors are only written to.
            let count = unsafe { self.rings.rx.consume(&mut scratch[..room]) };
            self.filled -= count;
            let mut pieces = ArrayVec::<_, BATCH>::new();
            for piece in &scratch[..count] {
                // SAFETY: the ring returns each frame that `refill` lent it, once.
                let frame = unsafe { pool.received(piece.addr(), piece.lengths().data()) };
                frame.prefetch_headers();
                pieces.push((frame, is_continued(piece)));
            }
            let is_drained = count < room;
            for (piece, has_more) in pieces {
                frames.extend(gatherer.push(pool, piece, has_more));
                room -= usize::from(!has_more);
            }
            if count == 0 && gatherer.is_within_packet() {
                gatherer.give_up(pool);
            }
            if count == 0 || is_drained && !gatherer.is_within_packet() {
                break;
            }
        }
        self.received += frames.len() as u64;
        if frames.is_empty() || room > 0 {
            return 0;
        }
        let further_pieces = before - self.filled - scratch.len();
        self.rings.rx.nb_avail_exact() as usize + further_pieces
    }

    /// In whole batches: each refill takes the ring's cache lines from the core that receives.
    #[inline]
    pub(super) fn refill(&mut self, pool: &mut Pool, scratch: &mut Descriptors) {
        self.is_short = false;
        while self.filled + BATCH <= self.fill_level {
            let mut count = 0;
            while count < BATCH
                && let Some(address) = pool.lend_free()
            {
                scratch[count] = descriptor(address, 0);
                count += 1;
            }
            self.is_short = count < BATCH;
            // SAFETY: the frames are this UMEM's, and the pool has lent them.
            let produced = unsafe { self.rings.fill.produce(&scratch[..count]) };
            self.filled += produced;
            // The kernel reports late what it has taken, so the ring can seem full.
            for frame in &scratch[produced..count] {
                // SAFETY: the frame was lent above, and no ring has it.
                unsafe { pool.completed(frame.addr()) };
            }
            if produced < BATCH {
                break;
            }
        }
    }

    /// A driver that has found the fill ring empty does not look again by itself. Returns whether
    /// it had.
    pub(super) fn wake_if_starved(&self) -> bool {
        let is_starved = self.rings.fill.needs_wakeup();
        if is_starved {
            self.call_driver();
        }
        is_starved
    }

    /// Under busy polling this runs the driver, and otherwise wakes it.
    fn call_driver(&self) {
        // A port that is down refuses, and is asked again.
        let _ = rustix::net::recv(self, &mut [0u8; 0], RecvFlags::DONTWAIT);
    }

    /// Without what only a queue that transmits has.
    pub(super) fn counters(&mut self, port: PortId) -> QueueCounters {
        let Rings { fill, rx, .. } = &mut self.rings;
        // In this order, a frame that moves on meanwhile is not counted twice.
        let unread = rx.nb_avail_exact() as usize;
        let in_rings = unread + self.fill_ring - fill.nb_free_exact() as usize;
        let with_driver = self.filled.saturating_sub(in_rings);
        let (overflowed, invalid) = rx.fd().xdp_statistics().map_or((0, 0), |kernel| {
            let overflowed = kernel.rx_ring_full() + kernel.rx_dropped();
            (overflowed, kernel.tx_invalid_descs())
        });
        QueueCounters {
            received: self.received,
            overflowed: overflowed + self.gatherer.as_ref().map_or(0, |it| it.lost),
            // Linux skips such a descriptor, or completes it as if it had been sent.
            dropped: invalid,
            receiving: self.filled - with_driver,
            with_driver,
            ..QueueCounters::new(port, self.number as usize)
        }
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the rings keep their socket open.
        unsafe { BorrowedFd::borrow_raw(self.rings.rx.fd().as_raw_fd()) }
    }
}
