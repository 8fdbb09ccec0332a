//! Takes a peer's keypairs out of its lane for a restart, and puts them into the next process's.

use std::{fmt, iter, mem};

use super::keypairs::{Keypairs, SLOTS};
use super::{StagingBudget, Transport};
use crate::handover::TransportState;
use crate::{Instant, Session};

/// A transport that has left its lane, so that its counters and windows are final.
pub struct DetachedTransport {
    /// It may still have activity and events to report.
    pub(crate) transport: Transport,
    staged: Vec<Box<[u8]>>,
}

/// The keypairs and staged packets of an earlier process.
pub struct Resumption {
    keypairs: Keypairs,
    indices: Vec<u32>,
    installs: u64,
    is_keepalive_due: bool,
    staged: Vec<Box<[u8]>>,
}

impl Transport {
    /// Leaves no keypair behind. So this transport takes no further counter, and accepts no further
    /// message, not even one that is being decrypted.
    pub fn detach(&mut self, staging: &mut StagingBudget) -> DetachedTransport {
        let mut transport = mem::take(self);
        // The tunnel ignores a transport that lags in this count, and on standby it resumes none.
        self.installs = transport.installs;
        self.endpoint = mem::take(&mut transport.endpoint);
        if let Some(endpoint) = self.endpoint.endpoint {
            transport.endpoint.adopt(endpoint, self.endpoint.learnt);
        }
        let staged = iter::from_fn(|| transport.staged.pop(staging)).collect();
        DetachedTransport { transport, staged }
    }

    /// Returns how many staged packets were dropped.
    pub(super) fn resume(&mut self, new: Resumption, staging: &mut StagingBudget) -> usize {
        (self.keypairs, self.installs) = (new.keypairs, new.installs);
        self.keepalive_due = new.is_keepalive_due;
        (self.events, self.wanted_until) = (0, Instant::default());
        let staged = new.staged.iter();
        staged.map(|packet| self.stage(packet, staging)).sum()
    }
}

impl DetachedTransport {
    pub(crate) fn export(mut self) -> TransportState {
        let keypairs = &mut self.transport.keypairs;
        TransportState {
            keypairs: (keypairs.slots()).map(|slot| slot.as_deref().map(Session::export)),
            last_heard: keypairs.last_heard,
            is_keepalive_due: self.transport.keepalive_due,
            staged: self.staged,
        }
    }
}

impl Resumption {
    /// `installs` is the tunnel's count for this peer.
    pub(crate) fn new(state: TransportState, installs: u64) -> Box<Resumption> {
        let (mut keypairs, mut indices) = (Keypairs::default(), Vec::new());
        for (slot, pair) in keypairs.slots().into_iter().zip(state.keypairs) {
            *slot = pair.map(|pair| Session::import(*pair));
            indices.extend(slot.as_deref().map(Session::local_index));
        }
        keypairs.last_heard = state.last_heard;
        if !indices.is_empty() {
            // Confirmation happens on the packet path, which must not allocate.
            keypairs.retired.reserve(SLOTS);
        }
        Box::new(Resumption {
            keypairs,
            indices,
            installs,
            is_keepalive_due: state.is_keepalive_due,
            staged: state.staged,
        })
    }

    /// The receiver indices in the data messages that the peer may send.
    pub fn local_indices(&self) -> &[u32] {
        &self.indices
    }
}

impl fmt::Debug for Resumption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resumption")
            .field("indices", &self.indices)
            .finish_non_exhaustive()
    }
}
