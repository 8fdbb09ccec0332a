//! The descriptors through which the lanes reach Linux.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tightwire_dataplane::{Lanes, Ownership, Threads, TunnelId, Update};
use tightwire_host::Tun;

use crate::udp::Sockets;

/// The lanes' descriptors for one tunnel. All write to them, and each is read by one.
pub struct KernelPath {
    pub tun: Arc<Tun>,
    pub udp: Sockets,
}

/// One of a tunnel's descriptors.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Descriptor {
    Socket(usize),
    Strays,
    Tun(usize),
}

impl KernelPath {
    /// Each with the number of its reader.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = (usize, Descriptor, BorrowedFd<'_>)> {
        let sockets = (self.udp.iter().enumerate()).map(|(place, it)| {
            (
                place % self.udp.readers(),
                Descriptor::Socket(place),
                it.as_fd(),
            )
        });
        let strays = (0, Descriptor::Strays, self.udp.strays().as_fd());
        let queues =
            (self.tun.queues().enumerate()).map(|(queue, fd)| (queue, Descriptor::Tun(queue), fd));
        sockets.chain([strays]).chain(queues)
    }
}

/// Where the lanes find each tunnel's. They read nothing for a tunnel before it is offered.
#[derive(Clone)]
pub struct KernelPaths(Arc<[Mutex<Weak<KernelPath>>]>);

impl KernelPaths {
    pub fn new(tunnels: usize) -> Self {
        Self((0..tunnels).map(|_| Mutex::default()).collect())
    }

    /// How many lanes read a tunnel: so many that every lane reads one, and no more, since each
    /// descriptor makes a lane's turn longer. A lone peer's packets would only be handed back to its
    /// lane.
    pub fn readers(threads: Threads, tunnels: usize, peers: usize) -> usize {
        match peers == 1 && threads.ownership != Ownership::Shared {
            true => 1,
            false => threads.lanes.div_ceil(tunnels.max(1)),
        }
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
