//! ChaCha20's operations on eight lanes.

use std::arch::asm;
use std::arch::x86_64::*;

use crate::simd::chacha::{State, Words};
use crate::simd::xor;

impl Words for __m256i {
    const LANES: usize = 8;
    type Keystream = [[__m256i; 2]; 8];

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn splat(word: u32) -> Self {
        _mm256_set1_epi32(word as i32)
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn load(words: *const u32) -> Self {
        // SAFETY: the caller guarantees eight valid words.
        unsafe { _mm256_loadu_si256(words.cast()) }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn store(self, words: *mut u32) {
        // SAFETY: the caller guarantees eight valid words.
        unsafe { _mm256_storeu_si256(words.cast(), self) }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn add(self, other: Self) -> Self {
        _mm256_add_epi32(self, other)
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn xor_rotate<const BITS: i32>(self, other: Self) -> Self {
        let x = _mm256_xor_si256(self, other);
        if BITS % 8 == 0 {
            return rotate_bytes::<BITS>(x);
        }
        let right = _mm256_srl_epi32(x, _mm_cvtsi32_si128(32 - BITS));
        _mm256_or_si256(_mm256_slli_epi32::<BITS>(x), right)
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn shift_right(self, bits: u32) -> Self {
        _mm256_srl_epi32(self, _mm_cvtsi32_si128(bits as i32))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn permute(self, indices: Self) -> Self {
        _mm256_permutevar8x32_epi32(self, indices)
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn transpose(state: &State<Self>) -> Self::Keystream {
        let mut keystream = [[_mm256_setzero_si256(); 2]; 8];
        for half in 0..2 {
            let front = transpose_halves(&state[8 * half..]);
            let back = transpose_halves(&state[8 * half + 4..]);
            for lane in 0..4 {
                keystream[lane][half] = _mm256_permute2x128_si256::<0x20>(front[lane], back[lane]);
                keystream[lane + 4][half] =
                    _mm256_permute2x128_si256::<0x31>(front[lane], back[lane]);
            }
        }
        keystream
    }

    #[inline(always)]
    unsafe fn xor_block(
        keystream: &Self::Keystream,
        lane: usize,
        source: *const u8,
        destination: *mut u8,
        len: usize,
    ) {
        // SAFETY: the lane has a block of keystream, and the caller guarantees the text.
        unsafe { xor::block(keystream[lane].as_ptr().cast(), source, destination, len) }
    }

    /// Miri cannot run assembly, and gets the trait's own rounds.
    #[cfg(not(miri))]
    #[inline(always)]
    unsafe fn double_rounds<const STATES: usize>(states: &mut [State<Self>; STATES], count: usize) {
        for state in states {
            // SAFETY: the caller guarantees AVX2.
            unsafe { super::rounds::double_rounds(state, count) };
        }
    }
}

/// Shuffles that rotate each word left by zero to three bytes.
#[repr(align(32))]
pub(super) struct Rotations([[u8; 32]; 4]);

pub(super) static ROTATIONS: Rotations = {
    let mut shuffles = [[0; 32]; 4];
    let mut i = 0;
    while i < 4 * 32 {
        let (bytes, byte) = (i / 32, i % 32);
        shuffles[bytes][byte] = ((byte & 12) + (byte + 4 - bytes) % 4) as u8;
        i += 1;
    }
    Rotations(shuffles)
};

/// This is assembly because LLVM turns a shuffle of an XOR into two shuffles, and keeps the
/// patterns in registers that the state needs. Miri cannot run assembly.
#[inline]
#[target_feature(enable = "avx2")]
fn rotate_bytes<const BITS: i32>(mut x: __m256i) -> __m256i {
    let shuffle = &ROTATIONS.0[BITS as usize / 8];
    if cfg!(miri) {
        // SAFETY: the pattern has 32 bytes.
        return _mm256_shuffle_epi8(x, unsafe { _mm256_loadu_si256(shuffle.as_ptr().cast()) });
    }
    // SAFETY: the instruction reads 32 bytes of a static that never changes.
    unsafe {
        asm!(
            "vpshufb {x}, {x}, [{shuffle}]",
            x = inout(ymm_reg) x,
            shuffle = in(reg) shuffle,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    x
}

/// Transposes the 4×4 words in each 128-bit half of the first four rows.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose_halves(rows: &[__m256i]) -> [__m256i; 4] {
    let front = [
        _mm256_unpacklo_epi32(rows[0], rows[1]),
        _mm256_unpacklo_epi32(rows[2], rows[3]),
    ];
    let back = [
        _mm256_unpackhi_epi32(rows[0], rows[1]),
        _mm256_unpackhi_epi32(rows[2], rows[3]),
    ];
    [
        _mm256_unpacklo_epi64(front[0], front[1]),
        _mm256_unpackhi_epi64(front[0], front[1]),
        _mm256_unpacklo_epi64(back[0], back[1]),
        _mm256_unpackhi_epi64(back[0], back[1]),
    ]
}
