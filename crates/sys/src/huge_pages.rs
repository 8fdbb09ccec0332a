//! Asks for transparent huge pages.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;

use rustix::mm::{Advice, madvise};

/// If Linux has none or refuses, the memory gets small pages, which costs only time.
pub fn prefer_huge_pages(addresses: Range<usize>) {
    let start = ptr::without_provenance_mut(addresses.start);
    // SAFETY: this advice changes neither the contents nor the protection of any memory.
    let _ = unsafe { madvise(start, addresses.len(), Advice::LinuxHugepage) };
}
