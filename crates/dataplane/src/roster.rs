//! Which lane has which peer, and which peers' numbers are free.
//!
//! Packets and reports name a peer by its number alone. So that none of them reaches a successor,
//! a removed peer's number is free only after a sweep, and after all reports up to its end.

use std::sync::Arc;

use tightwire_protocol::PeerId;

use crate::lane::Sweep;
use crate::{Ownership, PeerRef, Threads, TunnelId};

pub(crate) struct Roster {
    threads: Threads,
    /// How many lanes have a queue. They are the first.
    receivers: usize,
    /// By tunnel and peer.
    owners: Vec<Vec<u8>>,
    seated: usize,
    /// By tunnel.
    free: Vec<Vec<PeerId>>,
    /// They wait for a sweep to begin.
    removed: Vec<PeerRef>,
    draining: Option<(Arc<Sweep>, Vec<PeerRef>)>,
}

impl Roster {
    pub fn new(threads: Threads, receivers: usize, tunnels: usize) -> Self {
        Self {
            threads,
            receivers,
            owners: vec![Vec::new(); tunnels],
            seated: 0,
            free: vec![Vec::new(); tunnels],
            removed: Vec::new(),
            draining: None,
        }
    }

    pub fn owner(&self, id: PeerRef) -> Option<usize> {
        let owners = self.owners.get(usize::from(id.tunnel.0))?;
        owners.get(id.peer.0 as usize).map(|&lane| lane.into())
    }

    /// Returns whether that is another lane.
    pub(crate) fn reassign(&mut self, id: PeerRef, lane: u8) -> bool {
        let owner = &mut self.owners[usize::from(id.tunnel.0)][id.peer.0 as usize];
        std::mem::replace(owner, lane) != lane
    }

    pub(crate) fn reuse(&mut self, tunnel: TunnelId) -> Option<PeerId> {
        self.free[usize::from(tunnel.0)].pop()
    }

    /// The tunnel's next number, and its lane. Peers that can move start out where packets arrive:
    /// on a lane with a queue, or if none has one, on the one that reads their tunnel.
    pub fn extend(&mut self, tunnel: TunnelId) -> (PeerId, u8) {
        let lane = match self.threads.ownership {
            Ownership::Balanced if self.receivers == 0 => self.threads.lane_of(tunnel.0.into()),
            Ownership::Balanced => self.seated % self.receivers,
            Ownership::Fixed | Ownership::Shared => self.threads.lane_of(self.seated),
        };
        self.seated += 1;
        let owners = &mut self.owners[usize::from(tunnel.0)];
        owners.push(lane as u8);
        (PeerId(owners.len() as u32 - 1), lane as u8)
    }

    pub(crate) fn note_removed(&mut self, id: PeerRef) {
        self.removed.push(id);
    }

    /// One for the lanes to begin, if numbers wait for it.
    pub(crate) fn next_sweep(&mut self) -> Option<Arc<Sweep>> {
        if self.removed.is_empty() || self.draining.is_some() {
            return None;
        }
        let sweep = Arc::new(Sweep::moving(self.threads.lanes, Vec::new()));
        self.draining = Some((Arc::clone(&sweep), std::mem::take(&mut self.removed)));
        Some(sweep)
    }

    pub(crate) fn has_drained(&self) -> bool {
        (self.draining.as_ref()).is_some_and(|(sweep, _)| sweep.is_over())
    }

    /// To be called once [`Self::has_drained`], and no report was left after that.
    pub(crate) fn free_drained(&mut self) {
        for id in self.draining.take().into_iter().flat_map(|(_, ids)| ids) {
            self.free[usize::from(id.tunnel.0)].push(id.peer);
        }
    }
}
