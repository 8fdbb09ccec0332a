//! The rings of one port, as the lane works them.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use rustix::io::Errno;
use rustix::net::SendFlags;
use tightwire_engine::geometry::{FILL_RING, TX_RING};
use tightwire_engine::{
    ArenaId, Arrival, Arrivals, BATCH, Frame, Pool, Pools, PortId, QueueCounters, TunnelId, Via,
};
use tightwire_packet::ethernet;
use xsk_rs::FrameDesc;

use super::descriptor::descriptor;
use super::group::Rings;
use crate::xdp::{Kind, Tag};

/// A driver that takes no frames is asked again after half as long as it has taken none, within
/// these bounds. So a busy link is kept full, and one that is down costs nothing.
const FIRST_RETRY: Duration = Duration::from_micros(50);
const SLOWEST_RETRY: Duration = Duration::from_millis(200);

type Descriptors = [FrameDesc; BATCH];

/// One socket. Only the first of a port transmits, which keeps the packets' order.
pub(crate) struct Queue {
    rings: Rings,
    arena: ArenaId,
    /// Frames in the fill ring, with the driver, or in the receive ring.
    filled: usize,
    received: u64,
    /// Frames that the link took and dropped.
    dropped: u64,
}

impl Queue {
    pub(super) fn new(rings: Rings, arena: ArenaId) -> Self {
        Self {
            rings,
            arena,
            filled: 0,
            received: 0,
            dropped: 0,
        }
    }

    pub fn arena(&self) -> ArenaId {
        self.arena
    }

    /// In whole batches: each refill takes the ring's cache lines from the core that receives.
    #[inline]
    fn refill(&mut self, pool: &mut Pool, scratch: &mut Descriptors) {
        while self.filled + BATCH <= FILL_RING {
            let mut count = 0;
            while count < BATCH
                && let Some(address) = pool.lend_free()
            {
                scratch[count] = descriptor(address, 0);
                count += 1;
            }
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
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        socket_of(&self.rings)
    }
}

fn socket_of(rings: &Rings) -> BorrowedFd<'_> {
    // SAFETY: the rings keep their socket open.
    unsafe { BorrowedFd::borrow_raw(rings.rx.fd().as_raw_fd()) }
}

/// A port with a socket on each of its receive queues.
pub struct Nic {
    queues: Vec<Queue>,
    virtual_nic: bool,
    /// Takes turns, so that a flooded queue starves no other.
    first_queue: usize,
    scratch: Box<Descriptors>,
    /// Lent to the transmit ring, and not in it yet.
    outgoing: ArrayVec<FrameDesc, BATCH>,
    /// Lent to the transmit ring, and not yet completed.
    in_flight: usize,
    /// Whether the transmit ring may hold frames that the driver has yet to take.
    unsent: bool,
    /// When the lane first went to sleep on such frames, if the driver has taken none since.
    stalled_since: Option<Instant>,
}

impl Nic {
    /// `queues` are in the order of their numbers, from zero.
    pub(crate) fn new(queues: Vec<Queue>, virtual_nic: bool) -> Self {
        Self {
            queues,
            virtual_nic,
            first_queue: 0,
            scratch: Box::new([FrameDesc::default(); BATCH]),
            outgoing: ArrayVec::new(),
            in_flight: 0,
            unsent: false,
            stalled_since: None,
        }
    }

    pub(crate) fn queues(&self) -> &[Queue] {
        &self.queues
    }

    #[inline]
    pub(crate) fn receive(&mut self, pools: &mut Pools, arrivals: &mut Arrivals) {
        let (later, sooner) = self.queues.split_at_mut(self.first_queue);
        for queue in sooner.iter_mut().chain(later) {
            let room = &mut self.scratch[..arrivals.remaining_capacity()];
            // SAFETY: the descriptors are only written to.
            let count = unsafe { queue.rings.rx.consume(room) };
            if count == 0 {
                continue;
            }
            queue.filled -= count;
            queue.received += count as u64;
            let mut frames = ArrayVec::<Frame, BATCH>::new();
            for packet in &room[..count] {
                let (address, len) = (packet.addr(), packet.lengths().data());
                // SAFETY: the ring returns each frame that `refill` lent it, once.
                let frame = unsafe { pools[queue.arena].received(address, len) };
                // Another core wrote these frames, so let the misses overlap.
                frame.prefetch_headers();
                frames.push(frame);
            }
            for frame in frames {
                match arrival(frame, self.virtual_nic) {
                    Ok(arrival) => arrivals.push(arrival),
                    Err(frame) => pools.put(frame),
                }
            }
        }
        if !arrivals.is_empty() {
            self.first_queue = (self.first_queue + 1) % self.queues.len();
        }
    }

    #[inline]
    pub(crate) fn transmit(&mut self, frame: Frame, pools: &mut Pools) -> Result<(), Frame> {
        if self.outgoing.is_full() || self.in_flight == TX_RING {
            self.send(pools);
            if self.outgoing.is_full() || self.in_flight == TX_RING {
                return Err(frame);
            }
        }
        let (address, len) = pools[self.queues[0].arena].lend(frame);
        self.outgoing.push(descriptor(address, len));
        self.in_flight += 1;
        Ok(())
    }

    #[inline]
    pub(crate) fn flush(&mut self, pools: &mut Pools) {
        if self.in_flight > 0 {
            self.send(pools);
        }
        for queue in &mut self.queues {
            queue.refill(&mut pools[queue.arena], &mut self.scratch);
        }
    }

    /// When `flush` has to be called again, if no packet comes before.
    pub(crate) fn retry_after(&mut self) -> Option<Duration> {
        self.unsent.then(|| {
            let stalled = self.stalled_since.get_or_insert_with(Instant::now);
            (stalled.elapsed() / 2).clamp(FIRST_RETRY, SLOWEST_RETRY)
        })
    }

    pub(crate) fn counters(&self, port: PortId) -> impl Iterator<Item = QueueCounters> {
        self.queues.iter().map(move |queue| QueueCounters {
            port,
            dropped: queue.dropped,
            received: queue.received,
            overflowed: (queue.rings.rx.fd().xdp_statistics())
                .map_or(0, |kernel| kernel.rx_ring_full() + kernel.rx_dropped()),
        })
    }

    /// Submits what is queued, has the driver take it, and frees the frames that have left.
    fn send(&mut self, pools: &mut Pools) {
        let Queue {
            rings,
            arena,
            dropped,
            ..
        } = &mut self.queues[0];
        // SAFETY: the frames are this UMEM's, and the pool has lent them.
        if unsafe { rings.tx.produce(&self.outgoing) } > 0 {
            self.outgoing.clear();
            self.unsent = true;
        }
        let mut free = rings.tx.nb_free_exact();
        // In copy mode a call sends only so many frames, and stops at one that the link drops.
        while self.unsent && rings.tx.needs_wakeup() {
            // What a port that is gone refuses stays in the ring, like what a busy one does.
            let outcome = rustix::net::send(socket_of(rings), &[], SendFlags::DONTWAIT);
            let before = std::mem::replace(&mut free, rings.tx.nb_free_exact());
            *dropped += u64::from(free > before && outcome == Err(Errno::BUSY));
            if free == before || free as usize == TX_RING {
                break;
            }
        }
        self.unsent = (free as usize) < TX_RING || !self.outgoing.is_empty();

        loop {
            // SAFETY: the descriptors are only written to.
            let count = unsafe { rings.completions.consume(&mut self.scratch[..]) };
            for frame in &self.scratch[..count] {
                // SAFETY: the ring returns each frame that `transmit` lent it, once.
                unsafe { pools[*arena].completed(frame.addr()) };
            }
            self.in_flight -= count;
            if count > 0 {
                self.stalled_since = None;
            }
            if count < BATCH {
                break;
            }
        }
    }
}

/// Reads the XDP program's finding. A frame without one is not from our program.
#[inline(always)]
fn arrival(mut frame: Frame, virtual_nic: bool) -> Result<Arrival, Frame> {
    let Some(tag) = Tag::read(&frame) else {
        return Err(frame);
    };
    frame.skip(ethernet::HEADER_LEN);
    let via = match tag.kind {
        Kind::Plain => Via::PortPlain { virtual_nic },
        Kind::Sealed => Via::PortSealed,
    };
    let tunnel = TunnelId(tag.tunnel);
    Ok(Arrival { frame, tunnel, via })
}
