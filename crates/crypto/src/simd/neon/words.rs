//! ChaCha20's operations on four lanes.

use std::arch::aarch64::*;

#[cfg(miri)]
use super::for_miri::{vshlq_u32, vsliq_n_u32};
use crate::simd::chacha::{State, Words};
use crate::simd::xor;

impl Words for uint32x4_t {
    const LANES: usize = 4;
    type Keystream = [[uint32x4_t; 4]; 4];

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn splat(word: u32) -> Self {
        vdupq_n_u32(word)
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn load(words: *const u32) -> Self {
        // SAFETY: the caller guarantees four valid words.
        unsafe { vld1q_u32(words) }
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn store(self, words: *mut u32) {
        // SAFETY: the caller guarantees four valid words.
        unsafe { vst1q_u32(words, self) }
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn add(self, other: Self) -> Self {
        vaddq_u32(self, other)
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn xor_rotate<const BITS: i32>(self, other: Self) -> Self {
        let x = veorq_u32(self, other);
        match BITS {
            16 => vreinterpretq_u32_u16(vrev32q_u16(vreinterpretq_u16_u32(x))),
            8 => pick_bytes(x, vaddq_u32(word_starts(), vdupq_n_u32(0x0201_0003))),
            _ => vsliq_n_u32::<BITS>(vshlq_u32(x, vdupq_n_s32(BITS - 32)), x),
        }
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn shift_right(self, bits: u32) -> Self {
        vshlq_u32(self, vdupq_n_s32(-(bits as i32)))
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn permute(self, indices: Self) -> Self {
        let starts = vmulq_n_u32(vandq_u32(indices, vdupq_n_u32(3)), 0x0404_0404);
        pick_bytes(self, vaddq_u32(starts, vdupq_n_u32(0x0302_0100)))
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn transpose(state: &State<Self>) -> Self::Keystream {
        let mut keystream = [[vdupq_n_u32(0); 4]; 4];
        for (quarter, &[a, b, c, d]) in state.as_chunks().0.iter().enumerate() {
            let front = [vzip1q_u32(a, c), vzip1q_u32(b, d)];
            let back = [vzip2q_u32(a, c), vzip2q_u32(b, d)];
            keystream[0][quarter] = vzip1q_u32(front[0], front[1]);
            keystream[1][quarter] = vzip2q_u32(front[0], front[1]);
            keystream[2][quarter] = vzip1q_u32(back[0], back[1]);
            keystream[3][quarter] = vzip2q_u32(back[0], back[1]);
        }
        keystream
    }

    #[inline]
    #[target_feature(enable = "neon")]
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
}

/// For each byte, the index of its word's first byte.
#[inline]
#[target_feature(enable = "neon")]
fn word_starts() -> uint32x4_t {
    // SAFETY: the array has four words.
    unsafe { vld1q_u32([0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c].as_ptr()) }
}

/// Each byte of `indices` names a byte of `words`.
#[inline]
#[target_feature(enable = "neon")]
fn pick_bytes(words: uint32x4_t, indices: uint32x4_t) -> uint32x4_t {
    let (bytes, indices) = (vreinterpretq_u8_u32(words), vreinterpretq_u8_u32(indices));
    vreinterpretq_u32_u8(vqtbl1q_u8(bytes, indices))
}
