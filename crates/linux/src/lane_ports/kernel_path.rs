//! The descriptors through which the lanes reach Linux.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tightwire_engine::{Lanes, TunnelId, Update};

use crate::Tun;
use crate::udp::Sockets;

/// The lanes' descriptors for one tunnel. All write to them, and one reads.
pub struct KernelPath {
    pub tun: Arc<Tun>,
    pub udp: Sockets,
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
