//! Which lane owns which peer, and which peers' numbers are free.
//!
//! Packets and reports name a peer by its number alone. So that none of them reaches a successor,
//! a removed peer's number is free only after a grace period, and after all reports up to its end.

use std::sync::Arc;

use tightwire_protocol::PeerId;

use super::GracePeriod;
use crate::{Ownership, PeerRef, Threads, TunnelId};

pub(crate) struct Assignment {
    threads: Threads,
    /// How many lanes have a NIC queue. These lanes come first.
    receivers: usize,
    /// By tunnel and peer.
    owners: Vec<Vec<u8>>,
    assigned: usize,
    /// By tunnel.
    free: Vec<Vec<PeerId>>,
    /// Removed peers that wait for a grace period to begin.
    removed: Vec<PeerRef>,
    draining: Option<(Arc<GracePeriod>, Vec<PeerRef>)>,
}

impl Assignment {
    pub fn new(threads: Threads, receivers: usize, tunnels: usize) -> Self {
        Self {
            threads,
            receivers,
            owners: vec![Vec::new(); tunnels],
            assigned: 0,
            free: vec![Vec::new(); tunnels],
            removed: Vec::new(),
            draining: None,
        }
    }

    pub fn owner(&self, id: PeerRef) -> Option<usize> {
        let owners = self.owners.get(usize::from(id.tunnel.0))?;
        owners.get(id.peer.0 as usize).map(|&lane| lane.into())
    }

    /// Returns whether the peer was on another lane.
    pub fn reassign(&mut self, id: PeerRef, lane: u8) -> bool {
        let owner = &mut self.owners[usize::from(id.tunnel.0)][id.peer.0 as usize];
        std::mem::replace(owner, lane) != lane
    }

    pub fn reuse(&mut self, tunnel: TunnelId) -> Option<PeerId> {
        self.free[usize::from(tunnel.0)].pop()
    }

    /// Returns the tunnel's next number and its lane. Peers that can migrate start out where packets arrive:
    /// on a lane with a queue, or if none has one, on the lane that reads their tunnel.
    pub fn extend(&mut self, tunnel: TunnelId) -> (PeerId, u8) {
        let lane = match self.threads.ownership {
            Ownership::Balanced if self.receivers == 0 => self.threads.lane_of(tunnel.0.into()),
            Ownership::Balanced => self.assigned % self.receivers,
            Ownership::Fixed | Ownership::Shared => self.threads.lane_of(self.assigned),
        };
        self.assigned += 1;
        let owners = &mut self.owners[usize::from(tunnel.0)];
        owners.push(lane as u8);
        (PeerId(owners.len() as u32 - 1), lane as u8)
    }

    pub fn note_removed(&mut self, id: PeerRef) {
        self.removed.push(id);
    }

    /// Returns a grace period for the lanes to begin, if removed peers wait for one.
    pub fn next_grace_period(&mut self) -> Option<Arc<GracePeriod>> {
        if self.removed.is_empty() || self.draining.is_some() {
            return None;
        }
        let period = Arc::new(GracePeriod::migrating(self.threads.lanes, Vec::new()));
        self.draining = Some((Arc::clone(&period), std::mem::take(&mut self.removed)));
        Some(period)
    }

    pub fn has_drained(&self) -> bool {
        (self.draining.as_ref()).is_some_and(|(period, _)| period.is_over())
    }

    /// Call this if [`Self::has_drained`] was true, and no report was left after that.
    pub fn free_drained(&mut self) {
        for id in self.draining.take().into_iter().flat_map(|(_, ids)| ids) {
            self.free[usize::from(id.tunnel.0)].push(id.peer);
        }
    }
}
