//! The program's hold on one port.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{XdpError, sys};

/// The kernel releases a killed predecessor's link some time after the process has gone.
const PATIENCE: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Keeps the program on a port until it is dropped or the process ends, however it ends.
#[derive(Debug)]
#[must_use = "dropping an attachment detaches the program"]
pub struct Attachment {
    _link: OwnedFd,
}

impl Attachment {
    pub(super) fn new(program: BorrowedFd, ifindex: u32) -> Result<Self, XdpError> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match sys::create_native_link(program, ifindex) {
                Ok(link) => return Ok(Self { _link: link }),
                Err(error)
                    if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline =>
                {
                    sleep(RETRY_INTERVAL);
                }
                Err(error) => return Err(XdpError::attaching(error)),
            }
        }
    }
}
