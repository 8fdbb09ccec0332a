//! Poly1305 of one packet in each lane of an AVX2 or NEON vector, in five limbs of 26 bits.
//!
//! On AVX2, a step takes two blocks from each packet and computes (h + m₀)r² + m₁r with one carry.
//! On NEON it takes one block. The messages are aligned at their ends. Until a shorter message
//! starts, its lane gets zero blocks without the 2¹²⁸ bit, which leave h at zero.

use std::array;
use std::hint::select_unpredictable;

#[cfg(target_arch = "x86_64")]
use super::avx2::lanes::*;
use super::batch::Batch;
use super::limbs26::{self, Factor, Limbs, TOP_BIT};
#[cfg(target_arch = "aarch64")]
use super::neon::lanes::*;

const BLOCK_LEN: usize = 16;
const STEP_LEN: usize = STEP_BLOCKS * BLOCK_LEN;

/// # Safety
/// The batch's buffers are still borrowed.
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
#[cfg_attr(target_arch = "aarch64", target_feature(enable = "neon"))]
pub(super) unsafe fn compute_tags(batch: &mut Batch) {
    for first in (0..batch.count).step_by(LANES) {
        let key_half =
            |word: usize| array::from_fn(|it| widen(&batch.one_time_key[word + it][first..]));
        // SAFETY: this function runs only with the instruction set of `Lanes`, and the caller keeps
        // the buffers borrowed.
        let tag = unsafe {
            let powers = limbs26::powers(limbs26::join(key_half(0)));
            limbs26::finish(absorb(batch, first, &powers), limbs26::join(key_half(4)))
        };
        for (column, half) in batch.tag.iter_mut().zip(tag) {
            store(&mut column[first..], half);
        }
    }
}

/// The accumulators of the `LANES` slots from `first` on, after their whole messages.
#[inline]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
#[cfg_attr(target_arch = "aarch64", target_feature(enable = "neon"))]
unsafe fn absorb(
    batch: &Batch,
    first: usize,
    powers: &[Factor<Lanes>; STEP_BLOCKS],
) -> Limbs<Lanes> {
    // SAFETY: this function runs only with the instruction set of `Lanes`.
    let step = |h, blocks, top_bits| unsafe { limbs26::step(h, blocks, top_bits, powers) };
    let len = widen(&batch.len[first..]);
    // The body is all text before the last block, which may be partial.
    let body_len: [usize; LANES] = array::from_fn(|lane| {
        batch.len[first + lane].saturating_sub(1) as usize & !(BLOCK_LEN - 1)
    });
    let last: [*const u8; LANES] =
        array::from_fn(|lane| batch.ciphertext[first + lane].wrapping_add(body_len[lane]));
    let body_lens = and(saturating_sub(len, splat(1)), splat(!15));
    let top_bit = splat(TOP_BIT);

    // Each step is given two blocks. NEON ignores the second, and the compiler drops its load.
    let mut h = [splat(0); 5];
    let mut left = body_len[0].next_multiple_of(STEP_LEN);
    while left > body_len[LANES - 1] {
        let block = |back: usize| {
            let blocks = array::from_fn(|lane| {
                select_unpredictable(
                    back <= body_len[lane],
                    last[lane].wrapping_sub(back),
                    ZEROS.as_ptr(),
                )
            });
            let waiting = is_greater(splat(back as u64), body_lens);
            // SAFETY: each pointer is to a block of its lane's text, or to `ZEROS`.
            (unsafe { load(blocks) }, clear(waiting, top_bit))
        };
        let (early, late) = (block(left), block(left - BLOCK_LEN));
        h = step(h, [early.0, late.0], [early.1, late.1]);
        left -= STEP_LEN;
    }
    while left > 0 {
        // SAFETY: every lane's body has at least `left` bytes, and a whole block follows it.
        let block = |back: usize| unsafe { load(array::from_fn(|lane| last[lane].sub(back))) };
        h = step(h, [block(left), block(left - BLOCK_LEN)], [top_bit; 2]);
        left -= STEP_LEN;
    }

    // SAFETY: the room for a tag follows the text, so a whole block can be read here.
    let [low, high] = unsafe { load(last) };
    let bits = shift_left(sub(len, body_lens), splat(3));
    let beyond = |bits| shift_left(splat(u64::MAX), bits);
    let text = [
        clear(beyond(bits), low),
        clear(beyond(saturating_sub(bits, splat(64))), high),
    ];
    let is_empty = is_equal(len, splat(0));
    let associated_len = u64::from(batch.associated_len);
    let text_len = sub(len, splat(associated_len.next_multiple_of(16)));
    let blocks = [text, [splat(associated_len), text_len]];
    if STEP_BLOCKS == 1 {
        h = step(h, blocks, [clear(is_empty, top_bit); 2]);
        return step(h, [blocks[1]; 2], [top_bit; 2]);
    }
    step(h, blocks, [clear(is_empty, top_bit), top_bit])
}

static ZEROS: [u8; BLOCK_LEN] = [0; BLOCK_LEN];
