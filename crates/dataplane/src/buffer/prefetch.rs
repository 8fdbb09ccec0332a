//! Asks the CPU for memory that is needed soon, so that the misses of a batch overlap.

use std::net::IpAddr;

use arrayvec::ArrayVec;
pub(crate) use tightwire_crypto::prefetch;
use tightwire_packet::PrefixTable;

use crate::BATCH;

pub(crate) const CACHE_LINE: usize = 64;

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
