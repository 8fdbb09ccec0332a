//! Packets that wait for a handshake.

use std::collections::VecDeque;

use crate::limits::{MAX_STAGED_BYTES, MAX_STAGED_PACKETS};

/// About what the allocator and the queue spend on a packet, so that tiny ones are not free.
const BOOKKEEPING_BYTES: usize = 32;

/// The memory that the staged packets of all peers share. A transport must always be given the
/// same budget.
#[derive(Debug)]
pub struct StagingBudget {
    free: usize,
}

impl StagingBudget {
    pub fn new(bytes: usize) -> StagingBudget {
        StagingBudget { free: bytes }
    }
}

impl Default for StagingBudget {
    fn default() -> StagingBudget {
        StagingBudget::new(MAX_STAGED_BYTES)
    }
}

fn cost(packet: &[u8]) -> usize {
    packet.len() + BOOKKEEPING_BYTES
}

/// One peer's staged packets, oldest first.
#[derive(Default)]
pub(super) struct Staged {
    packets: VecDeque<Box<[u8]>>,
    cost: usize,
}

impl Staged {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    /// Returns how many packets were dropped. A peer makes room only among its own, and if that
    /// cannot suffice it drops the new one.
    pub(super) fn push(&mut self, packet: &[u8], budget: &mut StagingBudget) -> usize {
        let cost = cost(packet);
        if cost > budget.free + self.cost {
            return 1;
        }
        let mut dropped = 0;
        while self.packets.len() == MAX_STAGED_PACKETS || cost > budget.free {
            self.pop(budget);
            dropped += 1;
        }
        budget.free -= cost;
        self.cost += cost;
        self.packets.push_back(packet.into());
        dropped
    }

    pub(super) fn pop(&mut self, budget: &mut StagingBudget) -> Option<Box<[u8]>> {
        let packet = self.packets.pop_front()?;
        budget.free += cost(&packet);
        self.cost -= cost(&packet);
        if self.packets.is_empty() {
            // A full queue's slots would triple the size of an idle peer.
            self.packets.shrink_to_fit();
        }
        Some(packet)
    }

    /// Returns how many packets were dropped.
    pub(super) fn clear(&mut self, budget: &mut StagingBudget) -> usize {
        budget.free += self.cost;
        std::mem::take(self).packets.len()
    }
}
