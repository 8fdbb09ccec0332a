//! A tunnel's TUN device.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use tightwire_packet::offload::Offload;
use tightwire_sys::error::check;
use tightwire_sys::{Context, Error, retry_while};

use crate::ethtool;

const CLONE_DEVICE: &str = "/dev/net/tun";

const TCP_OFFLOADS: u32 = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6;
/// Since Linux 6.2.
const UDP_OFFLOADS: u32 = libc::TUN_F_USO4 | libc::TUN_F_USO6;

/// Reads and writes IP packets and super-packets, without waiting.
pub struct Tun {
    /// Linux spreads flows over them by a hash.
    queues: Vec<File>,
    /// Linux would move a flow to the queue that its replies are written to, and so reorder it.
    /// This one is detached, and attracts none.
    writer: Option<File>,
    has_offloads: bool,
}

impl Tun {
    /// Makes the device, or takes over a persistent one, which nobody else may have open.
    pub(crate) fn open(name: &str, queues: usize) -> Result<Self, Error> {
        let action = format_args!("open the TUN device {name}");
        let first = open_clone_device()?;
        let (mut files, mut writer) = (Vec::new(), None);
        match join(&first, name, libc::IFF_MULTI_QUEUE) {
            // An earlier release has left it, and its routes must stay.
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                retry_while(ErrorKind::ResourceBusy, || join(&first, name, 0)).to(action)?;
                files.push(first);
            }
            joined => {
                joined.to(action)?;
                for _ in 0..queues {
                    let queue = open_clone_device()?;
                    join(&queue, name, libc::IFF_MULTI_QUEUE).to(action)?;
                    files.push(queue);
                }
                // The first, so that what it writes bears the number of a queue that exists.
                set(&first, libc::TUNSETQUEUE, name, libc::IFF_DETACH_QUEUE).to(action)?;
                writer = Some(first);
            }
        }
        let mut tun = Self {
            queues: files,
            writer,
            has_offloads: false,
        };
        let mut offers = [TCP_OFFLOADS | UDP_OFFLOADS, TCP_OFFLOADS].into_iter();
        tun.has_offloads = offers.any(|it| tun.offload(it));
        Ok(tun)
    }

    pub fn queues(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.queues.iter().map(AsFd::as_fd)
    }

    fn writer(&self) -> &File {
        self.writer.as_ref().unwrap_or_else(|| &self.queues[0])
    }

    /// Returns whether the kernel has them all.
    fn offload(&self, offloads: u32) -> bool {
        let offloads = libc::c_ulong::from(offloads);
        // SAFETY: TUNSETOFFLOAD takes an integer.
        unsafe { libc::ioctl(self.writer().as_raw_fd(), libc::TUNSETOFFLOAD, offloads) == 0 }
    }

    pub fn has_offloads(&self) -> bool {
        self.has_offloads
    }

    /// Whether the device, with its addresses and routes, outlives this process.
    pub(crate) fn set_persistent(&self, persistent: bool) -> io::Result<()> {
        let value = libc::c_ulong::from(persistent);
        // SAFETY: TUNSETPERSIST takes an integer.
        check(unsafe { libc::ioctl(self.writer().as_raw_fd(), libc::TUNSETPERSIST, value) })
            .map(drop)
    }

    /// The packet begins [`Offload::LEN`] bytes into `buffer`.
    pub fn read<'a>(
        &self,
        queue: usize,
        buffer: &'a mut [u8],
    ) -> io::Result<(Offload, &'a mut [u8])> {
        let len = rustix::io::read(&self.queues[queue], &mut *buffer)?.min(buffer.len());
        let (header, packet) = buffer[..len]
            .split_first_chunk_mut()
            .ok_or(ErrorKind::InvalidData)?;
        Ok((Offload::from_bytes(*header), packet))
    }

    pub fn write(&self, offload: Offload, packet: &[u8]) -> io::Result<usize> {
        let header = offload.to_bytes();
        Ok(rustix::io::writev(
            self.writer(),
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

fn open_clone_device() -> Result<File, Error> {
    File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(CLONE_DEVICE)
        .map_err(|os| {
            let error = Error::system(format_args!("open {CLONE_DEVICE}"), &os);
            match os.raw_os_error() {
                Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => error,
                Some(libc::EACCES) => {
                    error.with_cure("run as root, or let this user read and write it")
                }
                _ => error.with_cure("run `modprobe tun`; a container needs that device passed in"),
            }
        })
}

fn join(file: &File, name: &str, flags: c_int) -> io::Result<()> {
    let always = libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    set(file, libc::TUNSETIFF, name, always | flags)
}

fn set(file: &File, command: libc::Ioctl, name: &str, flags: c_int) -> io::Result<()> {
    let mut request = ethtool::request_for(name);
    request.ifr_ifru.ifru_flags = flags as _;
    // SAFETY: both commands that come here take a pointer to an `ifreq`.
    check(unsafe { libc::ioctl(file.as_raw_fd(), command, &mut request) }).map(drop)
}
