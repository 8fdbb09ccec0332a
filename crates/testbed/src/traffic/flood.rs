//! One frame, sent over and over through AF_XDP as fast as a core can.

#![allow(unsafe_code)]

use std::io::Write;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xsk_rs::config::{BindFlags, LibxdpFlags, SocketConfig, UmemConfig};
use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, Socket, TxQueue, Umem};

use super::UdpFrame;
use crate::PATIENCE;
use crate::network::{Link, Namespace};

/// In copy mode one system call sends 32 frames, so a few times that keeps the ring full.
const FRAMES: NonZeroU32 = NonZeroU32::new(128).unwrap();

/// An open-loop sender on queue 0 of a device.
pub struct Flood {
    namespace: Namespace,
    tx: TxQueue,
    completions: CompQueue,
    /// The frames that the kernel does not hold, all with the same contents and length.
    idle: Vec<FrameDesc>,
    /// Every frame, in the order of their addresses.
    frames: Vec<FrameDesc>,
    _receiving: (RxQueue, FillQueue),
}

impl Flood {
    /// The sender runs on the CPU that `link`'s namespace is confined to, if any. On veth, so does
    /// the receiving kernel's softirq.
    pub fn new(link: &Link, frame: &UdpFrame) -> Result<Self> {
        // The UMEM opens the socket, and a socket looks up its device's index in the namespace
        // where it was opened. So all of this must happen inside.
        link.namespace.enter(|| Self::open(link, frame))
    }

    fn open(link: &Link, frame: &UdpFrame) -> Result<Self> {
        let (umem, mut frames) = Umem::new(UmemConfig::default(), FRAMES, false)?;
        let bytes = frame.to_bytes();
        for frame in &mut frames {
            // SAFETY: the frame belongs to this UMEM, which no socket uses yet.
            unsafe { umem.data_mut(frame) }.cursor().write_all(&bytes)?;
        }
        let config = SocketConfig::builder()
            .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
            .bind_flags(BindFlags::XDP_COPY)
            .build();
        let device = link.name.parse()?;
        // SAFETY: this is the UMEM's only socket, and libxdp loads no program for it.
        let (tx, rx, rings) = unsafe { Socket::new(config, &umem, &device, 0) }
            .with_context(|| format!("cannot open an AF_XDP socket on {}", link.name))?;
        let (fill, completions) = rings.context("the first socket of a UMEM got no rings")?;
        Ok(Self {
            namespace: link.namespace.clone(),
            tx,
            completions,
            idle: frames.clone(),
            frames,
            _receiving: (rx, fill),
        })
    }

    /// Sends for `duration`, and returns the number of frames offered to the link.
    pub fn run(&mut self, duration: Duration) -> Result<u64> {
        self.namespace.clone().enter(|| {
            let start = Instant::now();
            let mut completed = self.frames.clone();
            let mut offered = 0;
            while offered == 0 || start.elapsed() < duration {
                // xsk-rs hides the error of a device that is down.
                ensure!(
                    offered > 0 || start.elapsed() < PATIENCE,
                    "the link takes no frames"
                );
                // SAFETY: idle frames belong to this socket's UMEM and are in no ring.
                let queued = unsafe { self.tx.produce(&self.idle) };
                self.idle.drain(..queued);
                self.tx.wakeup()?;
                // SAFETY: the ring and the descriptors belong to the same UMEM.
                let count = unsafe { self.completions.consume(&mut completed) };
                // A completion has lost its length, so the original takes its place.
                for done in &completed[..count] {
                    let index = self
                        .frames
                        .partition_point(|frame| frame.addr() < done.addr());
                    self.idle.push(self.frames[index]);
                }
                offered += count as u64;
            }
            Ok(offered)
        })
    }
}
