//! Binds a tunnel's sockets. The process that listens on the control socket owns the tunnel's name.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use socket2::{Domain, SockAddr, Socket, Type};
use tightwire_host::netlink::Netlink;
use tightwire_host::provision;
use tightwire_sys::retry_while;

use super::{DIRECTORY, directory_failure, path};
use crate::Failure;
use crate::api::gate::{self, Gate};
use crate::api::uapi;

const BACKLOG: i32 = 128;

/// A listening socket. Dropping it removes the file, and ends the thread that accepts clients.
pub struct Claim {
    pub(super) listener: UnixListener,
    path: PathBuf,
    /// Until an inherited socket is [owned](Self::own), dropping it leaves it to another program.
    is_owned: bool,
}

impl Claim {
    /// Binds the control socket. Replaces the socket of a dead process, but not that of a live one.
    pub fn new(name: &str) -> Result<Self, Failure> {
        Self::bind(DIRECTORY, 0o700, name, |_| name_is_taken(name))
    }

    /// Binds the socket for `wg`, in a directory that other implementations share.
    pub fn uapi(name: &str) -> Result<Self, Failure> {
        Self::bind(uapi::DIRECTORY, 0o755, name, |path| {
            let cause = format_args!("another program answers on {}", path.display());
            Failure::new(cause, "stop it, or choose another name")
        })
    }

    fn bind(
        directory: &str,
        mode: u32,
        name: &str,
        in_use: impl FnOnce(&Path) -> Failure,
    ) -> Result<Self, Failure> {
        let path = path(directory, name);
        match retry_while(ErrorKind::AddrInUse, || listen(directory, mode, &path)) {
            Ok(listener) => Ok(Self {
                listener,
                path,
                is_owned: true,
            }),
            Err(os) if os.kind() == ErrorKind::AddrInUse => Err(in_use(&path)),
            Err(os) => {
                let action = format_args!("listen on {}", path.display());
                Err(directory_failure(action, directory, &os))
            }
        }
    }

    /// The control socket that an earlier program has bound.
    pub fn inherit(name: &str, socket: OwnedFd) -> Self {
        Self::inherit_at(path(DIRECTORY, name), socket)
    }

    pub fn inherit_uapi(name: &str, socket: OwnedFd) -> Self {
        Self::inherit_at(path(uapi::DIRECTORY, name), socket)
    }

    fn inherit_at(path: PathBuf, socket: OwnedFd) -> Self {
        Self {
            listener: socket.into(),
            path,
            is_owned: false,
        }
    }

    pub fn own(&mut self) {
        self.is_owned = true;
    }

    pub(super) fn gate(&self) -> &'static Gate {
        match self.path.starts_with(uapi::DIRECTORY) {
            true => &gate::WG,
            false => &gate::OTHERS,
        }
    }

    pub fn remove_dead_uapi(name: &str) {
        if path(uapi::DIRECTORY, name).exists() {
            drop(Self::uapi(name));
        }
    }
}

impl AsFd for Claim {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.is_owned {
            return;
        }
        // Unlink first: after the shutdown, the path may belong to a new gateway's socket.
        let _ = fs::remove_file(&self.path);
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

/// Advises `down` only for a tunnel whose device is in this network namespace.
fn name_is_taken(name: &str) -> Failure {
    let link = Netlink::open()
        .ok()
        .and_then(|mut it| it.link_named(name).ok()?);
    if link.is_some_and(|link| provision::is_ours(&link) && link.has_open_queues) {
        return Failure::new(
            format_args!("a tunnel named {name} is running"),
            format_args!("stop it with `tightwire down {name}`, or choose another name"),
        );
    }
    Failure::new(
        format_args!(
            "a tunnel named {name} is running in another network namespace, or is starting or stopping"
        ),
        "choose another name, since all namespaces that share /run share the tunnels' names",
    )
}

fn listen(directory: &str, mode: u32, path: &Path) -> io::Result<UnixListener> {
    DirBuilder::new()
        .recursive(true)
        .mode(mode)
        .create(directory)?;
    // Without the lock, two starting gateways could each remove the other's new socket as stale.
    let directory = File::open(directory)?;
    directory.lock()?;

    let address = SockAddr::unix(path)?;
    let probe = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    match probe.connect(&address).map_err(|error| error.kind()) {
        Ok(()) | Err(ErrorKind::WouldBlock) => return Err(ErrorKind::AddrInUse.into()),
        Err(ErrorKind::ConnectionRefused) => drop(fs::remove_file(path)),
        Err(_) => {}
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // `bind` gives the file this mode, so it is never open to other users.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    socket.bind(&address)?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}
