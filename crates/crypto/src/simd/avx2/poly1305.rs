//! Poly1305 of four packets at a time, in five limbs of 26 bits.
//!
//! A step takes two blocks from each packet and computes (h + m₀)r² + m₁r with one carry. The
//! messages are aligned at their ends. Until a shorter message starts, its lane gets zero blocks
//! without the 2¹²⁸ bit, which leave h at zero.

use std::arch::x86_64::*;
use std::array;
use std::hint::select_unpredictable;

use crate::simd::batch::Batch;
use crate::simd::limbs26::{self, Factor, Halves, Limbs, TOP_BIT};

pub(super) const LANES: usize = 4;
const BLOCK_LEN: usize = 16;
const STEP_LEN: usize = 2 * BLOCK_LEN;

/// # Safety
/// The batch's buffers are still borrowed.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn compute_tags(batch: &mut Batch) {
    for first in (0..batch.count).step_by(LANES) {
        let key_half =
            |word: usize| array::from_fn(|it| widen(&batch.one_time_key[word + it][first..]));
        // SAFETY: this function runs only with AVX2, and the caller keeps the buffers borrowed.
        let tag = unsafe {
            let powers = limbs26::powers(limbs26::join(key_half(0)));
            limbs26::finish(absorb(batch, first, &powers), limbs26::join(key_half(4)))
        };
        for (column, half) in batch.tag.iter_mut().zip(tag) {
            // SAFETY: the slice has four values.
            unsafe { _mm256_storeu_si256(column[first..][..LANES].as_mut_ptr().cast(), half) };
        }
    }
}

/// The accumulators of the four slots from `first` on, after their whole messages.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn absorb(batch: &Batch, first: usize, powers: &[Factor<__m256i>; 2]) -> Limbs<__m256i> {
    // SAFETY: this function runs only with AVX2.
    let step = |h, blocks, top_bits| unsafe { limbs26::step(h, blocks, top_bits, powers) };
    let len = widen(&batch.len[first..]);
    // The body is all text before the last block, which may be partial.
    let body_len: [usize; LANES] = array::from_fn(|lane| {
        batch.len[first + lane].saturating_sub(1) as usize & !(BLOCK_LEN - 1)
    });
    let last: [*const u8; LANES] =
        array::from_fn(|lane| batch.ciphertext[first + lane].wrapping_add(body_len[lane]));
    let body_lens = _mm256_and_si256(_mm256_subs_epu16(len, splat(1)), splat(!15));
    let top_bit = splat(TOP_BIT);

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
            let waiting = _mm256_cmpgt_epi64(splat(back as u64), body_lens);
            // SAFETY: each pointer is to a block of its lane's body, or to `ZEROS`.
            (
                unsafe { load(blocks) },
                _mm256_andnot_si256(waiting, top_bit),
            )
        };
        let (early, late) = (block(left), block(left - BLOCK_LEN));
        h = step(h, [early.0, late.0], [early.1, late.1]);
        left -= STEP_LEN;
    }
    while left > 0 {
        // SAFETY: every lane's body has at least `left` bytes.
        let block = |back: usize| unsafe { load(array::from_fn(|lane| last[lane].sub(back))) };
        h = step(h, [block(left), block(left - BLOCK_LEN)], [top_bit; 2]);
        left -= STEP_LEN;
    }

    // SAFETY: the room for a tag follows the text, so a whole block can be read here.
    let [low, high] = unsafe { load(last) };
    let bits = _mm256_slli_epi64::<3>(_mm256_sub_epi64(len, body_lens));
    let beyond = |bits| _mm256_sllv_epi64(splat(u64::MAX), bits);
    let text = [
        _mm256_andnot_si256(beyond(bits), low),
        _mm256_andnot_si256(beyond(_mm256_subs_epu16(bits, splat(64))), high),
    ];
    let is_empty = _mm256_cmpeq_epi64(len, splat(0));
    let associated_len = u64::from(batch.associated_len);
    let text_len = _mm256_sub_epi64(len, splat(associated_len.next_multiple_of(16)));
    let blocks = [text, [splat(associated_len), text_len]];
    step(h, blocks, [_mm256_andnot_si256(is_empty, top_bit), top_bit])
}

static ZEROS: [u8; BLOCK_LEN] = [0; BLOCK_LEN];

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn load(blocks: [*const u8; LANES]) -> Halves<__m256i> {
    // SAFETY: the caller guarantees a block behind each pointer.
    let (even, odd) = unsafe {
        (
            _mm256_loadu2_m128i(blocks[2].cast(), blocks[0].cast()),
            _mm256_loadu2_m128i(blocks[3].cast(), blocks[1].cast()),
        )
    };
    [
        _mm256_unpacklo_epi64(even, odd),
        _mm256_unpackhi_epi64(even, odd),
    ]
}

#[inline]
#[target_feature(enable = "avx2")]
fn widen(words: &[u32]) -> __m256i {
    // SAFETY: the slice has four words.
    _mm256_cvtepu32_epi64(unsafe { _mm_loadu_si128(words[..LANES].as_ptr().cast()) })
}

#[inline]
#[target_feature(enable = "avx2")]
fn splat(value: u64) -> __m256i {
    _mm256_set1_epi64x(value as i64)
}
