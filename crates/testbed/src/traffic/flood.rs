//! One frame, sent over and over through AF_XDP as fast as a core can.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{Sender, UdpFrame};
use crate::PATIENCE;
use crate::network::{Link, Namespace};

/// In copy mode one system call sends 32 frames, so a few times that keeps the ring full.
const FRAMES: u32 = 128;

/// An open-loop sender on queue 0 of a device.
pub struct Flood {
    namespace: Namespace,
    sender: Sender,
    frame: Vec<u8>,
}

impl Flood {
    /// The sender runs on the CPU that `link`'s namespace is confined to, if any. On veth, so does
    /// the receiving kernel's softirq.
    pub fn new(link: &Link, frame: &UdpFrame) -> Result<Self> {
        Ok(Self {
            namespace: link.namespace.clone(),
            sender: Sender::copying(link, FRAMES)?,
            frame: frame.to_bytes(),
        })
    }

    /// Sends for `duration`, and returns the number of frames offered to the link.
    pub fn run(&mut self, duration: Duration) -> Result<u64> {
        self.namespace.enter(|| {
            let start = Instant::now();
            let mut offered = 0;
            while offered == 0 || start.elapsed() < duration {
                // xsk-rs hides the error of a device that is down.
                ensure!(
                    offered > 0 || start.elapsed() < PATIENCE,
                    "the link takes no frames"
                );
                while self.sender.push(&self.frame)? {}
                offered += self.sender.flush()? as u64;
            }
            Ok(offered)
        })
    }
}
