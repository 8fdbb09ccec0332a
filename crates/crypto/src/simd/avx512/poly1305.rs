//! Poly1305 of eight packets at a time, in limbs of 44, 44 and 42 bits.
//!
//! A step takes four blocks from each packet and computes (h + m₀)r⁴ + m₁r³ + m₂r² + m₃r with one
//! carry. The messages are aligned at their ends, the block of lengths included. Until a shorter one
//! starts, its lane gets zero blocks without the 2¹²⁸ bit, which leave h at zero.
//!
//! The helpers have no `target_feature`, which would rule out `inline(always)`, and a step that is
//! called passes its vectors through memory. They are unsafe because they need the CPU of
//! [`compute_tags`].

#![expect(
    unsafe_op_in_unsafe_fn,
    reason = "every line needs the same CPU; memory accesses have their own blocks"
)]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::transpose_quarters;
use crate::simd::batch::Batch;

pub(super) const LANES: usize = 8;
const BLOCK_LEN: i64 = 16;
const STEP_LEN: i64 = 4 * BLOCK_LEN;
const LIMB_BITS: [i64; 3] = [44, 44, 42];

/// 2¹²⁸, in the highest limb.
const TOP_BIT: i64 = 1 << 40;

/// A number modulo 2¹³⁰ − 5 in each lane, lowest limb first.
type Limbs = [__m512i; 3];

/// A block in each lane: the low and the high 64 bits.
type Halves = [__m512i; 2];

/// # Safety
/// The batch's buffers are still borrowed.
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512ifma")]
pub(super) unsafe fn compute_tags(batch: &mut Batch) {
    for first in (0..batch.count).step_by(LANES) {
        let powers = powers(clamp(key_half(batch, first, 0)));
        // SAFETY: the caller vouches for the buffers.
        let h = unsafe { absorb(batch, first, &powers) };
        let tag = finish(h, key_half(batch, first, 4));
        for (column, half) in batch.tag.iter_mut().zip(tag) {
            // SAFETY: the slice has eight values.
            unsafe { _mm512_storeu_si512(column[first..][..LANES].as_mut_ptr().cast(), half) };
        }
    }
}

/// The accumulators of the eight slots from `first` on, after their whole messages.
#[inline(always)]
unsafe fn absorb(batch: &Batch, first: usize, powers: &[Factor; 4]) -> Limbs {
    let texts = Texts::new(batch, first);
    let message_len = |lane: usize| ((i64::from(batch.len[first + lane]) + 15) & !15) + BLOCK_LEN;
    let (longest, shortest) = (message_len(0), message_len(LANES - 1));

    let mut h = [splat(0); 3];
    let mut left = (longest + STEP_LEN - 1) & !(STEP_LEN - 1);
    while left > shortest.max(STEP_LEN) {
        // SAFETY: the caller vouches for the buffers.
        let (blocks, top_bits) = unsafe { texts.load_edge(left) };
        h = step(h, blocks, top_bits, powers);
        left -= STEP_LEN;
    }
    while left > STEP_LEN {
        // SAFETY: the slots are sorted, so every message has started, and this is not the last step.
        let blocks = unsafe { texts.load_inside(left) };
        h = step(h, blocks, [splat(TOP_BIT); 4], powers);
        left -= STEP_LEN;
    }

    // SAFETY: the caller vouches for the buffers.
    let (mut blocks, top_bits) = unsafe { texts.load_edge(STEP_LEN) };
    let associated_len = batch.associated_len;
    let text_start = splat(associated_len.next_multiple_of(16).into());
    blocks[3] = [splat(associated_len.into()), sub(texts.len, text_start)];
    step(h, blocks, top_bits, powers)
}

/// Eight ciphertexts. Each one's message is the text, padding, and a block of lengths.
struct Texts {
    len: __m512i,
    message_len: __m512i,
    message_ends: [*const u8; LANES],
}

impl Texts {
    #[inline(always)]
    unsafe fn new(batch: &Batch, first: usize) -> Texts {
        let len = widen(&batch.len[first..]);
        let message_len = _mm512_and_si512(add(len, splat(15 + BLOCK_LEN)), splat(!15));
        let mut message_ends = [std::ptr::null(); LANES];
        for (slot, end) in (first..).zip(&mut message_ends) {
            let padded_len = (batch.len[slot] as usize + 15) & !15;
            *end = batch.ciphertext[slot].wrapping_add(padded_len + BLOCK_LEN as usize);
        }
        Texts {
            len,
            message_len,
            message_ends,
        }
    }

    /// The four blocks that start `left` bytes before each message's end. All of them must be text.
    #[inline(always)]
    unsafe fn load_inside(&self, left: i64) -> [Halves; 4] {
        let mut rows = [splat(0); LANES];
        for (row, end) in rows.iter_mut().zip(self.message_ends) {
            // SAFETY: the caller vouches that these 64 bytes are text.
            *row = unsafe { _mm512_loadu_si512(end.wrapping_sub(left as usize).cast()) };
        }
        transpose(rows)
    }

    /// The same with zeros for all that is not text, and the top bit of each block.
    #[inline(always)]
    unsafe fn load_edge(&self, left: i64) -> ([Halves; 4], [__m512i; 4]) {
        let offset = sub(self.message_len, splat(left));
        let before_start = _mm512_max_epi64(sub(splat(0), offset), splat(0));
        // A shift by 64 or more gives zero.
        let from_start = _mm512_sllv_epi64(splat(-1), before_start);
        let from_end = _mm512_sllv_epi64(splat(-1), sub(self.len, offset));
        let masks: [__mmask64; LANES] = transmute(_mm512_andnot_si512(from_end, from_start));

        let mut rows = [splat(0); LANES];
        for lane in 0..LANES {
            let address = self.message_ends[lane].wrapping_sub(left as usize);
            // SAFETY: the mask has only bytes of the text, and no other byte is accessed.
            rows[lane] = unsafe { _mm512_maskz_loadu_epi8(masks[lane], address.cast()) };
        }
        let mut top_bits = [splat(0); 4];
        for (block, top_bit) in (0..).zip(&mut top_bits) {
            let has_started = _mm512_cmple_epi64_mask(before_start, splat(block * BLOCK_LEN));
            *top_bit = _mm512_maskz_mov_epi64(has_started, splat(TOP_BIT));
        }
        (transpose(rows), top_bits)
    }
}

/// From one packet in each vector to one packet in each lane.
#[inline(always)]
unsafe fn transpose(rows: [__m512i; LANES]) -> [Halves; 4] {
    let (mut low, mut high) = ([splat(0); 4], [splat(0); 4]);
    for pair in 0..4 {
        low[pair] = _mm512_unpacklo_epi64(rows[2 * pair], rows[2 * pair + 1]);
        high[pair] = _mm512_unpackhi_epi64(rows[2 * pair], rows[2 * pair + 1]);
    }
    let ([l0, l1, l2, l3], [h0, h1, h2, h3]) = (transpose_quarters(low), transpose_quarters(high));
    [[l0, h0], [l1, h1], [l2, h2], [l3, h3]]
}

/// The products with `h` come last, so that the others need not wait for the previous step.
#[inline(always)]
unsafe fn step(
    h: Limbs,
    blocks: [Halves; 4],
    top_bits: [__m512i; 4],
    [r1, r2, r3, r4]: &[Factor; 4],
) -> Limbs {
    let first = split(blocks[0], top_bits[0]);
    Sum::zero()
        .plus(split(blocks[3], top_bits[3]), r1)
        .plus(split(blocks[2], top_bits[2]), r2)
        .plus(split(blocks[1], top_bits[1]), r3)
        .plus(add_limbs(h, first), r4)
        .carry()
}

/// r, r², r³ and r⁴.
#[inline(always)]
unsafe fn powers(r: Halves) -> [Factor; 4] {
    let r = split(r, splat(0));
    let r1 = Factor::new(r);
    let square = Sum::zero().plus(r, &r1).carry();
    let r2 = Factor::new(square);
    let r3 = Factor::new(Sum::zero().plus(square, &r1).carry());
    let r4 = Factor::new(Sum::zero().plus(square, &r2).carry());
    [r1, r2, r3, r4]
}

/// A power of r. Its two upper limbs come first, times 20, for the products that pass 2¹³².
struct Factor([__m512i; 5]);

impl Factor {
    #[inline(always)]
    unsafe fn new([r0, r1, r2]: Limbs) -> Factor {
        let zero = splat(0);
        let (wrapped1, wrapped2) = (add_times(zero, r1, 20), add_times(zero, r2, 20));
        Factor([wrapped1, wrapped2, r0, r1, r2])
    }
}

/// Up to four products. For each limb, the sum of their low 52 bits and the sum of the rest.
///
/// A carried limb is less than 2¹⁷ over its width, and adding a block at most doubles it. So all that
/// is multiplied is under 2⁴⁹, `low` stays under 2⁵⁶, and `high` under 2⁴², 2⁴² and 2³⁹.
struct Sum {
    low: Limbs,
    high: Limbs,
}

impl Sum {
    #[inline(always)]
    unsafe fn zero() -> Sum {
        Sum {
            low: [splat(0); 3],
            high: [splat(0); 3],
        }
    }

    #[inline(always)]
    unsafe fn plus(mut self, x: Limbs, Factor(factor): &Factor) -> Sum {
        for (i, limb) in x.into_iter().enumerate() {
            for k in 0..3 {
                self.low[k] = _mm512_madd52lo_epu64(self.low[k], limb, factor[2 + k - i]);
                self.high[k] = _mm512_madd52hi_epu64(self.high[k], limb, factor[2 + k - i]);
            }
        }
        self
    }

    /// Carries from all limbs at once.
    #[inline(always)]
    unsafe fn carry(self) -> Limbs {
        let Sum { low, high } = self;
        // A high part is worth 2⁸ in the next limb. The last is worth 2¹⁴⁰, which is 5 × 2¹⁰.
        let wide = [
            add_times(low[0], high[2], 5 << 10),
            add(low[1], _mm512_slli_epi64::<8>(high[0])),
            add(low[2], _mm512_slli_epi64::<8>(high[1])),
        ];
        [
            add_times(within(0, wide[0]), beyond(2, wide[2]), 5),
            add(within(1, wide[1]), beyond(0, wide[0])),
            add(within(2, wide[2]), beyond(1, wide[1])),
        ]
    }
}

/// (h mod p + s) mod 2¹²⁸, for h under 2p.
#[inline(always)]
unsafe fn finish(h: Limbs, s: Halves) -> Halves {
    // h + 5 reaches 2¹³⁰ exactly if h ≥ p, and then h − p has the low bits of h + 5.
    let mut reaches_p = splat(5);
    for (i, limb) in h.into_iter().enumerate() {
        reaches_p = beyond(i, add(limb, reaches_p));
    }
    let [low, middle, high] = add_limbs(h, split(s, splat(0)));
    let low = add_times(low, reaches_p, 5);
    let middle = add(middle, beyond(0, low));
    let high = add(high, beyond(1, middle));
    [
        _mm512_or_si512(within(0, low), _mm512_slli_epi64::<44>(middle)),
        _mm512_or_si512(
            _mm512_srli_epi64::<20>(within(1, middle)),
            _mm512_slli_epi64::<24>(high),
        ),
    ]
}

/// Four words of the one-time keys, from `word` on: r or s.
#[inline(always)]
unsafe fn key_half(batch: &Batch, first: usize, word: usize) -> Halves {
    let mut halves = [splat(0); 2];
    for (half, columns) in halves.iter_mut().zip(batch.one_time_key[word..].chunks(2)) {
        let upper = _mm512_slli_epi64::<32>(widen(&columns[1][first..]));
        *half = _mm512_or_si512(widen(&columns[0][first..]), upper);
    }
    halves
}

#[inline(always)]
unsafe fn clamp([low, high]: Halves) -> Halves {
    [
        _mm512_and_si512(low, splat(0x0fff_fffc_0fff_ffff)),
        _mm512_and_si512(high, splat(0x0fff_fffc_0fff_fffc)),
    ]
}

#[inline(always)]
unsafe fn split([low, high]: Halves, top_bit: __m512i) -> Limbs {
    let middle = _mm512_or_si512(beyond(0, low), _mm512_slli_epi64::<20>(high));
    [
        within(0, low),
        within(1, middle),
        _mm512_or_si512(_mm512_srli_epi64::<24>(high), top_bit),
    ]
}

#[inline(always)]
unsafe fn widen(words: &[u32]) -> __m512i {
    // SAFETY: the slice has eight words.
    _mm512_cvtepu32_epi64(unsafe { _mm256_loadu_si256(words[..LANES].as_ptr().cast()) })
}

/// The bits of `x` that fit the given limb.
#[inline(always)]
unsafe fn within(limb: usize, x: __m512i) -> __m512i {
    _mm512_and_si512(x, splat((1 << LIMB_BITS[limb]) - 1))
}

/// The bits of `x` that do not.
#[inline(always)]
unsafe fn beyond(limb: usize, x: __m512i) -> __m512i {
    _mm512_srlv_epi64(x, splat(LIMB_BITS[limb]))
}

/// `sum + x * factor`, for a product under 2⁵².
#[inline(always)]
unsafe fn add_times(sum: __m512i, x: __m512i, factor: i64) -> __m512i {
    _mm512_madd52lo_epu64(sum, x, splat(factor))
}

#[inline(always)]
unsafe fn add_limbs(a: Limbs, b: Limbs) -> Limbs {
    [add(a[0], b[0]), add(a[1], b[1]), add(a[2], b[2])]
}

#[inline(always)]
unsafe fn add(a: __m512i, b: __m512i) -> __m512i {
    _mm512_add_epi64(a, b)
}

#[inline(always)]
unsafe fn sub(a: __m512i, b: __m512i) -> __m512i {
    _mm512_sub_epi64(a, b)
}

#[inline(always)]
unsafe fn splat(value: i64) -> __m512i {
    _mm512_set1_epi64(value)
}
