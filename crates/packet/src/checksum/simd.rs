//! The checksum loop compiled for AVX2 and AVX-512, and chosen at run time.
#![allow(unsafe_code)]

/// Returns `None` on a CPU with neither.
#[inline]
pub(super) fn sum(bytes: &[u8]) -> Option<u64> {
    if is_x86_feature_detected!("avx512f") {
        // SAFETY: the CPU has AVX-512F.
        Some(unsafe { avx512(bytes) })
    } else if is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2.
        Some(unsafe { avx2(bytes) })
    } else {
        None
    }
}

#[target_feature(enable = "avx512f")]
fn avx512(bytes: &[u8]) -> u64 {
    super::sum_long(bytes)
}

#[target_feature(enable = "avx2")]
fn avx2(bytes: &[u8]) -> u64 {
    super::sum_long(bytes)
}
