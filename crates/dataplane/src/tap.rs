//! Copies of a tunnel's packets, for `tightwire capture`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam::queue::ArrayQueue;
use tightwire_protocol::Instant;

use crate::TunnelId;

/// Copies that can wait for the reader. Further ones are counted as missed.
const CAPACITY: usize = 8192;

/// An IP packet that a lane has seen.
pub struct CapturedPacket<B> {
    pub at: Instant,
    pub is_encrypted: bool,
    /// True for a packet from a peer, and false for one to a peer.
    pub is_inbound: bool,
    /// The packet is dropped, because its source is not among its peer's allowed IPs.
    pub is_source_not_allowed: bool,
    pub bytes: B,
}

type Filter = Box<dyn Fn(&CapturedPacket<&[u8]>) -> bool + Send + Sync>;

/// The lanes hold a tap weakly, so dropping it ends the copying.
pub struct Tap {
    tunnel: TunnelId,
    filter: Filter,
    copies: ArrayQueue<CapturedPacket<Box<[u8]>>>,
    missed: AtomicU64,
}

impl Tap {
    /// `filter` runs on the lanes.
    pub fn new(
        tunnel: TunnelId,
        filter: impl Fn(&CapturedPacket<&[u8]>) -> bool + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            tunnel,
            filter: Box::new(filter),
            copies: ArrayQueue::new(CAPACITY),
            missed: AtomicU64::new(0),
        })
    }

    /// The reader has to poll, since waking it would cost the lane a system call.
    pub fn poll(&self) -> Option<CapturedPacket<Box<[u8]>>> {
        self.copies.pop()
    }

    pub fn missed(&self) -> u64 {
        self.missed.load(Ordering::Relaxed)
    }

    pub(crate) fn offer(&self, tunnel: TunnelId, seen: CapturedPacket<&[u8]>) {
        if tunnel != self.tunnel || !(self.filter)(&seen) {
            return;
        }
        let copy = || CapturedPacket {
            at: seen.at,
            is_encrypted: seen.is_encrypted,
            is_inbound: seen.is_inbound,
            is_source_not_allowed: seen.is_source_not_allowed,
            bytes: seen.bytes.into(),
        };
        if self.copies.is_full() || self.copies.push(copy()).is_err() {
            self.missed.fetch_add(1, Ordering::Relaxed);
        }
    }
}
