//! Decides which packets NEON takes, in place of the cost model of x86-64.
//!
//! NEON has not been timed, and aws-lc-rs overlaps scalar with vector work, which a count of
//! instructions does not show. So the kernels get only the packets on which they execute at most two
//! thirds of the library's instructions. `cargo xtask neon instructions` checks these limits.

use std::arch::aarch64::uint32x4_t;

use super::batch::{BLOCK_LEN, Direction, SortKey};
use super::chacha::Words;

/// aws-lc-rs computes three ChaCha20 blocks for any text of up to 128 bytes. The kernels compute two
/// for a text of one block, and no fewer than the library for a longer one.
pub(super) const MAX_LEN: u16 = BLOCK_LEN as u16;

/// With fewer packets, the set-up of a batch can take the count above two thirds.
pub(super) const MIN_PACKETS: usize = 24;

pub(super) struct Costs;

impl Costs {
    /// How many of the longest packets to leave to aws-lc-rs, so that no vector has idle lanes.
    #[inline]
    pub(super) fn faster_in_aws_lc(&self, order: &[SortKey], _: Direction) -> usize {
        match order.len() {
            count @ ..MIN_PACKETS => count,
            count => count % uint32x4_t::LANES,
        }
    }
}
