//! The same frames, sent over and over through AF_XDP as fast as a core can.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{Sender, UdpFrame};
use crate::TIMEOUT;
use crate::network::{Link, Namespace};

/// In copy mode one system call sends 32 frames, so a few times that keeps the ring full.
const FRAMES: u32 = 128;

/// An open-loop sender on queue 0 of a device.
pub struct Flood {
    namespace: Namespace,
    sender: Sender,
    frames: Vec<Vec<u8>>,
    next: usize,
}

impl Flood {
    /// The sender runs on the CPU that `link`'s namespace is confined to, if any. On veth, so does
    /// the receiving kernel's softirq.
    pub fn new(link: &Link, frame: &UdpFrame) -> Result<Self> {
        Self::cycling(link, std::slice::from_ref(frame))
    }

    /// A flood that sends these frames in turn.
    pub(crate) fn cycling(link: &Link, frames: &[UdpFrame]) -> Result<Self> {
        Ok(Self {
            namespace: link.namespace.clone(),
            sender: Sender::copying(link, FRAMES)?,
            frames: frames.iter().map(UdpFrame::to_bytes).collect(),
            next: 0,
        })
    }

    /// Sends for `duration`, and returns the number of frames offered to the link.
    pub fn run(&mut self, duration: Duration) -> Result<u64> {
        self.namespace.clone().enter(|| {
            let start = Instant::now();
            let mut offered = 0;
            while offered == 0 || start.elapsed() < duration {
                // xsk-rs hides the error of a device that is down.
                ensure!(
                    offered > 0 || start.elapsed() < TIMEOUT,
                    "the link takes no frames"
                );
                offered += self.step()?;
            }
            Ok(offered)
        })
    }

    /// Fills the ring and makes one system call, on this thread. Returns how many frames have left.
    pub fn step(&mut self) -> Result<u64> {
        while self.sender.push(&self.frames[self.next])? {
            self.next = (self.next + 1) % self.frames.len();
        }
        Ok(self.sender.flush()? as u64)
    }

    /// Queues another frame for the next step, if there is room.
    pub fn slip_in(&mut self, frame: &[u8]) -> Result<bool> {
        self.sender.push(frame)
    }
}
