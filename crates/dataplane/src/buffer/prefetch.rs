//! Asks the CPU for memory that is needed soon, so that the misses of a batch overlap.
#![allow(unsafe_code)]

use std::net::IpAddr;

use arrayvec::ArrayVec;
use tightwire_packet::PrefixTable;

use crate::BATCH;

pub(crate) const CACHE_LINE: usize = 64;

#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and faults on no address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Starts to fetch what these lookups will read.
#[inline(always)]
pub(crate) fn prefetch_lookups<'a, T: 'a>(
    lookups: impl Iterator<Item = (&'a PrefixTable<T>, IpAddr)>,
) {
    let lookups: ArrayVec<_, BATCH> = lookups
        .filter(|(it, _)| it.is_large())
        .take(BATCH)
        .collect();
    for is_second in [false, true] {
        for span in (lookups.iter()).filter_map(|(it, address)| it.whereabouts(*address, is_second))
        {
            prefetch(span.start);
            prefetch(span.end);
        }
    }
}
