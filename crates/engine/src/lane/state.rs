//! A lane's tunnels and peers.

use std::mem;
use std::net::IpAddr;

use rustc_hash::FxHashMap;
use tightwire_packet::PrefixTable;
use tightwire_protocol::{Endpoint, PeerId, Transport};

use crate::batch::PeerRef;
use crate::{ArenaId, Counters, Path, Stray, TunnelId, TunnelSetup};

/// A removed tunnel stays as one without peers, so packets on their way find no special case.
#[derive(Default)]
pub(super) struct Tunnel {
    pub mtu: u16,
    pub clamp_mss: bool,
    pub allowed_ips: PrefixTable<PeerId>,
    /// By local session index. We draw those at random, so no sender can make them collide.
    pub sessions: FxHashMap<u32, PeerId>,
    pub peers: Vec<Peer>,
    pub counters: Counters,
    /// It has room for one of each peer.
    pub strays: Vec<Stray>,
}

impl Tunnel {
    #[cold]
    pub fn note_stray(&mut self, peer: PeerId, last_source: IpAddr) {
        let place = self.peers[peer.0 as usize].stray.get_or_insert_with(|| {
            self.strays.push(Stray {
                peer,
                packets: 0,
                last_source,
            });
            self.strays.len() as u32 - 1
        });
        let stray = &mut self.strays[*place as usize];
        (stray.packets, stray.last_source) = (stray.packets + 1, last_source);
    }
}

pub(super) struct Peer {
    pub transport: Transport,
    pub path: Path,
    /// The endpoint that `path` leads to.
    pub path_endpoint: Option<Endpoint>,
    pub keeps_source: bool,
    /// The arena from which the last opened packet left: the guess for the next one.
    pub exit_arena: Option<ArenaId>,
    /// Its place among the tunnel's strays.
    stray: Option<u32>,
    /// Whether the peer is in the reporter's lists.
    pub listed_active: bool,
    pub listed_unsent: bool,
}

impl Peer {
    fn new() -> Self {
        Self {
            transport: Transport::new(),
            path: Path::Socket,
            path_endpoint: None,
            keeps_source: true,
            exit_arena: None,
            stray: None,
            listed_active: false,
            listed_unsent: false,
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

pub(super) struct Tunnels(Vec<Tunnel>);

impl Tunnels {
    pub fn new(setups: Vec<TunnelSetup>) -> Self {
        let tunnels = setups.into_iter().map(|setup| Tunnel {
            mtu: setup.mtu,
            clamp_mss: setup.clamp_mss,
            allowed_ips: setup.allowed_ips,
            peers: (0..setup.peers).map(|_| Peer::new()).collect(),
            strays: Vec::with_capacity(setup.peers),
            ..Tunnel::default()
        });
        Self(tunnels.collect())
    }

    /// Panics for a tunnel that the engine never had.
    #[inline]
    pub fn get(&mut self, tunnel: TunnelId) -> &mut Tunnel {
        &mut self.0[usize::from(tunnel.0)]
    }

    #[inline]
    pub fn counters(&mut self, tunnel: TunnelId) -> &mut Counters {
        &mut self.get(tunnel).counters
    }

    /// `None` if its tunnel has been removed.
    #[inline]
    pub fn peer(&mut self, peer: PeerRef) -> Option<&mut Peer> {
        self.get(peer.tunnel).peers.get_mut(peer.peer.0 as usize)
    }

    pub fn remove(&mut self, tunnel: TunnelId) -> Tunnel {
        mem::take(self.get(tunnel))
    }

    /// After this, no peer names a port or an arena.
    pub fn forget_ports(&mut self) {
        for peer in self.0.iter_mut().flat_map(|tunnel| &mut tunnel.peers) {
            peer.exit_arena = None;
            if matches!(peer.path, Path::Port(_)) {
                peer.path = Path::Socket;
            }
        }
    }

    /// What `read` finds in each.
    pub fn gather<T>(&self, read: impl Fn(&Tunnel) -> T) -> Vec<T> {
        self.0.iter().map(read).collect()
    }
}
