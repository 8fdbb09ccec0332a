//! WireGuard's cross-platform userspace API (UAPI), which `wg` and wgctrl speak.
//!
//! A request is read to its end before any of it is applied, so a bad one changes nothing.

mod client;
#[cfg(test)]
mod fuzz;
mod reply;
mod request;

use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use tightwire_device::{Change, Snapshot};

pub use client::set_peer;
use request::Request;

pub const DIRECTORY: &str = "/var/run/wireguard";

/// Answers requests until the client closes or stalls. `get` and `set` return `None` if the tunnel
/// has stopped, or is not the one that the client means. wgctrl would take silence for an empty device.
pub fn serve(
    stream: &UnixStream,
    get: impl Fn() -> Option<Snapshot>,
    set: impl Fn(Change) -> Option<Result<(), Errno>>,
) -> io::Result<()> {
    let (mut reader, mut writer) = (BufReader::new(stream), BufWriter::new(stream));
    while let Some(request) = request::read(&mut reader)? {
        let outcome = match request {
            Ok(Request::Get) => match get() {
                Some(device) => Ok(reply::write(&device, &mut writer)?),
                None => Err(Errno::NODEV),
            },
            Ok(Request::Set(change)) => set(change).unwrap_or(Err(Errno::NODEV)),
            Err(errno) => Err(errno),
        };
        let errno = outcome.map_or_else(|errno| -errno.raw_os_error(), |()| 0);
        write!(writer, "errno={errno}\n\n")?;
        writer.flush()?;
    }
    Ok(())
}
