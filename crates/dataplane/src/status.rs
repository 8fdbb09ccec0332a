//! The lanes' counters, gathered on request.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use crossbeam::channel::Receiver;
use rustc_hash::FxHashMap;
use tightwire_protocol::{self as protocol, PeerId};

use crate::{Counters, FrameCounts, QueueCounters};

pub struct Status {
    /// By tunnel.
    pub tunnels: Vec<Counters>,
    /// By tunnel.
    pub source_violations: Vec<FxHashMap<PeerId, SourceViolations>>,
    /// In the order of their ports and numbers.
    pub queues: Vec<QueueCounters>,
    pub frames: FrameCounts,
}

/// What a peer has sent from outside its allowed IPs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceViolations {
    pub packets: u64,
    pub last_source: IpAddr,
    pub last_at: protocol::Instant,
}

impl SourceViolations {
    pub(crate) fn add_to(self, source_violations: &mut FxHashMap<PeerId, Self>, peer: PeerId) {
        let known = source_violations
            .entry(peer)
            .or_insert(Self { packets: 0, ..self });
        let packets = known.packets + self.packets;
        if self.last_at >= known.last_at {
            *known = self;
        }
        known.packets = packets;
    }
}

impl Status {
    fn merge(mut self, other: Self) -> Self {
        (self.tunnels.iter_mut().zip(&other.tunnels)).for_each(|(sum, more)| sum.add(more));
        for (all, more) in self
            .source_violations
            .iter_mut()
            .zip(other.source_violations)
        {
            (more.into_iter()).for_each(|(peer, stray)| stray.add_to(all, peer));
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
    /// Returns once each lane has adopted all earlier updates and reported its peers' activity.
    pub fn wait(self, timeout: Duration) -> Option<Status> {
        let deadline = Instant::now() + timeout;
        let next = || self.answers.recv_deadline(deadline).ok();
        (1..self.lanes).try_fold(next()?, |sum, _| Some(sum.merge(next()?)))
    }
}
