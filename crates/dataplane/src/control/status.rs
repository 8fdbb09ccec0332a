//! The lanes' counters, gathered on request.

use std::time::{Duration, Instant};

use crossbeam::channel::Receiver;
use rustc_hash::FxHashMap;
use tightwire_protocol::PeerId;

use crate::{Counters, FrameCounts, QueueCounters, SourceViolations};

pub struct Status {
    /// By tunnel.
    pub tunnels: Vec<Counters>,
    /// By tunnel.
    pub source_violations: Vec<FxHashMap<PeerId, SourceViolations>>,
    /// In the order of their ports and numbers.
    pub queues: Vec<QueueCounters>,
    pub frames: FrameCounts,
}

impl Status {
    fn merge(mut self, other: Self) -> Self {
        (self.tunnels.iter_mut().zip(&other.tunnels)).for_each(|(sum, more)| sum.add(more));
        for (all, more) in self
            .source_violations
            .iter_mut()
            .zip(other.source_violations)
        {
            (more.into_iter()).for_each(|(peer, it)| it.add_to(all, peer));
        }
        self.queues.extend(other.queues);
        self.queues
            .sort_by_key(|queue| (queue.port.0, queue.number));
        self.frames = self.frames.merge(other.frames);
        self
    }
}

pub struct PendingStatus {
    pub(crate) answers: Receiver<Status>,
    pub(crate) lanes: usize,
}

impl PendingStatus {
    /// Returns once each lane has applied all earlier updates and reported its peers' activity.
    pub fn wait(self, timeout: Duration) -> Option<Status> {
        let deadline = Instant::now() + timeout;
        let next = || self.answers.recv_deadline(deadline).ok();
        (1..self.lanes).try_fold(next()?, |sum, _| Some(sum.merge(next()?)))
    }
}
