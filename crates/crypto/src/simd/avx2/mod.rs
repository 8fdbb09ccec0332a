//! AVX2: eight ChaCha20 blocks, or the Poly1305 of four packets, at a time.

pub(super) mod lanes;
mod lockstep;
#[cfg(not(miri))]
pub(super) mod products;
#[cfg(not(miri))]
mod rounds;
mod words;

use std::arch::x86_64::__m256i;
use std::ops::Range;

use super::batch::Batch;
use super::costs::{Costs, Time};
use super::{Kernels, chacha, poly1305};

pub(super) static KERNELS: Kernels = Kernels {
    is_supported: || is_x86_feature_detected!("avx2"),
    derive_one_time_keys,
    apply_keystream,
    compute_tags: poly1305::compute_tags,
    costs: Costs {
        batch: 200_000,
        packet: Time::new(20_000, 330),
        group: Time::new(80_000, 500),
        group_size: lanes::LANES,
    },
};

/// One state fills all sixteen registers.
const STATES: usize = 1;

#[target_feature(enable = "avx2")]
fn derive_one_time_keys(batch: &mut Batch) {
    // SAFETY: this function runs only with AVX2.
    unsafe { chacha::derive_one_time_keys::<__m256i, STATES>(batch) }
}

/// Takes groups of equally long texts in lockstep, and the texts between them by a list of blocks.
#[target_feature(enable = "avx2")]
unsafe fn apply_keystream(batch: &mut Batch) {
    let mut slot = 0;
    while slot < batch.count {
        let group = (slot..batch.count).find(|&first| lockstep::fits(batch, first));
        let end = group.unwrap_or(batch.count);
        // SAFETY: the caller keeps the buffers borrowed, and the group fits.
        unsafe {
            if slot < end {
                apply_listed(batch, slot..end);
            }
            if let Some(first) = group {
                lockstep::apply_keystream(batch, first);
            }
        }
        slot = end + lockstep::GROUP;
    }
}

#[inline(never)]
#[target_feature(enable = "avx2")]
unsafe fn apply_listed(batch: &mut Batch, slots: Range<usize>) {
    // SAFETY: this function runs only with AVX2, and the caller keeps the buffers borrowed.
    unsafe { chacha::apply_keystream::<__m256i, STATES>(batch, slots) }
}
