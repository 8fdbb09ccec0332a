//! All that passes between a lane and the control thread.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Sender};
use tightwire_protocol::{Activity, Command, Endpoint, Event, PeerId};

use crate::doorbell::Doorbell;
use crate::{Counters, FrameCounts, NextHops, Path, QueueCounters, TunnelId};

/// Messages in each direction. When the queue to the lane is full, the control thread waits; when
/// the other is, the lane keeps its news with the peer and tries again.
pub(crate) const QUEUE_LEN: usize = 4096;

/// From the control thread to a lane, which adopts it between two batches.
pub enum Update {
    Command(TunnelId, PeerId, Command),
    /// Ignored if the peer has moved on from that endpoint.
    Path(TunnelId, PeerId, Box<(Endpoint, Path)>),
    NextHops(Arc<NextHops>),
    Mtu(TunnelId, u16),
    RemoveTunnel(TunnelId),
    Status(Sender<Status>),
    Stop,
}

/// From a lane to the control thread.
pub enum Report {
    Event(TunnelId, PeerId, Event),
    Activity(TunnelId, PeerId, Activity),
}

pub struct Status {
    /// By tunnel.
    pub tunnels: Vec<Counters>,
    pub queues: Vec<QueueCounters>,
    pub frames: FrameCounts,
}

/// The control thread's end of a lane.
pub struct LaneHandle {
    pub(crate) updates: Sender<Update>,
    pub(crate) reports: Receiver<Report>,
    pub(crate) doorbell: Arc<Doorbell>,
}

impl LaneHandle {
    /// Does nothing once the lane has stopped.
    pub fn send(&self, update: Update) {
        if self.updates.send(update).is_ok() {
            self.doorbell.ring();
        }
    }

    pub fn poll_report(&self) -> Option<Report> {
        self.reports.try_recv().ok()
    }

    /// Returns once the lane has adopted all earlier updates and reported its peers' activity.
    pub fn status(&self, timeout: Duration) -> Option<Status> {
        let (reply, answer) = channel::bounded(1);
        self.send(Update::Status(reply));
        answer.recv_timeout(timeout).ok()
    }
}
