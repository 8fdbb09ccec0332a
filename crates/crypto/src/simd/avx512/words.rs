//! ChaCha20's operations on sixteen lanes.

use std::arch::x86_64::*;

#[cfg(miri)]
use super::for_miri::_mm512_srl_epi32;
use super::transpose_quarters;
use crate::simd::batch::BLOCK_LEN;
use crate::simd::chacha::{State, Words};

/// A mask of the first `i` bytes. Loading it spares the ports that the vectors need.
static FIRST_BYTES: [__mmask64; BLOCK_LEN + 1] = {
    let mut masks = [u64::MAX; _];
    let mut len = 0;
    while len < BLOCK_LEN {
        masks[len] = (1 << len) - 1;
        len += 1;
    }
    masks
};

impl Words for __m512i {
    const LANES: usize = 16;
    type Keystream = [__m512i; 16];

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn splat(word: u32) -> Self {
        _mm512_set1_epi32(word as i32)
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn load(words: *const u32) -> Self {
        // SAFETY: the caller guarantees sixteen valid words.
        unsafe { _mm512_loadu_si512(words.cast()) }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn store(self, words: *mut u32) {
        // SAFETY: the caller guarantees sixteen valid words.
        unsafe { _mm512_storeu_si512(words.cast(), self) }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn add(self, other: Self) -> Self {
        _mm512_add_epi32(self, other)
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn xor_rotate<const BITS: i32>(self, other: Self) -> Self {
        _mm512_rol_epi32::<BITS>(_mm512_xor_si512(self, other))
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn shift_right(self, bits: u32) -> Self {
        _mm512_srl_epi32(self, _mm_cvtsi32_si128(bits as i32))
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn permute(self, indices: Self) -> Self {
        _mm512_permutexvar_epi32(indices, self)
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn transpose(state: &State<Self>) -> Self::Keystream {
        let a = transpose_within_quarters(&state[0..]);
        let b = transpose_within_quarters(&state[4..]);
        let c = transpose_within_quarters(&state[8..]);
        let d = transpose_within_quarters(&state[12..]);
        let mut keystream = [_mm512_setzero_si512(); 16];
        for i in 0..4 {
            let blocks = transpose_quarters([a[i], b[i], c[i], d[i]]);
            for quarter in 0..4 {
                keystream[4 * quarter + i] = blocks[quarter];
            }
        }
        keystream
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    unsafe fn xor_block(
        keystream: &Self::Keystream,
        lane: usize,
        source: *const u8,
        destination: *mut u8,
        len: usize,
    ) {
        let mask = FIRST_BYTES[len.min(BLOCK_LEN)];
        // SAFETY: the caller guarantees `len` bytes, and no byte outside the mask is accessed.
        unsafe {
            let text = _mm512_maskz_loadu_epi8(mask, source.cast());
            let text = _mm512_xor_si512(text, keystream[lane]);
            _mm512_mask_storeu_epi8(destination.cast(), mask, text);
        }
    }
}

/// Transposes the 4×4 words in each 128-bit quarter of the first four rows.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose_within_quarters(rows: &[__m512i]) -> [__m512i; 4] {
    let front = [
        _mm512_unpacklo_epi32(rows[0], rows[1]),
        _mm512_unpacklo_epi32(rows[2], rows[3]),
    ];
    let back = [
        _mm512_unpackhi_epi32(rows[0], rows[1]),
        _mm512_unpackhi_epi32(rows[2], rows[3]),
    ];
    [
        _mm512_unpacklo_epi64(front[0], front[1]),
        _mm512_unpackhi_epi64(front[0], front[1]),
        _mm512_unpacklo_epi64(back[0], back[1]),
        _mm512_unpackhi_epi64(back[0], back[1]),
    ]
}
