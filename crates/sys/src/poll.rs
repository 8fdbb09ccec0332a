//! A set of descriptors to wait on, built once.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::ptr;
use std::time::Duration;

/// Makes `poll` skip an entry.
const VACANT: RawFd = -1;

/// Holds the descriptors' numbers alone: remove an entry before closing its descriptor.
#[derive(Default)]
pub struct PollSet(Vec<libc::pollfd>);

impl PollSet {
    /// Returns the entry's place.
    pub fn add(&mut self, fd: &impl AsFd) -> usize {
        self.0.push(libc::pollfd {
            fd: fd.as_fd().as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        });
        self.0.len() - 1
    }

    pub fn remove(&mut self, place: usize) {
        (self.0[place].fd, self.0[place].revents) = (VACANT, 0);
    }

    /// Sleeps until an entry is readable or the time is up. A signal ends it early.
    pub fn wait(&mut self, timeout: Option<Duration>) {
        poll(&mut self.0, timeout);
    }

    /// As `wait`, but for the entries up to `last`. The others stay as they were last found.
    pub fn wait_up_to(&mut self, last: usize, timeout: Option<Duration>) {
        poll(&mut self.0[..=last], timeout);
    }

    /// Whether the last `wait` found the entry readable or broken.
    #[inline]
    pub fn is_ready(&self, place: usize) -> bool {
        self.0[place].revents != 0
    }

    /// The entry has been read to its end.
    pub fn mark_drained(&mut self, place: usize) {
        self.0[place].revents = 0;
    }
}

fn poll(entries: &mut [libc::pollfd], timeout: Option<Duration>) {
    let timeout = timeout.map(|timeout| libc::timespec {
        tv_sec: timeout.as_secs() as _,
        tv_nsec: timeout.subsec_nanos().into(),
    });
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the pointers are to live values or null, and the count is the slice's.
    unsafe {
        libc::ppoll(
            entries.as_mut_ptr(),
            entries.len() as _,
            timeout,
            ptr::null(),
        )
    };
}
