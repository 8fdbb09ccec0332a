//! The descriptors through which the lanes exchange packets with Linux.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tightwire_dataplane::{Lanes, Ownership, Threads, TunnelId, Update};
use tightwire_host::Tun;
use tightwire_sys::{Error, EventFd};

use super::{Bursts, UdpGro};
use crate::udp::{Listener, Sockets};

/// One tunnel's TUN device and UDP sockets. Every lane writes to them, and each has one reader.
pub struct KernelPath {
    pub tun: Arc<Tun>,
    pub port: u16,
    pub udp: Sockets,
    /// The other sockets on the port, which only the control thread uses.
    pub control_udp: Sockets,
    is_paused: AtomicBool,
}

/// One of a tunnel's descriptors.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Descriptor {
    Socket(usize),
    Missteered,
    Tun(usize),
}

impl KernelPath {
    pub fn new(tun: Arc<Tun>, listener: Listener) -> Arc<Self> {
        Arc::new(Self {
            tun,
            port: listener.port,
            udp: listener.lane,
            control_udp: listener.control,
            is_paused: AtomicBool::new(false),
        })
    }

    /// Linux asks any socket on the port whether to merge arriving datagrams.
    pub fn set_gro(&self, is_on: bool) {
        self.udp.set_gro(is_on);
        self.control_udp.set_gro(is_on);
    }

    /// The lanes only write to a paused path, so its packets wait in Linux. They notice the change
    /// when the path is next [offered](KernelPaths::offer).
    pub fn set_paused(&self, is_paused: bool) {
        if self.is_paused.swap(is_paused, Ordering::Relaxed) && !is_paused {
            // A new process that has failed to take over may have changed the sockets meanwhile.
            self.udp.expect_unsized_batches();
        }
    }

    /// Drops the packets that wait in Linux. Only a flood outlasts the reads, and its packets are
    /// then newer than the call.
    pub fn discard_waiting(&self) {
        /// More than a TUN queue or a socket holds.
        const MAX_READS: usize = 1 << 15;
        let queues = self.tun.queues.iter().map(AsFd::as_fd);
        for queue in queues.chain(self.udp.iter().map(AsFd::as_fd)) {
            // A short read drops the rest of its packet.
            let read = |_: &usize| rustix::io::read(queue, &mut [0; 64]).is_ok();
            (0..MAX_READS).take_while(read).for_each(drop);
        }
    }

    pub(super) fn is_paused(&self) -> bool {
        self.is_paused.load(Ordering::Relaxed)
    }

    /// Returns each descriptor with the number of its reader.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = (usize, Descriptor, BorrowedFd<'_>)> {
        let sockets = self.udp.iter().map(AsFd::as_fd).enumerate();
        let sockets = sockets.map(|(n, fd)| (n % self.udp.readers(), Descriptor::Socket(n), fd));
        let missteered = (0, Descriptor::Missteered, self.udp.missteered().as_fd());
        let queues = self.tun.queues.iter().map(AsFd::as_fd).enumerate();
        let queues = queues.map(|(queue, fd)| (queue, Descriptor::Tun(queue), fd));
        sockets.chain([missteered]).chain(queues)
    }
}

/// The table in which the lanes find each tunnel's descriptors, once they have been offered.
#[derive(Clone)]
pub struct KernelPaths {
    slots: Arc<[Mutex<Weak<KernelPath>>]>,
    pub udp_gro: Arc<UdpGro>,
    pub bursts: Arc<Bursts>,
}

impl KernelPaths {
    pub fn new(tunnels: usize, udp_gro: Arc<UdpGro>) -> Result<Self, Error> {
        Ok(Self {
            slots: (0..tunnels).map(|_| Mutex::default()).collect(),
            udp_gro,
            bursts: Arc::new(Bursts::new(EventFd::new()?)),
        })
    }

    /// How many lanes read each tunnel: just enough that every lane reads one tunnel, since each
    /// descriptor lengthens a lane's poll. A tunnel with a single peer gets one reader, because
    /// other lanes would only hand the packets back to the peer's lane.
    pub fn readers(threads: Threads, tunnels: usize, peers: usize) -> usize {
        match peers == 1 && threads.ownership != Ownership::Shared {
            true => 1,
            false => threads.lanes.div_ceil(tunnels.max(1)),
        }
    }

    /// Publishes a tunnel's descriptors. The caller must keep `path` alive until the lanes have it.
    pub fn offer(&self, tunnel: TunnelId, path: &Arc<KernelPath>, lanes: &Lanes) {
        *self.slot(tunnel) = Arc::downgrade(path);
        lanes.send(Update::ReopenTunnel(tunnel));
        // The rules have not been judged for these sockets, and inherited ones may have GRO on.
        self.bursts.waker.notify();
    }

    /// The paths that have been offered. Holding one keeps its port in use.
    pub fn iter(&self) -> impl Iterator<Item = Arc<KernelPath>> {
        let tunnels = (0..).map(TunnelId).take(self.tunnels());
        tunnels.filter_map(|tunnel| self.get(tunnel))
    }

    pub(crate) fn tunnels(&self) -> usize {
        self.slots.len()
    }

    pub(crate) fn get(&self, tunnel: TunnelId) -> Option<Arc<KernelPath>> {
        self.slot(tunnel).upgrade()
    }

    fn slot(&self, tunnel: TunnelId) -> MutexGuard<'_, Weak<KernelPath>> {
        (self.slots[usize::from(tunnel.0)].lock()).unwrap_or_else(PoisonError::into_inner)
    }
}
