//! Emulates the AVX-512 instructions that Miri lacks. None of them touches memory.

use std::arch::x86_64::{__m128i, __m512i};
use std::mem::transmute;

const LOW_52: u64 = (1 << 52) - 1;

pub fn _mm512_srl_epi32(words: __m512i, bits: __m128i) -> __m512i {
    // SAFETY: these types are as long as each other, and any bits are valid.
    unsafe {
        let (words, [bits, ..]): ([u32; 16], [u32; 4]) = (transmute(words), transmute(bits));
        transmute(words.map(|word| word.unbounded_shr(bits)))
    }
}

pub fn _mm512_sllv_epi64(words: __m512i, bits: __m512i) -> __m512i {
    each([words, bits], |[word, bits]| {
        word.unbounded_shl(bits.min(64) as u32)
    })
}

pub fn _mm512_srlv_epi64(words: __m512i, bits: __m512i) -> __m512i {
    each([words, bits], |[word, bits]| {
        word.unbounded_shr(bits.min(64) as u32)
    })
}

pub fn _mm512_madd52lo_epu64(sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    each([sum, a, b], |[sum, a, b]| {
        sum.wrapping_add(product(a, b) as u64 & LOW_52)
    })
}

pub fn _mm512_madd52hi_epu64(sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    each([sum, a, b], |[sum, a, b]| {
        sum.wrapping_add((product(a, b) >> 52) as u64)
    })
}

fn product(a: u64, b: u64) -> u128 {
    u128::from(a & LOW_52) * u128::from(b & LOW_52)
}

fn each<const N: usize>(vectors: [__m512i; N], lane: fn([u64; N]) -> u64) -> __m512i {
    // SAFETY: these types are as long as each other, and any bits are valid.
    unsafe {
        let vectors: [[u64; 8]; N] = vectors.map(|it| transmute(it));
        let lanes: [u64; 8] = std::array::from_fn(|at| lane(vectors.map(|it| it[at])));
        transmute(lanes)
    }
}
