//! A set of descriptors to wait on, built once.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::ptr;
use std::time::Duration;

/// Makes `poll` skip an entry.
const VACANT: RawFd = -1;

/// The set holds raw descriptor numbers, so remove an entry before closing its descriptor.
#[derive(Default)]
pub struct PollSet(Vec<libc::pollfd>);

impl PollSet {
    /// Returns the entry's index.
    pub fn add(&mut self, fd: &impl AsFd) -> usize {
        self.0.push(libc::pollfd {
            fd: fd.as_fd().as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        });
        self.0.len() - 1
    }

    pub fn remove(&mut self, index: usize) {
        (self.0[index].fd, self.0[index].revents) = (VACANT, 0);
    }

    /// Sleeps until an entry is readable, the timeout passes, or a signal arrives.
    pub fn wait(&mut self, timeout: Option<Duration>) {
        poll(&mut self.0, timeout);
    }

    /// Like `wait`, but only for entries `0..=last`. The others keep their readiness.
    pub fn wait_up_to(&mut self, last: usize, timeout: Option<Duration>) {
        poll(&mut self.0[..=last], timeout);
    }

    /// Whether the last `wait` found the entry readable or in error.
    #[inline]
    pub fn is_ready(&self, index: usize) -> bool {
        self.0[index].revents != 0
    }

    /// Clears the entry's readiness, after it has been read until it would block.
    pub fn mark_drained(&mut self, index: usize) {
        self.0[index].revents = 0;
    }
}

fn poll(entries: &mut [libc::pollfd], timeout: Option<Duration>) {
    let timeout = timeout.map(|timeout| libc::timespec {
        tv_sec: timeout.as_secs() as _,
        tv_nsec: timeout.subsec_nanos().into(),
    });
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: each pointer is null or points to a live value, and the count is the slice's length.
    unsafe {
        libc::ppoll(
            entries.as_mut_ptr(),
            entries.len() as _,
            timeout,
            ptr::null(),
        )
    };
}
