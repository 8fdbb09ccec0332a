//! Learns of the conntrack entries that a program deletes, as `conntrack -D` does.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_sys::protocols::NETLINK_NETFILTER;
use socket2::{SockFilter, SockRef};
use tightwire_packet::Tuple;

use super::message;
use crate::netlink::Events;
use crate::sysctl;

/// The offset of `nlmsg_pid`, which is zero in the event for an entry that has expired.
const NLMSG_PID: u32 = 12;

/// The events are only hints. By default, an entry that is older than every listener sends none.
pub struct Deletions(Events);

impl Deletions {
    /// Returns `None` while conntrack is not loaded, since a subscription would load it.
    pub fn subscribe() -> Option<Self> {
        sysctl::conntrack_timeouts()?;
        let group = libc::NFNLGRP_CONNTRACK_DESTROY.cast_unsigned();
        let events = Events::subscribe(NETLINK_NETFILTER, &[group]).ok()?;
        // A busy host expires thousands of entries a second, none of them an offloaded flow's.
        let step = |code: u32, skip_unless, k| SockFilter::new(code as u16, 0, skip_unless, k);
        let only_deleted = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, NLMSG_PID),
            step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, 0),
            step(libc::BPF_RET | libc::BPF_K, 0, 0),
            step(libc::BPF_RET | libc::BPF_K, 0, u32::MAX),
        ];
        SockRef::from(&events).attach_filter(&only_deleted).ok()?;
        Some(Self(events))
    }

    /// Reads the next event without waiting, and returns the entry's original tuple if it is one of
    /// TCP or UDP. Any error but `WouldBlock` means that events were lost.
    pub fn read(&mut self) -> io::Result<Option<Tuple>> {
        let entry = self.0.read_as()?.and_then(message::read_entry);
        Ok(entry.map(|it| it.tuples[0]))
    }
}

impl AsFd for Deletions {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
