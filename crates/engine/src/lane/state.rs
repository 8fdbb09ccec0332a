//! A lane's tunnels and peers.

use std::mem;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use tightwire_packet::PrefixTable;
use tightwire_protocol::{Endpoint, PeerId, Transport};

use crate::balance::Demand;
use crate::team::lock;
use crate::{Counters, Path, PeerRef, PortId, Stray, Tenure, Threads, TunnelId, TunnelSetup};

/// In place of a lane, for a peer that is between two.
pub(super) const MOVING: u8 = u8::MAX;

/// A removed tunnel stays as one without peers, so packets on their way find no special case.
#[derive(Default)]
pub(super) struct Tunnel {
    pub mtu: u16,
    pub clamp_mss: bool,
    pub allowed_ips: Arc<PrefixTable<PeerId>>,
    /// By local session index. We draw those at random, so no sender can make them collide.
    pub sessions: FxHashMap<u32, PeerId>,
    /// By peer: the lane that takes its packets.
    pub owners: Vec<u8>,
    pub peers: Vec<Slot>,
    pub counters: Counters,
    /// It has room for all peers.
    pub strays: FxHashMap<PeerId, Stray>,
}

pub(super) enum Slot {
    Own(Box<Peer>),
    Shared(Arc<Mutex<Peer>>),
    Away,
}

impl Slot {
    #[inline(always)]
    pub fn with<T>(&mut self, work: impl FnOnce(&mut Peer) -> T) -> Option<T> {
        let mut guard;
        let peer = match self {
            Self::Own(peer) => &mut **peer,
            Self::Shared(peer) => {
                guard = lock(peer);
                &mut *guard
            }
            Self::Away => return None,
        };
        Some(work(peer))
    }
}

/// Neighbours in memory may be on other cores.
#[repr(C, align(64))]
pub(super) struct Peer {
    /// The endpoint that `path` leads to.
    pub path_endpoint: Option<Endpoint>,
    pub transport: Transport,
    pub demand: Demand,
    pub keeps_source: bool,
    /// The port by which the last opened packet left: the guess for the next one.
    pub exit: Option<PortId>,
    /// Whether the peer is in a reporter's lists.
    pub listed_active: bool,
    pub listed_unsent: bool,
    pub path: Path,
}

impl Peer {
    fn new() -> Self {
        Self {
            path_endpoint: None,
            transport: Transport::new(),
            demand: Demand::default(),
            keeps_source: true,
            exit: None,
            listed_active: false,
            listed_unsent: false,
            path: Path::Socket,
        }
    }

    /// After a peer has roamed, the socket serves until the control thread has the new path.
    pub fn forget_outdated_path(&mut self) {
        // A peer whose packets merely arrive on another device is still reached the same way.
        let addresses = |endpoint: &Endpoint| endpoint.arriving_on(0);
        if self.path_endpoint.as_ref().map(addresses) != self.transport.endpoint().map(addresses) {
            (self.path, self.path_endpoint) = (Path::Socket, None);
            self.keeps_source = true;
        }
    }

    /// Where the socket sends to, and from.
    pub fn socket_endpoint(&self) -> Option<Endpoint> {
        let endpoint = *self.transport.endpoint()?;
        Some(if self.keeps_source {
            endpoint
        } else {
            endpoint.without_local()
        })
    }
}

pub(crate) struct Tunnels(Vec<Tunnel>);

impl Tunnels {
    /// `owners` has each peer's lane, by tunnel.
    pub fn for_lanes(threads: Threads, setups: Vec<TunnelSetup>, owners: &[Vec<u8>]) -> Vec<Self> {
        let mut all: Vec<_> = (0..threads.lanes).map(|_| Self(Vec::new())).collect();
        for (setup, owners) in setups.into_iter().zip(owners) {
            let allowed_ips = Arc::new(setup.allowed_ips);
            let is_shared = threads.tenure == Tenure::Shared;
            let share = |_| is_shared.then(|| Arc::new(Mutex::new(Peer::new())));
            let shared: Vec<_> = (0..setup.peers).map(share).collect();
            for (tunnels, lane) in all.iter_mut().zip(0..) {
                let seat = |(&owner, shared): (&u8, &Option<Arc<_>>)| match shared {
                    Some(peer) => (lane, Slot::Shared(Arc::clone(peer))),
                    None if owner == lane => (lane, Slot::Own(Box::new(Peer::new()))),
                    None => (owner, Slot::Away),
                };
                let (owners, peers) = owners.iter().zip(&shared).map(seat).unzip();
                tunnels.0.push(Tunnel {
                    mtu: setup.mtu,
                    clamp_mss: setup.clamp_mss,
                    allowed_ips: Arc::clone(&allowed_ips),
                    owners,
                    peers,
                    strays: FxHashMap::with_capacity_and_hasher(setup.peers, Default::default()),
                    ..Tunnel::default()
                });
            }
        }
        all
    }

    /// Panics for a tunnel that the engine never had.
    #[inline(always)]
    pub(super) fn get(&mut self, tunnel: TunnelId) -> &mut Tunnel {
        &mut self.0[usize::from(tunnel.0)]
    }

    #[inline(always)]
    pub(super) fn counters(&mut self, tunnel: TunnelId) -> &mut Counters {
        &mut self.get(tunnel).counters
    }

    /// `None` if its tunnel has been removed.
    #[inline(always)]
    pub(super) fn owner(&mut self, id: PeerRef) -> Option<&mut u8> {
        self.get(id.tunnel).owners.get_mut(id.peer.0 as usize)
    }

    #[inline(always)]
    pub(super) fn slot(&mut self, id: PeerRef) -> Option<&mut Slot> {
        self.get(id.tunnel).peers.get_mut(id.peer.0 as usize)
    }

    /// `None` if the peer is on another lane, or its tunnel has been removed.
    #[inline(always)]
    pub(super) fn with<T>(&mut self, id: PeerRef, work: impl FnOnce(&mut Peer) -> T) -> Option<T> {
        self.slot(id)?.with(work)
    }

    pub(super) fn remove(&mut self, tunnel: TunnelId) -> Tunnel {
        mem::take(self.get(tunnel))
    }

    /// After this, no peer names a port.
    pub(super) fn forget_ports(&mut self) {
        for slot in self.0.iter_mut().flat_map(|tunnel| &mut tunnel.peers) {
            slot.with(|peer| {
                peer.exit = None;
                if matches!(peer.path, Path::Port(_)) {
                    peer.path = Path::Socket;
                }
            });
        }
    }

    /// What `read` finds in each.
    pub(super) fn gather<T>(&self, read: impl Fn(&Tunnel) -> T) -> Vec<T> {
        self.0.iter().map(read).collect()
    }
}
