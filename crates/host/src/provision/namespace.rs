//! Identifies network namespaces, and follows a tunnel's device into another one.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;

use serde::{Deserialize, Serialize};
use tightwire_sys::error::check;
use tightwire_sys::{Context, Error, retry_while, sockopt};

use super::is_ours;
use crate::Tun;
use crate::netlink::{Link, Netlink};

const LOOPBACK_INDEX: u32 = 1;

/// Returns a number that distinguishes this network namespace from all others since the boot.
pub fn namespace_cookie() -> Result<u64, Error> {
    cookie_of(&UnixDatagram::unbound().to("identify the network namespace")?)
}

/// The same for a socket's namespace. An accepted Unix socket is in its client's.
pub fn cookie_of(socket: &impl AsRawFd) -> Result<u64, Error> {
    let words = sockopt::get(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE);
    let words: [u32; 2] = words.to("identify the network namespace")?;
    Ok(u64::from(words[1]) << 32 | u64::from(words[0]))
}

/// Where a tunnel's device is, with its current settings.
pub enum Location {
    Here(Link),
    Moved(MovedDevice, Link),
    Deleted,
}

/// A tunnel's device in another namespace. The fields' names are the format of the `.moved` file.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct MovedDevice {
    /// The id that the other namespace has in ours.
    nsid: i32,
    index: u32,
}

/// Finds the device of these queues, whatever its name is now. `last` is the previous answer.
/// Returns `None` if the device is just being moved, renamed or deleted.
pub fn locate(tun: &Tun, last: Option<MovedDevice>) -> Result<Option<Location>, Error> {
    let action = "find a tunnel's device";
    let Some(name) = tun.name().to(action)? else {
        return Ok(Some(Location::Deleted));
    };
    let netlink = &mut Netlink::open()?;
    if let Some(moved) = last {
        match netlink.link_in(moved.nsid, moved.index) {
            Ok(Some(link)) if link.name == name && is_ours(&link) => {
                return Ok(Some(Location::Moved(moved, link)));
            }
            // Linux is about to delete the device with its namespace. Kernels before 6.10 may
            // revive such a namespace for `TUNGETDEVNETNS`, so that must wait for the next call.
            Err(os) if os.kind() == ErrorKind::InvalidInput => return Ok(None),
            _ => {}
        }
    }
    let mut find = || {
        let namespace = namespace_by(&tun.writer, libc::TUNGETDEVNETNS)?;
        if namespace.metadata()?.ino() == fs::metadata("/proc/thread-self/ns/net")?.ino() {
            return Ok(netlink.link_named(&name)?.map(Location::Here));
        }
        let nsid = netlink.id_of(&namespace)?;
        Ok::<_, io::Error>(netlink.link_named_in(nsid, &name)?.map(|link| {
            let index = link.index;
            Location::Moved(MovedDevice { nsid, index }, link)
        }))
    };
    match find() {
        Err(os) if os.raw_os_error() == Some(libc::EBADFD) => Ok(Some(Location::Deleted)),
        found => found.to(action),
    }
}

impl MovedDevice {
    /// Returns `None` if the device or its namespace is gone.
    pub fn link(self, netlink: &mut Netlink) -> io::Result<Option<Link>> {
        match netlink.link_in(self.nsid, self.index) {
            Err(os) if os.kind() == ErrorKind::InvalidInput => Ok(None),
            link => Ok(link?.filter(is_ours)),
        }
    }

    /// Whether the device is still there, without a process. Linux reuses ids, so a device that
    /// stays open is another tunnel's.
    pub fn is_left_over(self, netlink: &mut Netlink) -> Result<bool, Error> {
        let is_closed = || match self.link(netlink)? {
            Some(link) if link.has_open_queues => Err(ErrorKind::ResourceBusy.into()),
            link => Ok(link.is_some()),
        };
        match retry_while(ErrorKind::ResourceBusy, is_closed) {
            Err(os) if os.kind() == ErrorKind::ResourceBusy => Ok(false),
            outcome => outcome.to("look for a device in another namespace"),
        }
    }

    /// Another device in that namespace, through which packets could leave if this one were deleted.
    pub fn other_exit(self, netlink: &mut Netlink) -> Result<Option<String>, Error> {
        let links = (netlink.links_in(self.nsid)).to("list another namespace's devices")?;
        let is_exit = |it: &Link| it.is_up && ![LOOPBACK_INDEX, self.index].contains(&it.index);
        Ok(links.into_iter().find(is_exit).map(|it| it.name))
    }

    pub fn delete(self, netlink: &mut Netlink) -> Result<(), Error> {
        (netlink.delete_link_in(self.nsid, self.index)).to("delete a device in another namespace")
    }
}

/// Another namespace, as seen from a tunnel.
pub struct OtherNamespace {
    /// The tunnel's device has been moved there.
    pub has_device: bool,
    /// Some other device there has the tunnel's name.
    pub has_namesake: bool,
}

impl OtherNamespace {
    /// Examines the socket's namespace, for the tunnel `name`.
    pub fn of(socket: &impl AsRawFd, name: &str, own: Option<MovedDevice>) -> Result<Self, Error> {
        let (netlink, action) = (&mut Netlink::open()?, "examine a client's namespace");
        let namespace = namespace_by(socket, libc::SIOCGSKNS as _).to(action)?;
        let nsid = netlink.id_of(&namespace).to(action)?;
        let own = own.filter(|it| it.nsid == nsid).map(|it| it.index);
        let named = netlink.link_named_in(nsid, name).to(action)?;
        Ok(Self {
            has_device: own.is_some(),
            has_namesake: named.is_some_and(|it| Some(it.index) != own),
        })
    }
}

/// The file keeps the namespace alive, and so must not be stored.
fn namespace_by(descriptor: &impl AsRawFd, command: libc::Ioctl) -> io::Result<File> {
    // SAFETY: the callers pass TUNGETDEVNETNS or SIOCGSKNS, which take no argument and return a new
    // descriptor that nothing else owns.
    unsafe {
        check(libc::ioctl(descriptor.as_raw_fd(), command, 0)).map(|it| File::from_raw_fd(it))
    }
}
