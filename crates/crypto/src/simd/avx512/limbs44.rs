//! Poly1305's arithmetic in limbs of 44, 44 and 42 bits, with IFMA.
//!
//! Every function is inlined into a kernel, and is unsafe because it needs that kernel's CPU.

#![expect(
    unsafe_op_in_unsafe_fn,
    reason = "every line needs the same CPU, and none touches memory"
)]

use std::arch::x86_64::*;

#[cfg(miri)]
use super::for_miri::{_mm512_madd52hi_epu64, _mm512_madd52lo_epu64, _mm512_srlv_epi64};
use super::poly1305::{Arithmetic, Halves, add, splat};
use crate::simd::limbs26::clamp;

const LIMB_BITS: [i64; 3] = [44, 44, 42];

/// A number modulo 2¹³⁰ − 5 in each lane, lowest limb first.
type Limbs = [__m512i; 3];

/// r, r², r³ and r⁴.
pub(super) struct Powers44([Factor; 4]);

impl Arithmetic for Powers44 {
    type Limbs = Limbs;
    const TOP_BIT: i64 = 1 << 40;

    #[inline(always)]
    unsafe fn new(r: Halves) -> (Self, Limbs) {
        (Self(powers(clamp(r))), [splat(0); 3])
    }

    #[inline(always)]
    unsafe fn step(&self, h: Limbs, blocks: [Halves; 4], top_bits: [__m512i; 4]) -> Limbs {
        step(h, blocks, top_bits, &self.0)
    }

    #[inline(always)]
    unsafe fn finish(h: Limbs, s: Halves) -> Halves {
        finish(h, s)
    }
}

/// The products with `h` come last, so that the other products need not wait for the previous step.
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

/// A sum of up to four products. For each limb, `low` sums their low 52 bits and `high` the rest.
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

#[inline(always)]
unsafe fn split([low, high]: Halves, top_bit: __m512i) -> Limbs {
    let middle = _mm512_or_si512(beyond(0, low), _mm512_slli_epi64::<20>(high));
    [
        within(0, low),
        within(1, middle),
        _mm512_or_si512(_mm512_srli_epi64::<24>(high), top_bit),
    ]
}

/// The bits of `x` that fit the given limb.
#[inline(always)]
unsafe fn within(limb: usize, x: __m512i) -> __m512i {
    _mm512_and_si512(x, splat((1 << LIMB_BITS[limb]) - 1))
}

/// The bits of `x` that overflow the given limb.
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
