//! Tells the control thread what happened to peers: events at once, activity in summary.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Duration;

use crossbeam::channel::Sender;
use tightwire_protocol::limits::MAX_ACTIVITY_DELAY;
use tightwire_protocol::{Event, Instant};

use super::state::{Peer, Tunnel, Tunnels};
use crate::Report;
use crate::batch::PeerRef;

/// Half of what the protocol's timers allow. The rest is for the way to the control thread.
const ACTIVITY_DELAY: Duration = MAX_ACTIVITY_DELAY.checked_div(2).unwrap();
/// The pause after finding the control thread's queue full.
const RETRY_DELAY: Duration = Duration::from_millis(1);

/// Each list holds a peer at most once, so neither grows.
pub(super) struct Reporter {
    reports: Sender<Report>,
    control: Waker,
    has_sent: bool,
    /// Peers with activity or events to report.
    active: VecDeque<PeerRef>,
    due: Option<Instant>,
    /// Peers that may have staged packets or a keepalive to send.
    pub unsent: VecDeque<PeerRef>,
}

impl Reporter {
    pub fn new(reports: Sender<Report>, control: Waker, peers: usize) -> Self {
        Self {
            reports,
            control,
            has_sent: false,
            active: VecDeque::with_capacity(peers),
            due: None,
            unsent: VecDeque::with_capacity(peers),
        }
    }

    /// To be called after a peer's transport has handled a packet.
    #[inline]
    pub fn note_packet(&mut self, tunnel: &mut Tunnel, id: PeerRef) {
        let peer = &mut tunnel.peers[id.peer.0 as usize];
        self.list_active(peer, id);
        if peer.transport.has_event() {
            self.note_change(tunnel, id);
        }
    }

    /// To be called after a peer's keys or endpoint may have changed.
    #[cold]
    pub fn note_change(&mut self, tunnel: &mut Tunnel, id: PeerRef) {
        let peer = &mut tunnel.peers[id.peer.0 as usize];
        peer.forget_outdated_path();
        if !std::mem::replace(&mut peer.listed_unsent, true) {
            self.unsent.push_back(id);
        }
        if !self.report(tunnel, id) {
            self.list_active(&mut tunnel.peers[id.peer.0 as usize], id);
            // An event must not wait for the next summary.
            self.due = Some(Instant::default());
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// When `flush` has to be called again.
    pub fn deadline(&self) -> Option<Instant> {
        self.due
    }

    #[inline]
    pub fn flush(&mut self, now: Instant, tunnels: &mut Tunnels) {
        if !self.active.is_empty() && now >= *self.due.get_or_insert(now + ACTIVITY_DELAY) {
            self.report_active(now, tunnels);
        }
        if std::mem::take(&mut self.has_sent) {
            self.control.wake_by_ref();
        }
    }

    pub fn report_active(&mut self, now: Instant, tunnels: &mut Tunnels) {
        while let Some(&id) = self.active.front() {
            let tunnel = tunnels.get(id.tunnel);
            if (id.peer.0 as usize) < tunnel.peers.len() {
                if !self.report(tunnel, id) {
                    self.due = Some(now + RETRY_DELAY);
                    return;
                }
                tunnel.peers[id.peer.0 as usize].listed_active = false;
            }
            self.active.pop_front();
        }
        self.due = None;
    }

    #[inline]
    fn list_active(&mut self, peer: &mut Peer, id: PeerRef) {
        if !peer.listed_active {
            peer.listed_active = true;
            self.active.push_back(id);
        }
    }

    /// Returns whether the queue had room for all of the peer's news.
    fn report(&mut self, tunnel: &mut Tunnel, id: PeerRef) -> bool {
        let transport = &mut tunnel.peers[id.peer.0 as usize].transport;
        // We are the only sender, so room that we see stays.
        while !self.reports.is_full() {
            let report = if let Some(activity) = transport.take_activity() {
                Report::Activity(id.tunnel, id.peer, activity)
            } else if let Some(event) = transport.poll_event() {
                if let Event::Retired(index) = event {
                    tunnel.sessions.remove(&index);
                }
                Report::Event(id.tunnel, id.peer, event)
            } else {
                return true;
            };
            self.has_sent |= self.reports.try_send(report).is_ok();
        }
        false
    }
}
