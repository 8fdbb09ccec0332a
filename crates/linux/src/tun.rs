//! A tunnel's TUN device.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use crate::error::check;
use crate::{Context, Error, ethtool, retry_while};

const CLONE_DEVICE: &str = "/dev/net/tun";

/// Reads and writes bare IP packets, without waiting.
pub struct Tun(File);

impl Tun {
    /// Makes the device, or takes over a persistent one.
    pub(crate) fn open(name: &str) -> Result<Self, Error> {
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(CLONE_DEVICE)
            .map_err(|os| {
                let cure = match os.raw_os_error() {
                    Some(libc::EACCES) => "run as root, or let this user read and write it",
                    _ => "run `modprobe tun`; a container needs that device passed in",
                };
                Error::system(format_args!("open {CLONE_DEVICE}"), &os).with_cure(cure)
            })?;
        let mut request = ethtool::request_for(name);
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _;
        retry_while(ErrorKind::ResourceBusy, || {
            // SAFETY: TUNSETIFF takes a pointer to an `ifreq`.
            check(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request) })
        })
        .to(format_args!("open the TUN device {name}"))?;
        Ok(Self(file))
    }

    /// Whether the device, with its addresses and routes, outlives this process.
    pub(crate) fn set_persistent(&self, persistent: bool) -> io::Result<()> {
        let value = libc::c_ulong::from(persistent);
        // SAFETY: TUNSETPERSIST takes an integer.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TUNSETPERSIST, value) }).map(drop)
    }

    pub(crate) fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(self, buffer)?)
    }

    pub(crate) fn write(&self, packet: &[u8]) -> io::Result<usize> {
        Ok(rustix::io::write(self, packet)?)
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
