//! Packets that wait for a handshake.

use std::collections::VecDeque;

use crate::limits::{MAX_STAGED_BYTES, MAX_STAGED_PACKETS};

/// About what the allocator and the queue spend on a packet, so that tiny ones are not free.
const BOOKKEEPING_BYTES: usize = 32;

/// How many of a peer's packets may draw on the budget's reserve.
const FIRST_PACKETS: usize = 2;

/// The memory that the staged packets of all peers share. A transport must always be given the
/// same budget.
#[derive(Debug)]
pub struct StagingBudget {
    free: usize,
    /// The part that only a peer's first packets may use, so that dead peers cannot take it all.
    reserve: usize,
}

impl StagingBudget {
    pub fn new(bytes: usize) -> StagingBudget {
        StagingBudget {
            free: bytes,
            reserve: bytes / 2,
        }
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

    /// Returns how many packets were dropped. A peer makes room only among its own packets. If
    /// that cannot suffice, the new packet is dropped.
    pub(super) fn push(&mut self, packet: &[u8], budget: &mut StagingBudget) -> usize {
        let cost = cost(packet);
        if cost > budget.free + self.cost {
            return 1;
        }
        let mut dropped = 0;
        while !self.has_room(cost, budget) {
            self.pop(budget);
            dropped += 1;
        }
        budget.free -= cost;
        self.cost += cost;
        self.packets.push_back(packet.into());
        dropped
    }

    fn has_room(&self, cost: usize, budget: &StagingBudget) -> bool {
        match self.packets.len() {
            ..FIRST_PACKETS => cost <= budget.free,
            FIRST_PACKETS..MAX_STAGED_PACKETS => cost + budget.reserve <= budget.free,
            _ => false,
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_of_128_makes_room() {
        let (mut staged, mut budget) = (Staged::default(), StagingBudget::default());
        for number in 0..130 {
            let dropped = staged.push(&[number], &mut budget);
            assert_eq!(dropped, usize::from(number >= 128));
        }
        let numbers = std::iter::from_fn(|| staged.pop(&mut budget)).map(|packet| packet[0]);
        assert!(numbers.eq(2..130));
        assert_eq!(budget.free, MAX_STAGED_BYTES);
    }

    #[test]
    fn peers_share_the_budget_and_drop_only_their_own_packets() {
        let (small, large) = ([0; 100], [0; 200]);
        let mut budget = StagingBudget::new(2 * cost(&small));
        let (mut first, mut second) = (Staged::default(), Staged::default());
        (0..2).for_each(|_| assert_eq!(first.push(&small, &mut budget), 0));

        assert_eq!(second.push(&small, &mut budget), 1);
        assert_eq!(first.push(&[0; 1000], &mut budget), 1);
        assert_eq!((first.packets.len(), second.packets.len()), (2, 0));
        assert_eq!(first.push(&large, &mut budget), 2);

        assert_eq!(first.clear(&mut budget), 1);
        assert_eq!(budget.free, 2 * cost(&small));
    }

    #[test]
    fn dead_peers_leave_room_for_the_first_packets_of_others() {
        let (packet, mut budget) = ([0; 1420], StagingBudget::default());
        let mut dead: Vec<_> = (0..5000).map(|_| Staged::default()).collect();
        for peer in &mut dead {
            (0..MAX_STAGED_PACKETS).for_each(|_| _ = peer.push(&packet, &mut budget));
        }
        let mut live = Staged::default();
        let dropped = [(); 3].map(|()| live.push(&packet, &mut budget));
        assert_eq!(dropped, [0, 0, 1]);
    }
}
