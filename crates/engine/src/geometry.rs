//! The sizes of a NIC's frames and rings, the same on AF_XDP and in memory.

use tightwire_crypto::TAG_LEN;

use crate::crew::Crew;
use crate::{BATCH, Threads, handoff, pool};

/// The smallest that AF_XDP allows, and enough for an MTU of 1500. Some drivers need more.
pub const FRAME_SIZE: usize = 2048;
/// The kernel's `XDP_PACKET_HEADROOM`, into which the outer headers grow.
pub const XDP_HEADROOM: usize = 256;
/// The longest Ethernet frame that leaves room for 15 bytes of padding and the tag.
pub const MAX_FRAME_LEN: usize = FRAME_SIZE - XDP_HEADROOM - 15 - TAG_LEN;

/// Packets that can wait for the lane on one queue. Further ones are dropped by the kernel.
pub const RX_RING: usize = 1024;
/// The fewest frames that a queue has for receiving. It is twice the receive ring, so that a
/// zero-copy NIC still has frames for ARP, SSH and handshakes while that ring is full.
pub const FILL_RING: usize = 2 * RX_RING;
/// Frames that a queue may have yet to send or complete. Further ones are dropped.
pub const TX_RING: usize = 1024;

/// The frames of an arena whose fill rings take `receiving`, and in which `senders` queues send.
///
/// A single lane cannot run out of them. Several can if all their rings to each other fill up at
/// once; a queue is then not read until its fill ring has been topped up.
pub fn arena_frames(senders: usize, receiving: usize, threads: Threads) -> usize {
    let in_batches = (Crew::batches(threads) + 2) * BATCH;
    let between_lanes = match threads.lanes {
        1 => 0,
        lanes => 2 * handoff::CONGESTED + lanes * (pool::STOCK + 4 * BATCH),
    };
    receiving + senders * TX_RING + in_batches + between_lanes
}
