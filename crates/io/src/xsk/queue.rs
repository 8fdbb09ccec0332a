//! One AF_XDP socket: its receive ring and its fill ring.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use arrayvec::ArrayVec;
use rustix::net::RecvFlags;
use tightwire_dataplane::{BATCH, Frame, Pool, PortId, QueueCounters, UmemId};
use xsk_rs::FrameDesc;

use super::UmemSettings;
use super::descriptor::{descriptor, is_continued};
use super::gather::Gatherer;
use super::group::{QueuePlan, Rings};

pub(super) type Descriptors = [FrameDesc; BATCH];

pub(crate) struct Queue {
    pub(super) rings: Rings,
    pub(crate) number: u32,
    /// Set when the group's pool is added to the lanes' pools.
    pub(crate) umem: UmemId,
    /// The number of frames in the fill ring, with the driver, or in the receive ring.
    filled: usize,
    fill_level: usize,
    fill_ring: usize,
    /// The pool could not top up the fill ring, since other lanes have the frames for now.
    pub(super) is_short: bool,
    busy_poll: bool,
    received: u64,
    /// Present only on a multi-buffer socket.
    gatherer: Option<Gatherer>,
}

impl Queue {
    /// Fills the fill ring at once. In zero-copy mode, even Linux gets nothing from an empty queue.
    pub(super) fn new(
        rings: Rings,
        plan: QueuePlan,
        settings: UmemSettings,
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
            gatherer: settings.is_multi_buffer.then(Gatherer::default),
        };
        queue.refill(pool, &mut [FrameDesc::default(); BATCH]);
        queue.wake_if_starved();
        queue
    }

    /// Takes at most `scratch.len()` packets. If it takes that many, it returns how many are left.
    #[inline(never)]
    pub(super) fn receive(
        &mut self,
        pool: &mut Pool,
        scratch: &mut [FrameDesc],
        frames: &mut ArrayVec<Frame, BATCH>,
    ) -> usize {
        // Leave the ring to fill up: the driver then gets its frames back, and never runs out.
        if self.is_short {
            return 0;
        }
        // Poll the driver only when the ring is empty, so that it works no faster than the lane.
        if self.busy_poll && !scratch.is_empty() && self.rings.rx.nb_avail_exact() == 0 {
            self.call_driver();
        }
        if self.gatherer.is_some() {
            return self.receive_fragments(pool, scratch, frames);
        }
        // SAFETY: the descriptors are only written to.
        let count = unsafe { self.rings.rx.consume(scratch) };
        self.filled -= count;
        self.received += count as u64;
        frames.extend(scratch[..count].iter().map(|packet| {
            // SAFETY: the ring returns each frame that `refill` lent it, once.
            let frame = unsafe { pool.received(packet.addr(), packet.lengths().data()) };
            // Another core wrote these frames, so prefetch to overlap the cache misses.
            frame.prefetch_headers();
            frame
        }));
        if count == 0 || count < scratch.len() {
            return 0;
        }
        self.rings.rx.nb_avail_exact() as usize
    }

    /// Like `receive`, on a multi-buffer socket. The backlog counts fragments, and includes the
    /// extra fragments just taken, so that a full ring looks as full as it does with short packets.
    #[inline(never)]
    fn receive_fragments(
        &mut self,
        pool: &mut Pool,
        scratch: &mut [FrameDesc],
        frames: &mut ArrayVec<Frame, BATCH>,
    ) -> usize {
        let Some(gatherer) = &mut self.gatherer else {
            return 0;
        };
        // Dropped packets use up room too, so that a flood of them cannot keep the lane here. No
        // more fragments are read than there is room for packets, so the last fragment ends a
        // packet.
        let (mut room, before) = (scratch.len(), self.filled);
        while room > 0 {
            // SAFETY: the descriptors are only written to.
            let count = unsafe { self.rings.rx.consume(&mut scratch[..room]) };
            self.filled -= count;
            let mut fragments = ArrayVec::<_, BATCH>::new();
            for fragment in &scratch[..count] {
                // SAFETY: the ring returns each frame that `refill` lent it, once.
                let frame = unsafe { pool.received(fragment.addr(), fragment.lengths().data()) };
                frame.prefetch_headers();
                fragments.push((frame, is_continued(fragment)));
            }
            let is_drained = count < room;
            for (fragment, has_more) in fragments {
                frames.extend(gatherer.push(pool, fragment, has_more));
                room -= usize::from(!has_more);
            }
            if count == 0 && gatherer.is_within_packet() {
                gatherer.abandon(pool);
            }
            if count == 0 || is_drained && !gatherer.is_within_packet() {
                break;
            }
        }
        self.received += frames.len() as u64;
        if frames.is_empty() || room > 0 {
            return 0;
        }
        let extra_fragments = before - self.filled - scratch.len();
        self.rings.rx.nb_avail_exact() as usize + extra_fragments
    }

    /// Refills in whole batches, since each refill takes cache lines from the driver's core.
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
            // The kernel publishes its progress late, so the ring can seem full.
            for frame in &scratch[produced..count] {
                // SAFETY: the frame was lent above, and no ring has it.
                unsafe { pool.completed(frame.addr()) };
            }
            if produced < BATCH {
                break;
            }
        }
    }

    /// Wakes a driver that has found the fill ring empty, and returns whether the driver had.
    pub(super) fn wake_if_starved(&self) -> bool {
        let is_starved = self.rings.fill.needs_wakeup();
        if is_starved {
            self.call_driver();
        }
        is_starved
    }

    /// Runs the driver under busy polling, and otherwise wakes it.
    fn call_driver(&self) {
        // A NIC that is down returns an error, and a later call tries again.
        let _ = rustix::net::recv(self, &mut [0u8; 0], RecvFlags::DONTWAIT);
    }

    /// Returns the counters, except those that [`Nic`](super::Nic) keeps for transmitting.
    pub(super) fn counters(&mut self, port: PortId) -> QueueCounters {
        let Rings { fill, rx, .. } = &mut self.rings;
        // Read in this order, so that a frame that moves between the rings is not counted twice.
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
            // Linux skips an invalid descriptor, or completes it as if it had been sent.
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
