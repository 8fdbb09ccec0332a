//! Takes a peer's keypairs out of its lane for a restart, and puts them into the next process's.

use std::{fmt, iter, mem};

use super::keypairs::{Keypairs, SLOTS};
use super::{StagingBudget, Transport};
use crate::handover::TransportState;
use crate::session::SpareKeypairs;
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
    /// See [`Tunnel::prefetch`](crate::Tunnel::prefetch).
    pub fn prefetch(&self) {
        self.transport.keypairs.all().for_each(Session::prefetch);
    }

    pub(crate) fn export(mut self, spare: &mut SpareKeypairs) -> TransportState {
        let keypairs = &mut self.transport.keypairs;
        TransportState {
            keypairs: (keypairs.slots()).map(|slot| slot.take().map(|it| spare.export(it))),
            last_heard: keypairs.last_heard,
            is_keepalive_due: self.transport.keepalive_due,
            staged: self.staged,
        }
    }
}

impl Resumption {
    /// `installs` is the tunnel's count for this peer.
    pub(crate) fn new(
        state: TransportState,
        installs: u64,
        spare: &mut SpareKeypairs,
    ) -> Box<Resumption> {
        let mut keypairs = Keypairs::default();
        for (slot, pair) in keypairs.slots().into_iter().zip(state.keypairs) {
            *slot = pair.map(|pair| spare.import(*pair));
        }
        keypairs.last_heard = state.last_heard;
        if keypairs.all().next().is_some() {
            // Confirmation happens on the packet path, which must not allocate.
            keypairs.retired.reserve(SLOTS);
        }
        Box::new(Resumption {
            keypairs,
            installs,
            is_keepalive_due: state.is_keepalive_due,
            staged: state.staged,
        })
    }

    /// The receiver indices in the data messages that the peer may send.
    pub fn local_indices(&self) -> impl Iterator<Item = u32> {
        self.keypairs.all().map(Session::local_index)
    }
}

impl fmt::Debug for Resumption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resumption")
            .field("indices", &Vec::from_iter(self.local_indices()))
            .finish_non_exhaustive()
    }
}
