//! Creates a tunnel's TUN device, and opens its queues.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use tightwire_sys::error::check;
use tightwire_sys::{Context, Error};

use crate::ethtool;

const CLONE_DEVICE: &str = "/dev/net/tun";

const TCP_OFFLOADS: u32 = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6;
/// Linux has these since 6.2.
const UDP_OFFLOADS: u32 = libc::TUN_F_USO4 | libc::TUN_F_USO6;

/// The non-blocking descriptors of a TUN device. Each packet has a `virtio_net_hdr` in front.
pub struct Tun {
    /// The queues to read. Linux spreads flows over them by a hash.
    pub queues: Vec<File>,
    /// A detached queue for all writes. Linux would move a flow to an attached queue that the
    /// flow's replies are written to, and so reorder the flow.
    pub writer: File,
    /// The device accepts and delivers GSO packets.
    pub has_offloads: bool,
}

impl Tun {
    /// Creates the device, or takes over a persistent device that no other process has open.
    pub(super) fn open(name: &str, readers: usize) -> Result<Self, Error> {
        let action = format_args!("open the TUN device {name}");
        // The writer is opened first, so that its packets carry the number of a queue that exists.
        let writer = open_queue(name)?;
        let queues = (0..readers)
            .map(|_| open_queue(name))
            .collect::<Result<_, _>>()?;
        set_flags(&writer, libc::TUNSETQUEUE, name, libc::IFF_DETACH_QUEUE).to(action)?;
        let mut choices = [TCP_OFFLOADS | UDP_OFFLOADS, TCP_OFFLOADS].into_iter();
        let has_offloads = choices.any(|it| set_value(&writer, libc::TUNSETOFFLOAD, it).is_ok());
        Ok(Self {
            queues,
            writer,
            has_offloads,
        })
    }

    pub fn add_queue(&mut self, name: &str) -> Result<(), Error> {
        self.queues.push(open_queue(name)?);
        Ok(())
    }

    /// The device's present name, in whichever namespace it is. `None` if it has been deleted.
    pub fn name(&self) -> io::Result<Option<String>> {
        let mut request = ethtool::ifreq("");
        // SAFETY: TUNGETIFF takes a pointer to an `ifreq`.
        match check(unsafe { libc::ioctl(self.writer.as_raw_fd(), libc::TUNGETIFF, &mut request) })
        {
            Err(os) if os.raw_os_error() == Some(libc::EBADFD) => return Ok(None),
            outcome => outcome?,
        };
        let bytes = request.ifr_name.map(|it| it.to_ne_bytes()[0]);
        let name = CStr::from_bytes_until_nul(&bytes).map_err(io::Error::other)?;
        Ok(Some(name.to_string_lossy().into_owned()))
    }

    /// Unlike netlink, this reaches the device in any namespace.
    pub fn set_carrier(&self, is_on: bool) -> io::Result<()> {
        let value = c_int::from(is_on);
        // SAFETY: TUNSETCARRIER takes a pointer to an integer.
        check(unsafe { libc::ioctl(self.writer.as_raw_fd(), libc::TUNSETCARRIER, &value) })
            .map(drop)
    }

    /// Sets whether the device, with its addresses and routes, outlives this process.
    pub(super) fn set_persistent(&self, persistent: bool) -> io::Result<()> {
        set_value(&self.writer, libc::TUNSETPERSIST, persistent.into())
    }
}

fn open_queue(name: &str) -> Result<File, Error> {
    let queue = open_clone_device()?;
    let flags = libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_MULTI_QUEUE;
    let attached = set_flags(&queue, libc::TUNSETIFF, name, flags);
    attached.to(format_args!("open the TUN device {name}"))?;
    Ok(queue)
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

fn set_value(file: &File, command: libc::Ioctl, value: u32) -> io::Result<()> {
    // SAFETY: the callers pass TUNSETOFFLOAD or TUNSETPERSIST, which take an integer.
    check(unsafe { libc::ioctl(file.as_raw_fd(), command, libc::c_ulong::from(value)) }).map(drop)
}

fn set_flags(file: &File, command: libc::Ioctl, name: &str, flags: c_int) -> io::Result<()> {
    let mut request = ethtool::ifreq(name);
    request.ifr_ifru.ifru_flags = flags as _;
    // SAFETY: the callers pass TUNSETIFF or TUNSETQUEUE, which take a pointer to an `ifreq`.
    check(unsafe { libc::ioctl(file.as_raw_fd(), command, &mut request) }).map(drop)
}
