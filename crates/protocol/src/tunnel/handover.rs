//! Passes a tunnel's peers from one process to the next.
//!
//! Both tunnels are suspended meanwhile. The caller gives a suspended tunnel no datagram, so that no
//! session can begin in it.

use std::hint::black_box;

use super::Tunnel;
use crate::session::SpareKeypairs;
use crate::transport::SLOTS;
use crate::{DetachedTransport, Endpoint, Instant, PeerId, PeerState};

impl Tunnel {
    /// Defers all initiations until [`resume`](Self::resume).
    pub fn suspend(&mut self) {
        (self.shared.is_suspended, self.shared.initiations_left) = (true, 0);
    }

    pub fn is_suspended(&self) -> bool {
        self.shared.is_suspended
    }

    /// The next [`handle_timeout`](Self::handle_timeout) sends the initiations that are still needed.
    pub fn resume(&mut self) {
        self.shared.is_suspended = false;
    }

    /// About how many keypairs the peers have.
    pub fn count_keypairs(&self) -> usize {
        self.shared.indices.len()
    }

    /// Allocates what importing this many keypairs will need.
    pub fn allocate_keypairs(&mut self, count: usize) {
        let count = count.min(self.peers.len() * SLOTS);
        self.shared.spare_keypairs = SpareKeypairs::allocate(count);
        self.shared.indices.reserve(count);
        self.shared.monitor.reserve(count.min(self.peers.len()));
    }

    /// Wipes the keypairs that were exported, and frees those that no import has needed.
    pub fn free_spare_keypairs(&mut self) {
        self.shared.spare_keypairs = SpareKeypairs::default();
    }

    /// Like [`set_endpoint`](Self::set_endpoint), with the local address that the peer sends to.
    pub fn adopt_endpoint(&mut self, now: Instant, id: PeerId, endpoint: Endpoint) {
        self.with_peer(id, |peer, shared| {
            peer.adopt_endpoint(now, endpoint, shared)
        });
    }

    /// Brings these peers into the cache, before they are exported or imported.
    ///
    /// The CPU overlaps the cache misses of a loop that only reads. The real work is too long for that,
    /// and would wait for one miss after another.
    pub fn prefetch(&self, ids: impl Iterator<Item = PeerId> + Clone) {
        let peers = ids.clone().filter_map(|id| self.peers.get(&id));
        peers.for_each(|peer| peer.prefetch());
        ids.for_each(|id| _ = black_box(self.shared.monitor.export(id)));
    }

    /// Like [`prefetch`](Self::prefetch), for the memory of the next `count` imported keypairs.
    pub fn prefetch_keypairs(&self, count: usize) {
        self.shared.spare_keypairs.prefetch(count);
    }

    /// The peer stays, without sessions. The transport's earlier reports must have been handled.
    pub fn export_peer(
        &mut self,
        now: Instant,
        id: PeerId,
        transport: DetachedTransport,
    ) -> Option<PeerState> {
        self.with_peer(id, |peer, shared| peer.export(now, transport, shared))
    }

    /// The state must come from a tunnel with the same private key. A tunnel on standby ignores it.
    pub fn import_peer(&mut self, now: Instant, id: PeerId, state: PeerState) {
        if !self.shared.is_standby {
            self.with_peer(id, |peer, shared| peer.import(now, state, shared));
        }
    }
}
