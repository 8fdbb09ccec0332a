//! Requests to a netlink subsystem whose kernel module may be missing.

use std::io;
use std::path::Path;

/// The kernel's errors if it lacks nfnetlink, or the requested subsystem of nfnetlink.
pub(crate) const NFNETLINK_MISSING: [i32; 2] = [libc::EPROTONOSUPPORT, libc::EINVAL];

/// Each request to a missing module makes the kernel run modprobe, so the request is repeated only
/// after the module's directory has appeared in sysfs.
pub(crate) struct Module {
    directory: &'static str,
    was_missing: bool,
}

impl Module {
    pub(crate) fn new(directory: &'static str) -> Self {
        Self {
            directory,
            was_missing: false,
        }
    }

    /// Returns `None` if the module is missing, which `send` shows by one of the `errnos`.
    pub(crate) fn request<T>(
        &mut self,
        errnos: &[i32],
        send: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        if self.was_missing && !Path::new(self.directory).exists() {
            return Ok(None);
        }
        let reply = send();
        let errno = reply.as_ref().err().and_then(io::Error::raw_os_error);
        self.was_missing = errno.is_some_and(|errno| errnos.contains(&errno));
        (!self.was_missing).then_some(reply).transpose()
    }
}
