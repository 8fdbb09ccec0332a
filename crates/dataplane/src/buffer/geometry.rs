//! The sizes of a NIC's frames and rings, the same on AF_XDP and in memory.

use tightwire_crypto::TAG_LEN;

use super::pool;
use crate::sched::{CONGESTED, CryptoScheduler};
use crate::{BATCH, Threads};

/// The smallest frame that AF_XDP allows, and enough for an MTU of 1500. Some drivers need more.
pub const FRAME_SIZE: usize = 2048;
/// The largest frame that AF_XDP allows.
pub const LARGE_FRAME_SIZE: usize = 4096;
/// The frame for a packet that a socket receives and sends in fragments.
pub const JUMBO_FRAME_SIZE: usize = JUMBO_CHUNKS * LARGE_FRAME_SIZE;
/// The most fragments of such a packet.
pub const JUMBO_CHUNKS: usize = 3;
/// The kernel's `XDP_PACKET_HEADROOM`, into which the outer headers grow.
pub const XDP_HEADROOM: usize = 256;
pub(crate) const MAX_PADDING: usize = 15;
/// What encryption adds behind a packet.
pub const TAILROOM: usize = MAX_PADDING + TAG_LEN;
pub const MAX_FRAME_LEN: usize = longest_in(FRAME_SIZE);
pub const MAX_JUMBO_FRAME_LEN: usize = longest_in(JUMBO_FRAME_SIZE);

/// The longest Ethernet frame that can be encrypted in a frame of this size.
pub const fn longest_in(size: usize) -> usize {
    size - XDP_HEADROOM - TAILROOM
}

/// Packets that can wait for the lane on one queue. Further ones are dropped by the kernel.
pub const RX_RING: usize = 1024;
/// The fewest frames that a queue has for receiving. It is twice the receive ring, so that a
/// zero-copy NIC still has frames for ARP, SSH and handshakes while that ring is full.
pub const FILL_RING: usize = 2 * RX_RING;
/// Frames that a queue may have yet to send or complete. Further ones are dropped.
pub const TX_RING: usize = 1024;

/// How many frames a UMEM needs if its fill rings hold `receiving`, and `senders` queues send.
///
/// A single lane cannot run out of them. Several lanes can if all their rings to each other fill up at
/// once; a queue is then not read until its fill ring has been topped up.
pub fn umem_frames(senders: usize, receiving: usize, threads: Threads) -> usize {
    let between_lanes = match threads.lanes {
        1 => 0,
        lanes => 2 * CONGESTED + lanes * (pool::CACHE_LIMIT + 4 * BATCH),
    };
    receiving + senders * TX_RING + in_batches(threads) + between_lanes
}

/// How many jumbo frames it needs. Fill rings have none, and a transmit ring takes each in
/// fragments. A long packet that finds none is lost, like one that finds the receive ring full.
pub fn jumbo_frames(senders: usize, threads: Threads) -> usize {
    let between_lanes = match threads.lanes {
        1 => 0,
        lanes => CONGESTED + lanes * (pool::JUMBO_CACHE_LIMIT + 2 * BATCH),
    };
    senders * TX_RING / JUMBO_CHUNKS + in_batches(threads) + between_lanes
}

fn in_batches(threads: Threads) -> usize {
    (CryptoScheduler::max_in_flight(threads) + 2) * BATCH
}
