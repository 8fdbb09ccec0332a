//! Poly1305 of four packets at a time, in five limbs of 26 bits.
//!
//! A step takes two blocks from each packet and computes (h + m₀)r² + m₁r with one carry. The
//! messages are aligned at their ends. Until a shorter one starts, its lane gets zero blocks without
//! the 2¹²⁸ bit, which leave h at zero.

use std::arch::x86_64::*;
use std::array;
use std::hint::{black_box, select_unpredictable};

use crate::simd::batch::Batch;

pub(super) const LANES: usize = 4;
const BLOCK_LEN: usize = 16;
const STEP_LEN: usize = 2 * BLOCK_LEN;

/// A number modulo 2¹³⁰ − 5 in each lane, lowest limb first.
type Limbs = [__m256i; 5];

/// A block in each lane: the low and the high 64 bits.
type Halves = [__m256i; 2];

/// # Safety
/// The batch's buffers are still borrowed.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn compute_tags(batch: &mut Batch) {
    for first in (0..batch.count).step_by(LANES) {
        let key: [__m256i; 8] = array::from_fn(|word| widen(&batch.one_time_key[word][first..]));
        let r = split(clamp(&key), splat(0));
        let once = Factor::new(r);
        let powers = [
            Factor::new(carry(once.multiply_add(r, [splat(0); 5]))),
            once,
        ];
        // Where it can see that the limbs are short, LLVM drops the masks that mark 32-bit
        // multiplications, and then emits 64-bit ones in the loops.
        let powers = black_box(&powers);
        // SAFETY: the caller vouches for the buffers.
        let h = unsafe { absorb(batch, first, powers) };
        for (column, half) in batch.tag.iter_mut().zip(finish(h, &key[4..])) {
            // SAFETY: the slice has four values.
            unsafe { _mm256_storeu_si256(column[first..][..LANES].as_mut_ptr().cast(), half) };
        }
    }
}

/// The accumulators of the four slots from `first` on, after their whole messages.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn absorb(batch: &Batch, first: usize, powers: &[Factor; 2]) -> Limbs {
    let len = widen(&batch.len[first..]);
    // The body is all text before the last block, which may be partial.
    let body_len: [usize; LANES] = array::from_fn(|lane| {
        batch.len[first + lane].saturating_sub(1) as usize & !(BLOCK_LEN - 1)
    });
    let last: [*const u8; LANES] =
        array::from_fn(|lane| batch.ciphertext[first + lane].wrapping_add(body_len[lane]));
    let body_lens = _mm256_and_si256(_mm256_subs_epu16(len, splat(1)), splat(!15));
    let top_bit = splat(1 << 24);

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
            split(
                unsafe { load(blocks) },
                _mm256_andnot_si256(waiting, top_bit),
            )
        };
        h = step(h, block(left), block(left - BLOCK_LEN), powers);
        left -= STEP_LEN;
    }
    while left > 0 {
        // SAFETY: every lane's body has at least `left` bytes.
        let block = |back: usize| unsafe {
            split(load(array::from_fn(|lane| last[lane].sub(back))), top_bit)
        };
        h = step(h, block(left), block(left - BLOCK_LEN), powers);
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
    step(
        h,
        split(text, _mm256_andnot_si256(is_empty, top_bit)),
        split([splat(associated_len), text_len], top_bit),
        powers,
    )
}

static ZEROS: [u8; BLOCK_LEN] = [0; BLOCK_LEN];

/// Limbs of `h` + `first` stay under 2²⁸ and those of a factor under 2²⁹, so ten products fit.
#[inline]
#[target_feature(enable = "avx2")]
fn step(h: Limbs, first: Limbs, second: Limbs, [squared, once]: &[Factor; 2]) -> Limbs {
    let sum = once.multiply_add(second, [splat(0); 5]);
    carry(squared.multiply_add(array::from_fn(|i| add(h[i], first[i])), sum))
}

/// A power of r. Its four upper limbs come first, times five, for the products that pass 2¹³⁰.
struct Factor([__m256i; 9]);

impl Factor {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn new(r: Limbs) -> Factor {
        Factor(array::from_fn(|i| {
            if i < 4 {
                times_five(r[i + 1])
            } else {
                r[i - 4]
            }
        }))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn multiply_add(&self, x: Limbs, mut sum: Limbs) -> Limbs {
        for (i, limb) in x.into_iter().enumerate() {
            for (sum, factor) in sum.iter_mut().zip(&self.0[4 - i..]) {
                *sum = add(*sum, _mm256_mul_epu32(limb, *factor));
            }
        }
        sum
    }
}

/// Brings limbs 0, 2 and 3 under 2²⁶, and the others to at most 2¹¹ more, in two chains.
#[inline]
#[target_feature(enable = "avx2")]
fn carry(mut h: Limbs) -> Limbs {
    for from in [3, 0, 4, 1, 2, 0, 3] {
        let excess = _mm256_srli_epi64::<26>(h[from]);
        let to = (from + 1) % 5;
        h[from] = low_limb(h[from]);
        h[to] = add(h[to], if to == 0 { times_five(excess) } else { excess });
    }
    h
}

/// (h mod p + s) mod 2¹²⁸, for h under 2p.
#[inline]
#[target_feature(enable = "avx2")]
fn finish(h: Limbs, s: &[__m256i]) -> Halves {
    // h + 5 reaches 2¹³⁰ exactly if h ≥ p, and then h − p has the low bits of h + 5.
    let mut reaches_p = splat(5);
    for limb in h {
        reaches_p = _mm256_srli_epi64::<26>(add(limb, reaches_p));
    }
    let mut words = [
        add(
            _mm256_slli_epi64::<26>(h[1]),
            add(h[0], times_five(reaches_p)),
        ),
        _mm256_slli_epi64::<20>(h[2]),
        _mm256_slli_epi64::<14>(h[3]),
        _mm256_slli_epi64::<8>(h[4]),
    ];
    let mut excess = splat(0);
    for (word, s) in words.iter_mut().zip(s) {
        *word = add(add(*word, *s), excess);
        excess = _mm256_srli_epi64::<32>(*word);
    }
    join(&words)
}

#[inline]
#[target_feature(enable = "avx2")]
fn clamp(words: &[__m256i]) -> Halves {
    let [low, high] = join(words);
    [
        _mm256_and_si256(low, splat(0x0fff_fffc_0fff_ffff)),
        _mm256_and_si256(high, splat(0x0fff_fffc_0fff_fffc)),
    ]
}

/// Packs the low 32 bits of the first four words.
#[inline]
#[target_feature(enable = "avx2")]
fn join(words: &[__m256i]) -> Halves {
    let pair =
        |i: usize| _mm256_blend_epi32::<0xaa>(words[i], _mm256_slli_epi64::<32>(words[i + 1]));
    [pair(0), pair(2)]
}

#[inline]
#[target_feature(enable = "avx2")]
fn split([low, high]: Halves, top_bit: __m256i) -> Limbs {
    [
        low_limb(low),
        low_limb(_mm256_srli_epi64::<26>(low)),
        low_limb(_mm256_or_si256(
            _mm256_srli_epi64::<52>(low),
            _mm256_slli_epi64::<12>(high),
        )),
        low_limb(_mm256_srli_epi64::<14>(high)),
        _mm256_or_si256(_mm256_srli_epi64::<40>(high), top_bit),
    ]
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn load(blocks: [*const u8; LANES]) -> Halves {
    // SAFETY: the caller vouches for a block behind each pointer.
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
fn low_limb(x: __m256i) -> __m256i {
    _mm256_and_si256(x, splat((1 << 26) - 1))
}

#[inline]
#[target_feature(enable = "avx2")]
fn times_five(x: __m256i) -> __m256i {
    add(x, _mm256_slli_epi64::<2>(x))
}

#[inline]
#[target_feature(enable = "avx2")]
fn add(a: __m256i, b: __m256i) -> __m256i {
    _mm256_add_epi64(a, b)
}

#[inline]
#[target_feature(enable = "avx2")]
fn splat(value: u64) -> __m256i {
    _mm256_set1_epi64x(value as i64)
}
