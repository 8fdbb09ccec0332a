//! A tunnel's TUN device.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use tightwire_packet::offload::Offload;

use crate::error::check;
use crate::{Context, Error, ethtool, retry_while};

const CLONE_DEVICE: &str = "/dev/net/tun";

const TCP_OFFLOADS: u32 = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6;
/// Since Linux 6.2.
const UDP_OFFLOADS: u32 = libc::TUN_F_USO4 | libc::TUN_F_USO6;

/// Reads and writes IP packets and super-packets, without waiting.
pub struct Tun {
    file: File,
    has_offloads: bool,
}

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
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
        retry_while(ErrorKind::ResourceBusy, || {
            // SAFETY: TUNSETIFF takes a pointer to an `ifreq`.
            check(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request) })
        })
        .to(format_args!("open the TUN device {name}"))?;
        let mut tun = Self {
            file,
            has_offloads: false,
        };
        tun.has_offloads = tun.offload(TCP_OFFLOADS | UDP_OFFLOADS) || tun.offload(TCP_OFFLOADS);
        Ok(tun)
    }

    /// Returns whether the kernel has them all.
    fn offload(&self, offloads: u32) -> bool {
        let offloads = libc::c_ulong::from(offloads);
        // SAFETY: TUNSETOFFLOAD takes an integer.
        unsafe { libc::ioctl(self.file.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) == 0 }
    }

    pub(crate) fn has_offloads(&self) -> bool {
        self.has_offloads
    }

    /// Whether the device, with its addresses and routes, outlives this process.
    pub(crate) fn set_persistent(&self, persistent: bool) -> io::Result<()> {
        let value = libc::c_ulong::from(persistent);
        // SAFETY: TUNSETPERSIST takes an integer.
        check(unsafe { libc::ioctl(self.file.as_raw_fd(), libc::TUNSETPERSIST, value) }).map(drop)
    }

    /// The packet begins [`Offload::LEN`] bytes into `buffer`.
    pub(crate) fn read<'a>(&self, buffer: &'a mut [u8]) -> io::Result<(Offload, &'a mut [u8])> {
        let len = rustix::io::read(self, &mut *buffer)?.min(buffer.len());
        let (header, packet) = buffer[..len]
            .split_first_chunk_mut()
            .ok_or(ErrorKind::InvalidData)?;
        Ok((Offload::from_bytes(*header), packet))
    }

    pub(crate) fn write(&self, offload: Offload, packet: &[u8]) -> io::Result<usize> {
        let header = offload.to_bytes();
        Ok(rustix::io::writev(
            self,
            &[&header, packet].map(IoSlice::new),
        )?)
    }
}

/// A persistent device keeps them, and an earlier release would take super-packets for packets.
impl Drop for Tun {
    fn drop(&mut self) {
        self.offload(0);
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
