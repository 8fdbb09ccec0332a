//! Tells the control thread what happened to peers: events at once, and activity in summaries.

use std::collections::VecDeque;
use std::mem;
use std::task::Waker;
use std::time::Duration;

use crossbeam::channel::Sender;
use tightwire_protocol::Instant;
use tightwire_protocol::limits::MAX_ACTIVITY_DELAY;

use super::peers::{Peer, PeerTable};
use crate::control::QUEUE_LEN;
use crate::sched::Demand;
use crate::{PeerRef, Report};

/// Half of what the protocol's timers allow. The other half is for reaching the control thread.
const ACTIVITY_DELAY: Duration = MAX_ACTIVITY_DELAY.checked_div(2).unwrap();
/// The pause after finding the control thread's queue full.
const RETRY_DELAY: Duration = Duration::from_millis(1);

/// A summary starts to fetch a peer's state this many peers ahead.
const PREFETCH_DISTANCE: usize = 8;

/// Each list holds a peer at most once, so no packet makes it grow.
pub(crate) struct Reporter {
    /// All lanes share one queue, so that a peer's reports stay in order when it migrates.
    reports: Sender<(Report, Demand)>,
    control: Waker,
    has_sent: bool,
    /// Peers with activity or events to report.
    active: VecDeque<PeerRef>,
    due: Option<Instant>,
    /// Peers that may have staged packets or a keepalive to send.
    staged: VecDeque<PeerRef>,
}

impl Reporter {
    pub fn new(reports: Sender<(Report, Demand)>, control: Waker) -> Self {
        Self {
            reports,
            control,
            has_sent: false,
            active: VecDeque::new(),
            due: None,
            staged: VecDeque::new(),
        }
    }

    pub(super) fn reserve(&mut self, peers: usize) {
        for list in [&mut self.active, &mut self.staged] {
            list.reserve(peers.saturating_sub(list.len()));
        }
    }

    /// Call this after a peer's transport has handled packets.
    #[inline(always)]
    pub(super) fn note_packets(&mut self, peer: &mut Peer, id: PeerRef) {
        self.list_active(peer, id);
        if peer.transport.has_event() {
            self.note_change(peer, id);
        }
    }

    /// Call this after a peer's keys or endpoint may have changed.
    #[cold]
    pub(super) fn note_change(&mut self, peer: &mut Peer, id: PeerRef) {
        peer.forget_outdated_path();
        self.list_staged(peer, id);
        if !self.report(peer, id) {
            self.list_active(peer, id);
            // An event must not wait for the next summary.
            self.due = Some(Instant::default());
        }
    }

    pub(super) fn list_staged(&mut self, peer: &mut Peer, id: PeerRef) {
        if !mem::replace(&mut peer.is_listed_staged, true) {
            self.staged.push_back(id);
        }
    }

    #[inline(always)]
    pub(super) fn first_staged(&self) -> Option<PeerRef> {
        self.staged.front().copied()
    }

    pub(super) fn unlist_first_staged(&mut self) {
        self.staged.pop_front();
    }

    pub(super) fn retain(&mut self, mut is_here: impl FnMut(PeerRef) -> bool) {
        self.active.retain(|&id| is_here(id));
        self.staged.retain(|&id| is_here(id));
    }

    /// When `flush` has to be called again.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due
    }

    #[inline]
    pub(super) fn flush(&mut self, now: Instant, peers: &mut PeerTable) {
        if self.active.is_empty() {
            self.due = None;
        } else if now >= *self.due.get_or_insert(now + ACTIVITY_DELAY) {
            self.report_active(now, peers);
        }
        if mem::take(&mut self.has_sent) {
            self.control.wake_by_ref();
        }
    }

    pub(super) fn report_active(&mut self, now: Instant, peers: &mut PeerTable) {
        while let Some(&id) = self.active.front() {
            // Each step follows a pointer that the step before has fetched.
            if let Some(&later) = self.active.get(2 * PREFETCH_DISTANCE) {
                peers.owned(later).inspect(|it| it.prefetch());
            }
            if let Some(&later) = self.active.get(PREFETCH_DISTANCE) {
                peers.owned(later).inspect(|it| it.prefetch_session());
            }
            let is_queue_full = peers.with(id, |peer| {
                peer.is_listed_active = !self.report(peer, id);
                peer.is_listed_active
            });
            if is_queue_full == Some(true) {
                self.due = Some(now + RETRY_DELAY);
                return;
            }
            self.active.pop_front();
        }
        self.due = None;
    }

    #[inline]
    fn list_active(&mut self, peer: &mut Peer, id: PeerRef) {
        if !peer.is_listed_active {
            peer.is_listed_active = true;
            self.active.push_back(id);
        }
    }

    /// Returns whether the queue had room for all of the peer's activity and events.
    fn report(&mut self, peer: &mut Peer, id: PeerRef) -> bool {
        while self.reports.len() < QUEUE_LEN {
            let report = if let Some(activity) = peer.transport.take_activity() {
                let demand = mem::take(&mut peer.demand);
                (Report::Activity(id.tunnel, id.peer, activity), demand)
            } else if let Some(event) = peer.transport.poll_event() {
                (Report::Event(id.tunnel, id.peer, event), Demand::default())
            } else {
                return true;
            };
            self.has_sent |= self.reports.try_send(report).is_ok();
        }
        false
    }
}
