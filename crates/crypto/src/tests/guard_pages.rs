//! A buffer next to a page that faults on any access.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::{ptr, slice};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use rustix::param::page_size;

/// Which end of the buffer touches the guard page.
#[derive(Clone, Copy)]
pub(super) enum Edge {
    Start,
    End,
}

pub(super) struct Guarded {
    /// Three pages, of which only the middle one is accessible.
    mapping: *mut c_void,
    start: *mut u8,
    len: usize,
}

impl Guarded {
    pub(super) fn new(contents: &[u8], edge: Edge) -> Guarded {
        let (page, len) = (page_size(), contents.len());
        assert!(len <= page);
        let offset = match edge {
            Edge::Start => page,
            Edge::End => 2 * page - len,
        };
        // SAFETY: the mapping is new, and both offsets are within it.
        let mut guarded = unsafe {
            let mapping = mmap_anonymous(
                ptr::null_mut(),
                3 * page,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
            )
            .unwrap();
            mprotect(
                mapping.add(page),
                page,
                MprotectFlags::READ | MprotectFlags::WRITE,
            )
            .unwrap();
            Guarded {
                mapping,
                start: mapping.add(offset).cast(),
                len,
            }
        };
        guarded.as_mut().copy_from_slice(contents);
        guarded
    }
}

impl AsMut<[u8]> for Guarded {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes lie in the middle page, which `self` owns.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: no borrow of the mapping outlives `self`.
        unsafe { munmap(self.mapping, 3 * page_size()) }.unwrap();
    }
}
