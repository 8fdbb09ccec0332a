//! The rings of one of the floor's ports.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result};
use aya::maps::{MapData, XskMap};
use rustix::net::sockopt::set_socket_send_buffer_size_force;
use tightwire_dataplane::BATCH;
use tightwire_dataplane::geometry::{FILL_RING, FRAME_SIZE, RX_RING, TX_RING};
use tightwire_sys::retry_while;
use tightwire_tests::network::Link;
use xsk_rs::config::{BindFlags, LibxdpFlags, QueueSize, SocketConfig};
use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, Socket, TxQueue, Umem};

use crate::network::programs::Attached;
use crate::network::side::Mac;

/// `XDP_MAX_TX_SKB_BUDGET`, since Linux 6.17.
const SEND_BUDGET_OPTION: i32 = 9;

/// Every frame that it is given or gives out belongs to the UMEM that it was opened with, and is
/// in no ring.
pub struct Port {
    /// The first transmits.
    queues: Vec<Queue>,
    _steering: Attached,
    /// The start of each frame that leaves.
    macs: [u8; 12],
    in_flight: usize,
    scratch: [FrameDesc; BATCH],
}

struct Queue {
    rx: RxQueue,
    tx: TxQueue,
    fill: FillQueue,
    completions: CompQueue,
    /// Frames that it has for receiving.
    filled: usize,
}

impl Port {
    /// To be called in the link's namespace.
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

    /// Takes all of `frames`, or none if there is no room for all.
    pub fn transmit(&mut self, umem: &Umem, frames: &mut Vec<FrameDesc>) {
        if self.in_flight + frames.len() > TX_RING {
            return;
        }
        for frame in frames.iter_mut() {
            // SAFETY: the frame is this UMEM's, and in no ring.
            let mut data = unsafe { umem.data_mut(frame) };
            data.contents_mut()[..12].copy_from_slice(&self.macs);
        }
        // SAFETY: as above.
        let taken = unsafe { self.queues[0].tx.produce(frames) };
        self.in_flight += taken;
        frames.drain(..taken);
    }

    /// Sends, frees what has left, and refills. Returns whether the driver has more to take.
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
        // The kernel frees the last contender's queues in the background.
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
        let (socket, budget) = (queue.socket().as_raw_fd(), TX_RING as u32);
        let budget = (&raw const budget).cast();
        // SAFETY: the kernel reads the four bytes of `budget`. An older one refuses, and sends 32.
        unsafe { libc::setsockopt(socket, libc::SOL_XDP, SEND_BUDGET_OPTION, budget, 4) };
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
            // A port that is down refuses, and is asked again.
            let _ = rustix::net::recv(
                self.socket(),
                &mut [0u8; 0],
                rustix::net::RecvFlags::DONTWAIT,
            );
        }
    }
}
