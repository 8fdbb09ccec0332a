//! Takes the peers' transports out of a lane, for a restart.

use tightwire_protocol::PeerId;

use super::Peers;
use crate::control::Transports;
use crate::sched::lock;
use crate::{PeerRef, TunnelId};

impl Peers {
    pub fn detach_transports(&mut self) -> Transports {
        // Where the lanes share the peers, the first lane takes all of them.
        let takes_peers = !self.are_shared() || self.lane == 0;
        let slots = self.table.0.iter().map(|it| it.slots.len()).sum();
        let mut detached = Vec::with_capacity(if takes_peers { slots } else { 0 });
        for (peers, tunnel) in self.table.0.iter_mut().zip((0..).map(TunnelId)) {
            peers.sessions.clear();
            let slots = peers.slots.iter_mut().filter(|_| takes_peers);
            for (slot, peer) in slots.zip((0..).map(PeerId)) {
                let transport =
                    slot.if_used(|it| it.transport.detach(&mut lock(&self.shared.staging)));
                detached.extend(transport.map(|it| (PeerRef { tunnel, peer }, it)));
            }
        }
        detached
    }
}
