//! Sends datagrams as one GSO packet, as they would arrive after GRO.

#![allow(unsafe_code)]

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};

/// Sends up to 64 datagrams of one length. The first device without UDP GSO segments them.
pub fn send_gso(socket: &UdpSocket, to: SocketAddr, datagrams: &[&[u8]]) -> Result<()> {
    let length = datagrams.first().context("there are no datagrams")?.len() as libc::c_int;
    // SAFETY: the option's value is an integer of this size, which outlives the call.
    let outcome = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            (&raw const length).cast(),
            size_of_val(&length) as libc::socklen_t,
        )
    };
    if outcome < 0 {
        return Err(io::Error::last_os_error()).context("cannot set UDP_SEGMENT");
    }
    socket.send_to(&datagrams.concat(), to)?;
    Ok(())
}
