//! The AF_XDP rings of one of the floor's ports.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result};
use aya::maps::{MapData, XskMap};
use libc::SOL_XDP;
use rustix::net::RecvFlags;
use rustix::net::sockopt::set_socket_send_buffer_size_force;
use tightwire_dataplane::BATCH;
use tightwire_dataplane::geometry::{FILL_RING, FRAME_SIZE, RX_RING, TX_RING};
use tightwire_sys::{retry_while, sockopt};
use tightwire_tests::network::Link;
use xsk_rs::config::{BindFlags, LibxdpFlags, QueueSize, SocketConfig};
use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, Socket, TxQueue, Umem};

use crate::network::programs::Attached;
use crate::network::side::Mac;

/// This socket option exists since Linux 6.17.
const XDP_MAX_TX_SKB_BUDGET: i32 = 9;

/// Every frame that is passed to a port or returned by it belongs to the UMEM that the port was
/// opened with, and is in no ring.
pub struct Port {
    /// Only the first queue transmits.
    queues: Vec<Queue>,
    _steering: Attached,
    /// The destination and source MAC address of each transmitted frame.
    macs: [u8; 12],
    in_flight: usize,
    scratch: [FrameDesc; BATCH],
}

struct Queue {
    rx: RxQueue,
    tx: TxQueue,
    fill: FillQueue,
    completions: CompQueue,
    /// The number of frames in the fill and receive rings.
    filled: usize,
}

impl Port {
    /// The calling thread must be in the link's namespace.
    pub fn open(umem: &Umem, link: &Link, queues: u32, to: Mac, must_copy: bool) -> Result<Self> {
        let mut steering = Attached::new("steer", link)?;
        let mut sockets: XskMap<MapData> = steering.take_map("SOCKETS")?;
        let bind = |number| {
            let queue = Queue::bind(umem, link.name(), number, must_copy)
                .with_context(|| format!("cannot bind queue {number} of {}", link.name()))?;
            sockets.set(number, queue.socket(), 0)?;
            Ok(queue)
        };
        Ok(Self {
            queues: (0..queues).map(bind).collect::<Result<_>>()?,
            macs: [to, link.mac()?].as_flattened().try_into()?,
            _steering: steering,
            in_flight: 0,
            scratch: [FrameDesc::default(); BATCH],
        })
    }

    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.queues.iter().map(Queue::socket)
    }

    /// Takes up to a batch from each queue.
    pub fn receive(&mut self, batch: &mut Vec<FrameDesc>) {
        for queue in &mut self.queues {
            // SAFETY: the descriptors are only written to.
            let count = unsafe { queue.rx.consume(&mut self.scratch) };
            queue.filled -= count;
            batch.extend(&self.scratch[..count]);
        }
    }

    /// Queues all of `frames` for transmission, or none if the ring has no room for all.
    pub fn transmit(&mut self, umem: &Umem, frames: &mut Vec<FrameDesc>) {
        if self.in_flight + frames.len() > TX_RING {
            return;
        }
        for frame in frames.iter_mut() {
            // SAFETY: the frame is this UMEM's, and in no ring.
            let mut data = unsafe { umem.data_mut(frame) };
            data.contents_mut()[..12].copy_from_slice(&self.macs);
        }
        // SAFETY: the frames are this UMEM's, and in no ring.
        let taken = unsafe { self.queues[0].tx.produce(frames) };
        self.in_flight += taken;
        frames.drain(..taken);
    }

    /// Wakes the driver, reclaims completed frames, and refills the fill rings. Returns whether
    /// frames still wait in the transmit ring.
    pub fn flush(&mut self, free: &mut Vec<FrameDesc>) -> Result<bool> {
        let (first, mut has_unsent) = (&mut self.queues[0], false);
        if self.in_flight > 0 {
            if first.tx.needs_wakeup() {
                first.tx.wakeup()?;
            }
            has_unsent = (first.tx.nb_free_exact() as usize) < TX_RING;
            // SAFETY: the descriptors are only written to.
            while let count @ 1.. = unsafe { first.completions.consume(&mut self.scratch) } {
                self.in_flight -= count;
                free.extend(&self.scratch[..count]);
            }
        }
        self.queues.iter_mut().for_each(|queue| queue.refill(free));
        Ok(has_unsent)
    }
}

impl Queue {
    fn bind(umem: &Umem, device: &str, number: u32, must_copy: bool) -> Result<Self> {
        let mut flags = BindFlags::XDP_USE_NEED_WAKEUP;
        flags.set(BindFlags::XDP_COPY, must_copy);
        let config = SocketConfig::builder()
            .rx_queue_size(QueueSize::new(RX_RING as u32)?)
            .tx_queue_size(QueueSize::new(TX_RING as u32)?)
            .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
            .bind_flags(flags)
            .build();
        let device = device.parse()?;
        // The kernel releases the previous contender's queues in the background.
        let (tx, rx, rings) = retry_while(ErrorKind::ResourceBusy, || {
            // SAFETY: libxdp loads no program, so it has none to detach twice.
            let opened = unsafe { Socket::new(config, umem, &device, number) };
            opened.map_err(|error| io::Error::new(ErrorKind::ResourceBusy, error))
        })?;
        let (fill, completions) = rings.context("the queue got no rings")?;
        let queue = Self {
            rx,
            tx,
            fill,
            completions,
            filled: 0,
        };
        set_socket_send_buffer_size_force(queue.socket(), TX_RING * FRAME_SIZE)?;
        // An older kernel refuses the option, and sends 32 frames for each system call.
        let budget = TX_RING as u32;
        let _ = sockopt::set(&queue.socket(), SOL_XDP, XDP_MAX_TX_SKB_BUDGET, budget);
        Ok(queue)
    }

    fn socket(&self) -> BorrowedFd<'_> {
        // SAFETY: the rings keep their socket open.
        unsafe { BorrowedFd::borrow_raw(self.rx.fd().as_raw_fd()) }
    }

    fn refill(&mut self, free: &mut Vec<FrameDesc>) {
        while self.filled + BATCH <= FILL_RING
            && let Some(start) = free.len().checked_sub(BATCH)
            // SAFETY: free frames are this UMEM's, and in no ring.
            && unsafe { self.fill.produce(&free[start..]) } > 0
        {
            free.truncate(start);
            self.filled += BATCH;
        }
        if self.fill.needs_wakeup() {
            // This fails while the port is down, and the next call tries again.
            let _ = rustix::net::recv(self.socket(), &mut [0u8; 0], RecvFlags::DONTWAIT);
        }
    }
}
