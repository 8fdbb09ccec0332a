//! Asks the plugin in `xtask/src/aarch64/plugin.rs` what QEMU has executed on this thread.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, memfd_create};

/// The plugin's requests are system calls that Linux does not have.
const START_COUNTING: libc::c_long = 0x7477_0000;
const START_TRACING: libc::c_long = 0x7477_0001;
const STOP: libc::c_long = 0x7477_0002;

/// The number of instructions that `action` executes.
pub(super) fn count(action: &mut dyn FnMut()) -> u64 {
    observe(START_COUNTING, action)[0] - observe(START_COUNTING, &mut || {})[0]
}

/// For each instruction its address and zero, then its address and that of each memory access.
pub(super) fn trace(action: &mut dyn FnMut()) -> Vec<[u64; 2]> {
    observe(START_TRACING, action)[1..].as_chunks().0.to_vec()
}

#[inline(never)]
fn observe(start: libc::c_long, action: &mut dyn FnMut()) -> Vec<u64> {
    let mut file = File::from(memfd_create("answer", MemfdFlags::CLOEXEC).unwrap());
    // SAFETY: both calls fail with ENOSYS, and the plugin only writes to the file.
    unsafe {
        libc::syscall(start);
        std::hint::black_box(action)();
        libc::syscall(STOP, libc::c_long::from(file.as_raw_fd()));
    }
    let mut answer = Vec::new();
    file.rewind().unwrap();
    file.read_to_end(&mut answer).unwrap();
    assert!(!answer.is_empty(), "QEMU's plugin is not loaded");
    let (words, _) = answer.as_chunks();
    words.iter().copied().map(u64::from_le_bytes).collect()
}
