//! All that passes between a lane and the control thread.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Sender};
use tightwire_protocol::{Activity, Command, Event, PeerId};

use crate::doorbell::Doorbell;
use crate::{Counters, FrameCounts, NextHops, PeerPath, QueueCounters, TunnelId};

/// Messages in each direction. When the queue to the lane is full, the control thread waits; when
/// the other is, the lane keeps its news with the peer and tries again.
pub(crate) const QUEUE_LEN: usize = 4096;

/// From the control thread to a lane, which adopts it between two batches.
pub enum Update {
    Command(TunnelId, PeerId, Command),
    /// Ignored if the peer has moved on from that endpoint.
    Path(TunnelId, PeerId, Box<PeerPath>),
    NextHops(Arc<NextHops>),
    Mtu(TunnelId, u16),
    RemoveTunnel(TunnelId),
    /// The lane finishes its packets, forgets every way through a port, and calls
    /// [`Ports::exchange_nics`](crate::Ports::exchange_nics).
    ExchangeNics,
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
    /// By tunnel.
    pub strays: Vec<Vec<Stray>>,
    pub queues: Vec<QueueCounters>,
    pub frames: FrameCounts,
}

/// A peer that has sent from outside its allowed IPs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stray {
    pub peer: PeerId,
    pub packets: u64,
    pub last_source: IpAddr,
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
