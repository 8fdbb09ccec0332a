//! The descriptors through which the lanes reach Linux.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tightwire_engine::{Frame, Lanes, TunnelId, Update};
use tightwire_packet::Ecn;
use tightwire_protocol::Endpoint;

use crate::Tun;
use crate::udp::{self, Sockets};

/// The lanes' descriptors for one tunnel. All write to them, and one reads.
pub struct KernelPath {
    pub tun: Arc<Tun>,
    pub udp: Sockets,
}

impl KernelPath {
    /// Reads one packet into `frame`, from a socket or else from the TUN device. Returns a
    /// datagram's origin.
    pub(crate) fn read(
        &self,
        socket: Option<usize>,
        frame: &mut Frame,
    ) -> io::Result<Option<(Endpoint, Ecn)>> {
        let Some(socket) = socket.and_then(|place| self.udp.iter().nth(place)) else {
            let len = self.tun.read(frame)?;
            frame.truncate(len);
            return Ok(None);
        };
        let udp::Received { len, from, tos } = udp::receive(socket, frame)?;
        frame.truncate(len);
        Ok(Some((from, Ecn::from_tos(tos))))
    }
}

/// Where the lanes find each tunnel's. They read nothing for a tunnel before it is offered.
#[derive(Clone)]
pub struct KernelPaths(Arc<[Mutex<Weak<KernelPath>>]>);

impl KernelPaths {
    pub fn new(tunnels: usize) -> Self {
        Self((0..tunnels).map(|_| Mutex::default()).collect())
    }

    /// The caller keeps `path` until the lanes have it.
    pub fn offer(&self, tunnel: TunnelId, path: &Arc<KernelPath>, lanes: &Lanes) {
        *self.place(tunnel) = Arc::downgrade(path);
        lanes.send(Update::ReopenTunnel(tunnel));
    }

    pub(crate) fn tunnels(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn get(&self, tunnel: TunnelId) -> Option<Arc<KernelPath>> {
        self.place(tunnel).upgrade()
    }

    fn place(&self, tunnel: TunnelId) -> MutexGuard<'_, Weak<KernelPath>> {
        (self.0[usize::from(tunnel.0)].lock()).unwrap_or_else(PoisonError::into_inner)
    }
}
