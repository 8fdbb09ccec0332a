//! The program's hold on one port.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use super::{XdpError, sys};
use crate::retry_while;

/// Keeps the program on a port until it is dropped or the process ends, however it ends.
#[derive(Debug)]
#[must_use = "dropping an attachment detaches the program"]
pub struct Attachment {
    _link: OwnedFd,
}

impl Attachment {
    pub(super) fn new(program: BorrowedFd, ifindex: u32) -> Result<Self, XdpError> {
        retry_while(io::ErrorKind::ResourceBusy, || {
            sys::create_native_link(program, ifindex)
        })
        .map(|link| Self { _link: link })
        .map_err(XdpError::attaching)
    }
}
