//! Emulates the NEON instructions that Miri lacks. None of them touches memory.

use std::arch::aarch64::{int32x4_t, int64x2_t, uint32x4_t, uint64x2_t};
use std::array;
use std::mem::transmute;

pub fn vshlq_u32(words: uint32x4_t, bits: int32x4_t) -> uint32x4_t {
    // SAFETY: these types are as long as each other, and any bits are valid.
    unsafe {
        let (words, bits): ([u32; 4], [i32; 4]) = (transmute(words), transmute(bits));
        let shifted: [u32; 4] = array::from_fn(|it| shift(words[it].into(), bits[it] as i8) as u32);
        transmute(shifted)
    }
}

pub fn vshlq_u64(words: uint64x2_t, bits: int64x2_t) -> uint64x2_t {
    // SAFETY: these types are as long as each other, and any bits are valid.
    unsafe {
        let (words, bits): ([u64; 2], [i64; 2]) = (transmute(words), transmute(bits));
        let shifted: [u64; 2] = array::from_fn(|it| shift(words[it], bits[it] as i8));
        transmute(shifted)
    }
}

pub fn vsliq_n_u32<const BITS: i32>(low: uint32x4_t, high: uint32x4_t) -> uint32x4_t {
    // SAFETY: these types are as long as each other, and any bits are valid.
    unsafe {
        let (low, high): ([u32; 4], [u32; 4]) = (transmute(low), transmute(high));
        let joined: [u32; 4] = array::from_fn(|it| high[it] << BITS | low[it] & !(!0 << BITS));
        transmute(joined)
    }
}

/// Only the lowest byte of the count matters, and a negative count shifts right.
fn shift(word: u64, bits: i8) -> u64 {
    match bits {
        0.. => word.unbounded_shl(bits.unsigned_abs().into()),
        _ => word.unbounded_shr(bits.unsigned_abs().into()),
    }
}
