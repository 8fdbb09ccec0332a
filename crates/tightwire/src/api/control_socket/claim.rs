//! Whoever listens on a tunnel's socket owns its name.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use socket2::{Domain, SockAddr, Socket, Type};
use tightwire_host::netlink::Netlink;
use tightwire_host::provision;
use tightwire_sys::retry_while;

use super::{DIRECTORY, explain, path};
use crate::Failure;
use crate::api::uapi;

const BACKLOG: i32 = 128;

/// Dropping it removes the socket, and ends the thread that serves it.
pub struct Claim {
    pub(super) listener: UnixListener,
    path: PathBuf,
}

impl Claim {
    /// Replaces the socket of a dead process, but not that of a live one.
    pub fn new(name: &str) -> Result<Self, Failure> {
        let path = path(DIRECTORY, name);
        match retry_while(ErrorKind::AddrInUse, || listen(DIRECTORY, 0o700, &path)) {
            Ok(listener) => Ok(Self { listener, path }),
            Err(os) if os.kind() == ErrorKind::AddrInUse => Err(name_is_taken(name)),
            Err(os) => Err(explain(
                format_args!("listen on {}", path.display()),
                DIRECTORY,
                &os,
            )),
        }
    }

    /// The socket for `wg`. Other implementations share its directory.
    pub fn uapi(name: &str) -> Result<Self, Failure> {
        let path = path(uapi::DIRECTORY, name);
        match retry_while(ErrorKind::AddrInUse, || {
            listen(uapi::DIRECTORY, 0o755, &path)
        }) {
            Ok(listener) => Ok(Self { listener, path }),
            Err(os) if os.kind() == ErrorKind::AddrInUse => Err(Failure::new(
                format_args!("another program answers on {}", path.display()),
                "stop it, or choose another name",
            )),
            Err(os) => Err(explain(
                format_args!("listen on {}", path.display()),
                uapi::DIRECTORY,
                &os,
            )),
        }
    }

    pub fn remove_dead_uapi(name: &str) {
        if path(uapi::DIRECTORY, name).exists() {
            drop(Self::uapi(name));
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // In this order, so that no successor's socket can have taken the place of ours.
        let _ = fs::remove_file(&self.path);
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

/// `down` reaches a tunnel in any network namespace, so it is advised only for a tunnel in this one.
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
        "choose another name, since all namespaces share the tunnels' names",
    )
}

fn listen(directory: &str, mode: u32, path: &Path) -> io::Result<UnixListener> {
    DirBuilder::new()
        .recursive(true)
        .mode(mode)
        .create(directory)?;
    // Otherwise two starts could each take the other's new socket for a dead one.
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
    // Linux gives the file this mode, so it is never open to others.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    socket.bind(&address)?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}
