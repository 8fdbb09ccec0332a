//! Pages straight from Linux.

use std::io;
use std::ptr::null_mut;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

/// It counts against every limit on address space and commitment, and is never resident.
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
        // SAFETY: `map` has made it, and nothing refers to it.
        unsafe { unmap(self.0, self.1) };
    }
}

pub(super) fn map(bytes: usize) -> io::Result<*mut u8> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: Linux chooses an address that nothing else has.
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
/// It is a whole mapping, which is not used again.
pub(super) unsafe fn unmap(start: *mut u8, bytes: usize) {
    // SAFETY: as the caller promises.
    let _ = unsafe { munmap(start.cast(), bytes) };
}
