//! A wrapper for the C library's allocator that wipes every block as it is freed.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::{self, null_mut};

use rustix::mm::{MremapFlags, mremap};

use super::mapping::{map, map_sparse, unmap};
use crate::reserve;

/// A block of this size or more is its own mapping. It needs no wiping, grows without a copy, and
/// goes back to the kernel even while the heap is locked.
const LARGE: usize = 1 << 20;
/// The smallest page size of any supported machine.
const PAGE: usize = 4096;

pub struct WipingAllocator {
    /// Called when memory has run out. It must not allocate.
    pub on_exhaustion: fn() -> !,
}

impl WipingAllocator {
    #[inline]
    fn retry_with_reserve(&self, attempt: impl Fn() -> *mut u8) -> *mut u8 {
        let mut block = attempt();
        if block.is_null() {
            // Retry even if the reserve is gone: another thread may just have released it.
            reserve::release_memory();
            block = attempt();
        }
        if block.is_null() {
            (self.on_exhaustion)();
        }
        block
    }
}

#[inline]
fn is_large(layout: Layout) -> bool {
    layout.size() >= LARGE && layout.align() <= PAGE
}

// SAFETY: a block's layout tells whether `mmap` or the system allocator made it, so the matching
// call frees it. A mapping is zeroed and page-aligned.
unsafe impl GlobalAlloc for WipingAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.retry_with_reserve(|| match is_large(layout) {
            true => map(layout.size()).unwrap_or(null_mut()),
            // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc`.
            false => unsafe { System.alloc(layout) },
        })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.retry_with_reserve(|| match is_large(layout) {
            // Large zeroed blocks are packet buffers, which mostly stay untouched.
            true => map_sparse(layout.size()).unwrap_or(null_mut()),
            // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc_zeroed`.
            false => unsafe { System.alloc_zeroed(layout) },
        })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller owns the block, and allocated it with this layout.
        unsafe {
            if is_large(layout) {
                return unmap(block, layout.size());
            }
            wipe(block, layout.size());
            System.dealloc(block, layout);
        }
    }

    unsafe fn realloc(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller owns the block, allocated it with the old layout, and guarantees that
        // the new layout is valid.
        unsafe {
            let new = Layout::from_size_align_unchecked(size, old.align());
            if is_large(old) && is_large(new) {
                let remap = || mremap(block.cast(), old.size(), size, MremapFlags::MAYMOVE);
                return self.retry_with_reserve(|| remap().unwrap_or(null_mut()).cast());
            }
            let moved = self.alloc(new);
            ptr::copy_nonoverlapping(block, moved, size.min(old.size()));
            self.dealloc(block, old);
            moved
        }
    }
}

/// Zeroes a block. Skips pages that are all zero, since writing would make them resident.
///
/// # Safety
/// `block` must be valid for writes of `size` bytes.
#[inline]
unsafe fn wipe(block: *mut u8, size: usize) {
    static ZEROS: [u8; PAGE] = [0; PAGE];
    for offset in (0..size).step_by(PAGE) {
        let len = PAGE.min(size - offset);
        // SAFETY: the chunk lies within the block. It may be uninitialised: only C code reads it,
        // and `black_box` keeps the compiler from optimising on that.
        unsafe {
            let chunk = block.add(offset).cast();
            if len < PAGE
                || libc::memcmp(std::hint::black_box(chunk), ZEROS.as_ptr().cast(), len) != 0
            {
                libc::explicit_bzero(chunk, len);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::slice;

    use super::*;

    #[test]
    fn a_block_keeps_its_bytes_and_alignment_across_the_large_size() {
        let allocator = WipingAllocator {
            on_exhaustion: std::process::abort,
        };
        for align in [1, 64, PAGE, 2 * PAGE] {
            let mut layout = Layout::from_size_align(100, align).unwrap();
            // SAFETY: each call passes the block's current layout, which has at least 100 bytes.
            unsafe {
                let mut block = allocator.alloc_zeroed(layout);
                assert_eq!(slice::from_raw_parts(block, 100), [0; 100]);
                block.write_bytes(7, 100);
                for size in [LARGE - 1, LARGE, 5 * LARGE + 1, LARGE + 1, 101] {
                    block = allocator.realloc(block, layout, size);
                    layout = Layout::from_size_align(size, align).unwrap();
                    block.add(size - 1).write(9);
                    assert_eq!(block.addr() % align, 0);
                    assert_eq!(slice::from_raw_parts(block, 100), [7; 100]);
                }
                allocator.dealloc(block, layout);
            }
        }
    }

    /// Checks the mapping's flag, since the host's THP setting could hide the fault.
    #[test]
    fn a_large_zeroed_block_gets_no_transparent_huge_pages() {
        let allocator = WipingAllocator {
            on_exhaustion: std::process::abort,
        };
        let layout = Layout::from_size_align(8 * LARGE, 1).unwrap();
        // SAFETY: the layout is not empty.
        let block = unsafe { allocator.alloc_zeroed(layout) };
        let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        // SAFETY: the block has this layout, and is not used again.
        unsafe { allocator.dealloc(block, layout) };

        let ends_behind_block = |line: &str| {
            let end = line.split(['-', ' ']).nth(1).unwrap_or_default();
            line.contains('-') && usize::from_str_radix(end, 16).is_ok_and(|end| end > block.addr())
        };
        let mut lines = smaps.lines().skip_while(|line| !ends_behind_block(line));
        let flags = lines.find(|line| line.starts_with("VmFlags:")).unwrap();
        let has_huge_pages = std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists();
        assert_eq!(flags.contains(" nh"), has_huge_pages, "{flags}");
    }

    #[test]
    fn wiping_reaches_every_byte_and_no_further() {
        for size in [1, PAGE - 1, PAGE, 3 * PAGE + 5] {
            for place in [0, size / 2, size - 1] {
                let mut bytes = vec![0u8; size + 1];
                (bytes[place], bytes[size]) = (1, 1);
                // SAFETY: the vector is longer than `size`.
                unsafe { wipe(bytes.as_mut_ptr(), size) };
                assert_eq!(bytes.iter().position(|&byte| byte != 0), Some(size));
            }
        }
    }
}
