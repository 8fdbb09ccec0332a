//! Anonymous memory mappings.

use std::io;
use std::ptr::null_mut;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

/// An untouched mapping. It counts against address-space and commit limits, but is never resident.
pub struct Mapping(*mut u8, usize);

// SAFETY: nothing reads or writes the pages.
unsafe impl Send for Mapping {}

impl Mapping {
    pub fn new(bytes: usize) -> io::Result<Self> {
        Ok(Self(map(bytes)?, bytes))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `map` created this mapping, and nothing refers to it.
        unsafe { unmap(self.0, self.1) };
    }
}

pub(super) fn map(bytes: usize) -> io::Result<*mut u8> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses an unused address range.
    Ok(unsafe { mmap_anonymous(null_mut(), bytes, access, MapFlags::PRIVATE) }?.cast())
}

/// Only the pages that are written become resident. Where transparent huge pages are `always` on,
/// as on Debian, one byte would otherwise make 2 MiB resident.
pub(super) fn map_sparse(bytes: usize) -> io::Result<*mut u8> {
    let start = map(bytes)?;
    // A kernel without transparent huge pages refuses the advice, and does not need it.
    // SAFETY: the range is the new mapping, and this advice changes none of its contents.
    let _ = unsafe { madvise(start.cast(), bytes, Advice::LinuxNoHugepage) };
    Ok(start)
}

/// # Safety
/// The range must be a whole mapping, and must not be used again.
pub(super) unsafe fn unmap(start: *mut u8, bytes: usize) {
    // SAFETY: the caller guarantees that the mapping is whole and unused.
    let _ = unsafe { munmap(start.cast(), bytes) };
}
