//! Single datagrams from one host to another.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use socket2::SockRef;

use crate::TIMEOUT;
use crate::network::Host;

/// The buffer holds any stream's window, whatever the machine's default size is.
const RECEIVE_BUFFER: usize = 4 << 20;
pub(super) const MAX_DATAGRAM: usize = 65_535;

/// A UDP socket on each of two hosts. ICMP errors do not disturb them.
pub struct Pipe {
    pub source: UdpSocket,
    pub sink: UdpSocket,
}

impl Pipe {
    pub fn open(from: &Host, to: &Host) -> Result<Self> {
        Ok(Self {
            source: from.udp_socket()?,
            sink: to.udp_socket()?,
        })
    }

    pub fn send(&self, payload: &[u8]) -> Result<()> {
        self.source.send_to(payload, self.sink.local_addr()?)?;
        Ok(())
    }

    pub fn set_ttl(&self, ttl: u8) -> Result<()> {
        let source = SockRef::from(&self.source);
        match self.source.local_addr()? {
            SocketAddr::V4(_) => Ok(source.set_ttl_v4(ttl.into())?),
            SocketAddr::V6(_) => Ok(source.set_unicast_hops_v6(ttl.into())?),
        }
    }

    /// Sets DSCP and ECN.
    pub fn set_tos(&self, tos: u8) -> Result<()> {
        let source = SockRef::from(&self.source);
        match self.source.local_addr()? {
            SocketAddr::V4(_) => Ok(source.set_tos_v4(tos.into())?),
            SocketAddr::V6(_) => Ok(source.set_tclass_v6(tos.into())?),
        }
    }

    /// The next datagram, if one comes within `limit`.
    pub fn receive(&self, limit: Duration) -> Result<Option<Vec<u8>>> {
        self.sink.set_read_timeout(Some(limit))?;
        let mut buffer = [0; MAX_DATAGRAM];
        Ok(receive(&self.sink, &mut buffer)?.map(<[u8]>::to_vec))
    }

    /// Sends `payload` once, and fails unless it is the next to arrive.
    pub fn carry(&self, payload: &[u8]) -> Result<()> {
        self.send(payload)?;
        let (length, sink) = (payload.len(), self.sink.local_addr()?);
        let arrived = self.receive(TIMEOUT)?;
        let arrived = arrived.with_context(|| format!("{length} bytes never reached {sink}"))?;
        ensure!(
            arrived == payload,
            "{length} bytes were sent to {sink}, but {} others arrived",
            arrived.len()
        );
        Ok(())
    }
}

impl Host {
    /// A socket on a free port, whose reads give up after [`TIMEOUT`].
    pub fn udp_socket(&self) -> Result<UdpSocket> {
        let socket = self.namespace.enter(|| {
            UdpSocket::bind((self.address, 0))
                .with_context(|| format!("cannot bind to {}", self.address))
        })?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, RECEIVE_BUFFER)?;
        Ok(socket)
    }
}

/// The next datagram, or `None` once the socket's time-out has passed.
pub(super) fn receive<'a>(socket: &UdpSocket, buffer: &'a mut [u8]) -> Result<Option<&'a [u8]>> {
    loop {
        match socket.recv(buffer) {
            Ok(length) => return Ok(Some(&buffer[..length])),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error.into()),
        }
    }
}
