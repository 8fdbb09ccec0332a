//! The peers' transports on their way out of the lanes, for a restart.

use crossbeam::channel::Receiver;
use tightwire_protocol::DetachedTransport;

use crate::PeerRef;

pub(crate) type Transports = Vec<(PeerRef, DetachedTransport)>;

pub struct PendingTransports {
    pub(crate) answers: Receiver<Transports>,
    pub(crate) lanes: usize,
}

impl PendingTransports {
    /// Whether [`Self::wait`] would return at once.
    pub fn is_complete(&self) -> bool {
        self.answers.len() == self.lanes
    }

    /// Once this returns, no lane has a key, and the lanes have queued their last reports.
    pub fn wait(self) -> impl Iterator<Item = (PeerRef, DetachedTransport)> {
        let all = Vec::from_iter(self.answers.iter().take(self.lanes));
        all.into_iter().flatten()
    }
}
