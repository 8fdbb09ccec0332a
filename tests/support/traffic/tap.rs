//! Capturing and injecting frames with AF_PACKET.

#![allow(unsafe_code)]

use std::io::{ErrorKind, Read};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

use super::UdpFrame;
use crate::TIMEOUT;
use crate::network::Link;

/// The buffer holds some 10,000 frames. Frames that arrive while it is full are missed.
const RECEIVE_BUFFER: usize = 16 << 20;
/// Longer frames are truncated.
const SNAP_LENGTH: usize = 2048;

/// A packet capture on a device, in both directions. It misses the frames that it injects, and
/// those of AF_XDP, so it belongs at the far end of a gateway's link.
pub struct Tap {
    socket: Socket,
}

impl Tap {
    pub fn open(link: &Link) -> Result<Self> {
        // Without a protocol, the socket receives nothing until it is bound to its device.
        let socket = link.namespace.enter(|| {
            Socket::new(Domain::PACKET, Type::RAW, None).context("cannot open a packet socket")
        })?;
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, RECEIVE_BUFFER)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        socket.bind(&every_protocol_on(link))?;
        Ok(Self { socket })
    }

    /// Sends `frame` out of the device.
    pub fn inject(&self, frame: &UdpFrame) -> Result<()> {
        self.inject_bytes(&frame.to_bytes())
    }

    /// Sends any frame out of the device, however malformed.
    pub fn inject_bytes(&self, frame: &[u8]) -> Result<()> {
        self.socket.send(frame)?;
        Ok(())
    }

    /// Skips to the next datagram that is `wanted`, and waits for it if need be.
    pub fn find(&self, mut wanted: impl FnMut(&UdpFrame) -> bool) -> Result<UdpFrame> {
        let start = Instant::now();
        loop {
            ensure!(
                start.elapsed() < TIMEOUT,
                "the expected datagram never crossed the link"
            );
            let frame = self.read()?.and_then(|frame| UdpFrame::parse(&frame));
            if let Some(frame) = frame.filter(&mut wanted) {
                return Ok(frame);
            }
        }
    }

    /// Every frame seen so far and not yet read.
    pub fn drain(&self) -> Result<Vec<Vec<u8>>> {
        self.socket.set_nonblocking(true)?;
        let frames = std::iter::from_fn(|| self.read().transpose()).collect();
        self.socket.set_nonblocking(false)?;
        frames
    }

    /// The next frame, or `None` after a timeout.
    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        let mut buffer = [0; SNAP_LENGTH];
        loop {
            match (&self.socket).read(&mut buffer) {
                Ok(length) => return Ok(Some(buffer[..length].to_vec())),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

fn every_protocol_on(link: &Link) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is a socket address type, and valid when zeroed.
    let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    address.sll_family = libc::AF_PACKET as u16;
    address.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
    address.sll_ifindex = link.index as i32;
    // SAFETY: the storage holds a `sockaddr_ll`, as its family and this length say.
    unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as libc::socklen_t) }
}
