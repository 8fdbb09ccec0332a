//! Sets one peer as `wg set` would, in a tunnel whose gateway knows no file.

use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tightwire_config::Peer;
use tightwire_protocol::PublicKey;
use tightwire_sys::Context;

use super::DIRECTORY;
use super::reply::Hex;
use crate::Failure;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Gives the peer these keys and allowed IPs, or removes it. Returns whether the tunnel runs.
pub fn set_peer(name: &str, key: &PublicKey, settings: Option<&Peer>) -> Result<bool, Failure> {
    let set = match UnixStream::connect(format!("{DIRECTORY}/{name}.sock")) {
        Err(os)
            if matches!(
                os.kind(),
                ErrorKind::NotFound | ErrorKind::ConnectionRefused
            ) =>
        {
            return Ok(false);
        }
        stream => stream.and_then(|stream| exchange(&stream, key, settings)),
    };
    let set = set.to(format_args!("change the peer in {name}"));
    set.map_err(|it| it.with_cure("the gateway's log may have the cause"))?;
    Ok(true)
}

fn exchange(stream: &UnixStream, key: &PublicKey, settings: Option<&Peer>) -> io::Result<()> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut out = BufWriter::new(stream);
    writeln!(out, "set=1\npublic_key={}", Hex(key.as_bytes()))?;
    match settings {
        None => writeln!(out, "remove=true")?,
        Some(peer) => {
            if let Some(key) = &peer.preshared_key {
                writeln!(out, "preshared_key={}", Hex(key.as_bytes()))?;
            }
            (peer.allowed_ips.iter()).try_for_each(|net| writeln!(out, "allowed_ip={net}"))?;
        }
    }
    writeln!(out).and_then(|()| out.flush())?;
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    let errno = (line.trim_end().strip_prefix("errno=")).and_then(|it| it.parse::<i32>().ok());
    match errno.ok_or(ErrorKind::UnexpectedEof)? {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno.saturating_abs())),
    }
}
