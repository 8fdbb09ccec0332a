//! Tells the control thread what happened to peers: events at once, activity in summary.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Duration;

use crossbeam::channel::Sender;
use tightwire_protocol::Instant;
use tightwire_protocol::limits::MAX_ACTIVITY_DELAY;

use super::state::{Peer, Tunnels};
use crate::balance::Demand;
use crate::messages::{Letter, QUEUE_LEN};
use crate::{PeerRef, Report};

/// Half of what the protocol's timers allow. The rest is for the way to the control thread.
const ACTIVITY_DELAY: Duration = MAX_ACTIVITY_DELAY.checked_div(2).unwrap();
/// The pause after finding the control thread's queue full.
const RETRY_DELAY: Duration = Duration::from_millis(1);

/// Each list holds a peer at most once, so no packet makes it grow.
pub(crate) struct Reporter {
    /// One queue for all lanes, so that a peer's reports stay in order when it moves.
    reports: Sender<Letter>,
    control: Waker,
    has_sent: bool,
    /// Peers with activity or events to report.
    active: VecDeque<PeerRef>,
    due: Option<Instant>,
    /// Peers that may have staged packets or a keepalive to send.
    pub unsent: VecDeque<PeerRef>,
}

impl Reporter {
    pub fn new(reports: Sender<Letter>, control: Waker) -> Self {
        Self {
            reports,
            control,
            has_sent: false,
            active: VecDeque::new(),
            due: None,
            unsent: VecDeque::new(),
        }
    }

    pub(super) fn make_room(&mut self, peers: usize) {
        for list in [&mut self.active, &mut self.unsent] {
            list.reserve(peers.saturating_sub(list.len()));
        }
    }

    /// To be called after a peer's transport has handled packets.
    #[inline(always)]
    pub(super) fn note_packet(&mut self, peer: &mut Peer, id: PeerRef) {
        self.list_active(peer, id);
        if peer.transport.has_event() {
            self.note_change(peer, id);
        }
    }

    /// To be called after a peer's keys or endpoint may have changed.
    #[cold]
    pub(super) fn note_change(&mut self, peer: &mut Peer, id: PeerRef) {
        peer.forget_outdated_path();
        if !std::mem::replace(&mut peer.listed_unsent, true) {
            self.unsent.push_back(id);
        }
        if !self.report(peer, id) {
            self.list_active(peer, id);
            // An event must not wait for the next summary.
            self.due = Some(Instant::default());
        }
    }

    /// For a peer that comes from another lane, with whatever that one had yet to report or send.
    pub(super) fn take_over(&mut self, peer: &mut Peer, id: PeerRef) {
        (peer.listed_active, peer.listed_unsent) = (false, false);
        self.note_change(peer, id);
    }

    pub fn retain(&mut self, mut is_here: impl FnMut(PeerRef) -> bool) {
        self.active.retain(|&id| is_here(id));
        self.unsent.retain(|&id| is_here(id));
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
        if self.active.is_empty() {
            self.due = None;
        } else if now >= *self.due.get_or_insert(now + ACTIVITY_DELAY) {
            self.report_active(now, tunnels);
        }
        if std::mem::take(&mut self.has_sent) {
            self.control.wake_by_ref();
        }
    }

    pub(crate) fn report_active(&mut self, now: Instant, tunnels: &mut Tunnels) {
        while let Some(&id) = self.active.front() {
            let is_left = tunnels.with(id, |peer| {
                peer.listed_active = !self.report(peer, id);
                peer.listed_active
            });
            if is_left == Some(true) {
                self.due = Some(now + RETRY_DELAY);
                return;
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
    fn report(&mut self, peer: &mut Peer, id: PeerRef) -> bool {
        while self.reports.len() < QUEUE_LEN {
            let letter = if let Some(activity) = peer.transport.take_activity() {
                let demand = std::mem::take(&mut peer.demand);
                (Report::Activity(id.tunnel, id.peer, activity), demand)
            } else if let Some(event) = peer.transport.poll_event() {
                (Report::Event(id.tunnel, id.peer, event), Demand::default())
            } else {
                return true;
            };
            self.has_sent |= self.reports.try_send(letter).is_ok();
        }
        false
    }
}
