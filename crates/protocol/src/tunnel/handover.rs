//! Passes a tunnel's peers from one process to the next.
//!
//! Both tunnels are suspended meanwhile. The caller gives a suspended tunnel no datagram, so that no
//! session can begin in it.

use super::Tunnel;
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

    /// Like [`set_endpoint`](Self::set_endpoint), with the local address that the peer sends to.
    pub fn adopt_endpoint(&mut self, now: Instant, id: PeerId, endpoint: Endpoint) {
        self.with_peer(id, |peer, shared| {
            peer.adopt_endpoint(now, endpoint, shared)
        });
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
