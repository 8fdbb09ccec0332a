//! Frames of any content, sent through AF_XDP.

#![allow(unsafe_code)]

use std::io::Write;
use std::num::NonZeroU32;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result};
use rustix::net::sockopt::set_socket_send_buffer_size_force;
use xsk_rs::config::{BindFlags, LibxdpFlags, SocketConfig, UmemConfig};
use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, Socket, TxQueue, Umem};

use crate::network::Link;

/// Enough to keep a fast NIC busy, and fewer than a ring holds.
const FRAMES: u32 = 1024;
/// A zero-copy queue receives into our frames, even what it passes to the host.
const FRAMES_FOR_RECEIVING: u32 = 2048;
const SEND_BUFFER: usize = 8 << 20;

/// A sender on queue 0 of a device. On veth, the receiver's softirq runs on the sender's CPU.
pub struct Sender {
    umem: Umem,
    tx: TxQueue,
    completions: CompQueue,
    /// The frames that neither `queued` nor the kernel holds.
    idle: Vec<FrameDesc>,
    queued: Vec<FrameDesc>,
    /// Scratch space for the completion ring, with room for every frame.
    completed: Vec<FrameDesc>,
    _receiving: (RxQueue, FillQueue),
}

impl Sender {
    /// Uses zero-copy if the driver has it. Most drivers then need an XDP program on the device.
    pub fn fastest(link: &Link) -> Result<Self> {
        let sender = Self::open(link, BindFlags::empty(), FRAMES, FRAMES_FOR_RECEIVING)?;
        // SAFETY: the queue keeps its socket open.
        let socket = unsafe { BorrowedFd::borrow_raw(sender.tx.fd().as_raw_fd()) };
        set_socket_send_buffer_size_force(socket, SEND_BUFFER)?;
        Ok(sender)
    }

    pub(super) fn copying(link: &Link, frames: u32) -> Result<Self> {
        Self::open(link, BindFlags::XDP_COPY, frames, 0)
    }

    fn open(link: &Link, mode: BindFlags, sending: u32, receiving: u32) -> Result<Self> {
        // The UMEM opens the socket, and a socket looks up its device's index in the namespace
        // where it was opened. So all of this must happen inside.
        link.namespace.enter(|| {
            let count = NonZeroU32::new(sending + receiving).context("a sender needs frames")?;
            let (umem, mut idle) = Umem::new(UmemConfig::default(), count, false)?;
            let config = SocketConfig::builder()
                .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
                .bind_flags(mode)
                .build();
            let device = link.name.parse()?;
            // SAFETY: this is the UMEM's only socket, and libxdp loads no program for it.
            let (tx, rx, rings) = unsafe { Socket::new(config, &umem, &device, 0) }
                .with_context(|| format!("cannot open an AF_XDP socket on {}", link.name))?;
            let (mut fill, completions) = rings.context("a UMEM's first socket got no rings")?;
            // SAFETY: these frames belong to this UMEM, and are never used again here.
            unsafe { fill.produce(&idle.split_off(sending as usize)) };
            Ok(Self {
                umem,
                tx,
                completions,
                completed: idle.clone(),
                idle,
                queued: Vec::new(),
                _receiving: (rx, fill),
            })
        })
    }

    /// Queues a copy of `frame`, unless all frames are in use.
    pub fn push(&mut self, frame: &[u8]) -> Result<bool> {
        let Some(mut descriptor) = self.idle.pop() else {
            return Ok(false);
        };
        // SAFETY: an idle frame belongs to this UMEM and is in no ring.
        let mut data = unsafe { self.umem.data_mut(&mut descriptor) };
        let mut cursor = data.cursor();
        cursor.set_pos(0);
        cursor.write_all(frame).context("the frame is too long")?;
        self.queued.push(descriptor);
        Ok(true)
    }

    /// Makes one system call, which in copy mode sends up to 32 frames. Returns how many frames
    /// have left since the last call.
    pub fn flush(&mut self) -> Result<usize> {
        // SAFETY: queued frames belong to this socket's UMEM and are in no ring.
        let taken = unsafe { self.tx.produce(&self.queued) };
        self.queued.drain(..taken);
        self.tx.wakeup()?;
        // SAFETY: the ring and the descriptors belong to the same UMEM.
        let count = unsafe { self.completions.consume(&mut self.completed) };
        self.idle.extend(&self.completed[..count]);
        Ok(count)
    }

    /// Whether every frame has left.
    pub fn is_idle(&self) -> bool {
        self.idle.len() == self.completed.len()
    }
}
