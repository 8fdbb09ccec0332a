//! A lane's tunnels and peers.

use std::mem;
use std::sync::{Arc, Mutex};

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;
use tightwire_protocol::{Endpoint, PeerId, Transport};

use crate::balance::Demand;
use crate::cache::{LINE, prefetch};
use crate::parcel::Label;
use crate::team::lock;
use crate::{
    BATCH, Counters, Ownership, Path, PeerRef, PortId, PortSet, SourceViolations, Threads, TunnelId,
};

/// In place of a lane, for a peer that is between two.
pub(super) const MOVING: u8 = u8::MAX;

/// A removed tunnel stays as one without peers, so packets on their way find no special case.
#[derive(Default)]
pub(super) struct Tunnel {
    /// By local session index. We draw those at random, so no sender can make them collide.
    pub sessions: FxHashMap<u32, PeerId>,
    /// By peer: the lane that takes its packets.
    pub owners: Vec<u8>,
    pub peers: Vec<Slot>,
    pub counters: Counters,
    /// It has room for all peers.
    pub source_violations: FxHashMap<PeerId, SourceViolations>,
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

/// What one lane keeps for a peer's number.
pub(crate) struct Seat {
    owner: u8,
    slot: Slot,
}

impl Seat {
    /// One for each lane.
    pub fn for_lanes(threads: Threads, owner: u8) -> impl Iterator<Item = Self> {
        let is_shared = threads.ownership == Ownership::Shared;
        let shared = is_shared.then(|| Arc::new(Mutex::new(Peer::new())));
        (0..threads.lanes as u8).map(move |lane| {
            let (owner, slot) = match &shared {
                Some(peer) => (lane, Slot::Shared(Arc::clone(peer))),
                None if owner == lane => (lane, Slot::Own(Box::new(Peer::new()))),
                None => (owner, Slot::Away),
            };
            Self { owner, slot }
        })
    }
}

/// Those at the start of a [`Peer`], which no ordinary packet touches.
const COLD_LINES: usize = 2;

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
    /// Those by which its packets have left, on this lane.
    pub ports: PortSet,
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
            ports: PortSet::default(),
            listed_active: false,
            listed_unsent: false,
            path: Path::Socket,
        }
    }

    /// After a peer has roamed, the socket serves until the control thread has the new path.
    pub(crate) fn forget_outdated_path(&mut self) {
        // A peer whose packets merely arrive on another device is still reached the same way.
        let addresses = |endpoint: &Endpoint| endpoint.arriving_on(0);
        if self.path_endpoint.as_ref().map(addresses) != self.transport.endpoint().map(addresses) {
            (self.path, self.path_endpoint) = (Path::Socket, None);
            self.keeps_source = true;
        }
    }

    /// Where the socket sends to, and from.
    pub(crate) fn socket_endpoint(&self) -> Option<Endpoint> {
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
    pub fn new(tunnels: usize) -> Self {
        Self((0..tunnels).map(|_| Tunnel::default()).collect())
    }

    /// For the tunnel's next number. Returns how many peers all tunnels have room for.
    pub(super) fn add_seat(&mut self, tunnel: TunnelId, Seat { owner, slot }: Seat) -> usize {
        let tunnel = self.get(tunnel);
        tunnel.owners.push(owner);
        tunnel.peers.push(slot);
        (tunnel.source_violations).reserve(tunnel.peers.len() - tunnel.source_violations.len());
        self.0.iter().map(|tunnel| tunnel.peers.len()).sum()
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

    /// Fetches what these packets need of their peers. Each step needs the one before, so it is
    /// taken for all packets before the next.
    #[inline(never)]
    pub(super) fn prefetch(&self, labels: impl Iterator<Item = Label>) {
        let own = |label: Label| {
            let PeerRef { tunnel, peer } = label.peer();
            match self.0[usize::from(tunnel.0)].peers.get(peer.0 as usize)? {
                Slot::Own(peer) => Some((&**peer, label.is_sealed())),
                _ => None,
            }
        };
        let peers: ArrayVec<_, BATCH> = labels.take(BATCH).filter_map(own).collect();
        for &(peer, _) in &peers {
            let lines = (COLD_LINES * LINE..size_of::<Peer>()).step_by(LINE);
            lines.for_each(|offset| prefetch(std::ptr::from_ref(peer).wrapping_byte_add(offset)));
        }
        let pairs = || {
            (peers.iter()).filter_map(|&(it, is_sealed)| Some((it.transport.current()?, is_sealed)))
        };
        pairs().for_each(|(pair, _)| prefetch(pair));
        for (pair, is_sealed) in pairs() {
            let [send_key, receive_key, window] = pair.addresses();
            let key = if is_sealed { receive_key } else { send_key };
            // From its reference count to its last byte.
            prefetch(key.wrapping_sub(16));
            prefetch(key.wrapping_add(31));
            if is_sealed {
                prefetch(window);
            }
        }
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
