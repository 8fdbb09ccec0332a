//! Netlink notifications, of which only the arrival matters.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_sys::Socket;

use crate::netlink::wire;

/// Notifications that one call takes from the queue. The rest wait for the next call.
const MOST_PER_CALL: usize = 4096;

pub(super) struct Events(Socket);

impl Events {
    pub(super) fn subscribe(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let socket = wire::connect(protocol)?;
        for &group in groups {
            socket.add_membership(group)?;
        }
        Ok(Self(socket))
    }

    /// Whether any came since the last call. The error for lost notifications counts as one.
    pub(super) fn take(&self) -> bool {
        let has_one = |_: &usize| {
            let received = self.0.recv(&mut &mut [0; 1][..], libc::MSG_DONTWAIT);
            !received.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        (0..MOST_PER_CALL).take_while(has_one).count() > 0
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
