//! A cost model that decides which packets of a batch are faster in aws-lc-rs.
//!
//! aws-lc-rs overlaps scalar Poly1305 with vector ChaCha20, so it catches up on long packets. The
//! kernels lose where their lanes are idle: a Poly1305 group takes as long as its longest packet.
//!
//! Times are in picoseconds, fitted to the cipher benchmark. Only their ratios matter.

use super::batch::{Direction, SortKey};
use crate::MAX_BATCH;

/// With fewer packets, the two ChaCha20 vectors that every batch needs cost more than they save.
pub(super) const MIN_PACKETS: usize = 3;

/// Up to this length, the kernels win on any batch of `MIN_PACKETS`, so no estimate is needed.
const ALWAYS_FASTER_LEN: u32 = 128;

const AWS_LC_SEAL: Time = Time::new(200_000, 430);
const AWS_LC_OPEN: Time = Time::new(140_000, 425);

/// A time that grows with a text's length.
#[derive(Clone, Copy)]
pub(super) struct Time {
    fixed: i64,
    per_byte: i64,
}

impl Time {
    pub(super) const fn new(fixed: i64, per_byte: i64) -> Time {
        Time { fixed, per_byte }
    }

    fn of(self, entry: SortKey) -> i64 {
        self.fixed + self.per_byte * i64::from(entry.len())
    }
}

/// The running times of one back end's kernels.
pub(super) struct Costs {
    /// Once for a batch: mostly the idle lanes of the last ChaCha20 vectors.
    pub(super) batch: i64,
    /// ChaCha20 of one packet.
    pub(super) packet: Time,
    /// Poly1305 of one group, by its longest packet.
    pub(super) group: Time,
    /// Packets in a group.
    pub(super) group_size: usize,
}

impl Costs {
    /// How many of the longest packets to leave to aws-lc-rs. `order` is sorted.
    #[inline]
    pub(super) fn faster_in_aws_lc(&self, order: &[SortKey], direction: Direction) -> usize {
        if order.len() < MIN_PACKETS {
            order.len()
        } else if order[0].len() <= ALWAYS_FASTER_LEN {
            0
        } else {
            self.cheapest_split(order, direction)
        }
    }

    /// Adds packets to the kernels' share from the shortest on, and keeps the share that saves most.
    fn cheapest_split(&self, order: &[SortKey], direction: Direction) -> usize {
        let aws_lc = match direction {
            Direction::Seal => AWS_LC_SEAL,
            Direction::Open => AWS_LC_OPEN,
        };
        // The time for all groups, if the first starts at this index.
        let mut groups_from = [0; MAX_BATCH];
        let mut saved_before_groups = -self.batch;
        let (mut most_saved, mut split) = (0, order.len());
        for (first, &entry) in order.iter().enumerate().rev() {
            let later_groups = groups_from.get(first + self.group_size).unwrap_or(&0);
            groups_from[first] = self.group.of(entry) + later_groups;
            saved_before_groups += aws_lc.of(entry) - self.packet.of(entry);
            let saved = saved_before_groups - groups_from[first];
            if saved > most_saved {
                (most_saved, split) = (saved, first);
            }
        }
        split
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{Kernels, avx2, avx512};

    /// `runs` are counts and lengths, longest first.
    fn in_aws_lc(kernels: &Kernels, direction: Direction, runs: &[(usize, u16)]) -> usize {
        let lengths = runs.iter().flat_map(|&(count, len)| vec![len; count]);
        let order = lengths.enumerate().map(|(i, len)| SortKey::new(i, len));
        (kernels.costs).faster_in_aws_lc(&order.collect::<Vec<_>>(), direction)
    }

    #[test]
    fn few_packets_go_to_the_library_and_many_short_ones_do_not() {
        for kernels in [
            &avx2::KERNELS,
            &avx512::KERNELS,
            &avx512::KERNELS_WITHOUT_IFMA,
        ] {
            for direction in [Direction::Seal, Direction::Open] {
                let in_aws_lc = |runs| in_aws_lc(kernels, direction, runs);
                assert_eq!(in_aws_lc(&[]), 0);
                assert_eq!(in_aws_lc(&[(1, 48)]), 1);
                assert_eq!(in_aws_lc(&[(2, 1424)]), 2);
                assert_eq!(in_aws_lc(&[(4, 48)]), 0);
                assert_eq!(in_aws_lc(&[(24, 576), (40, 48)]), 0);
            }
        }
    }

    #[test]
    fn avx2_leaves_long_packets_and_odd_ones_out() {
        let sealed = |runs| in_aws_lc(&avx2::KERNELS, Direction::Seal, runs);
        assert_eq!(sealed(&[(64, 65535)]), 64);
        assert_eq!(sealed(&[(1, 8928), (15, 48)]), 1);
        assert_eq!(sealed(&[(9, 576)]), 1);
        assert_eq!(sealed(&[(64, 1424)]), 0);
        let opened = |runs| in_aws_lc(&avx2::KERNELS, Direction::Open, runs);
        assert_eq!(opened(&[(8, 1424), (56, 48)]), 0);
        assert_eq!(opened(&[(8, 8928), (56, 48)]), 8);
    }

    #[test]
    fn avx512_keeps_long_packets_that_fill_its_lanes() {
        for direction in [Direction::Seal, Direction::Open] {
            assert_eq!(in_aws_lc(&avx512::KERNELS, direction, &[(8, 8928)]), 0);
        }
    }
}
