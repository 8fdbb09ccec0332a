//! Payloads that a receiver can check at the cost of one comparison.

use std::sync::LazyLock;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// The period is a prime, so that swapped buffers or segments never hold equal bytes.
const PERIOD: usize = 262_139;
pub(super) const MAX_LENGTH: usize = 128 * 1024;

/// `length` bytes, at most 128 KiB, from `offset` in an endless pseudo-random sequence.
pub fn pattern(offset: u64, length: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut bytes = vec![0; PERIOD];
        StdRng::seed_from_u64(0).fill_bytes(&mut bytes);
        bytes.extend_from_within(..MAX_LENGTH);
        bytes
    });
    &BYTES[(offset % PERIOD as u64) as usize..][..length]
}
