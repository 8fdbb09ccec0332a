//! What the operator is told of the peers: refusals, silence, loss and round-trip time.
//!
//! The protocol depends on none of this. A peer has a record only from its first handshake message
//! until its keys are erased, so an idle peer costs no memory here.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::loss::{LossMeter, MessageCounts};
use super::refusals::{HandshakeFault, Refusals, RefusedHandshake};
use crate::handover::HealthState;
use crate::limits::MAX_UNCONFIRMED_RESPONSES;
use crate::{Activity, Instant, PeerId, PublicKey};

/// An event for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    Refused(RefusedHandshake),
    /// Several initiations in a row went unanswered. It is not repeated before [`Notice::Back`].
    Silent(PeerId),
    /// A silent peer has completed a handshake, or has sent data.
    Back(PeerId),
}

/// The time from one of our handshake messages to the peer's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoundTrip {
    pub sent_at: Instant,
    pub time: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerHealth {
    /// When the peer was found silent. It is `None` while we have nothing to send to the peer.
    pub silent_since: Option<Instant>,
    pub round_trip: Option<RoundTrip>,
    /// The messages since the peer was last idle.
    pub messages: MessageCounts,
    /// The messages of about the last minute.
    pub recent_messages: MessageCounts,
}

#[derive(Default)]
struct Record {
    loss: LossMeter,
    round_trip: Option<RoundTrip>,
    initiated_at: Option<Instant>,
    responded_at: Option<Instant>,
    /// Our responses since the last completed handshake.
    unconfirmed: u32,
    silent_since: Option<Instant>,
}

impl Record {
    fn time_round_trip(&mut self, sent_at: Option<Instant>, answered_at: Instant) {
        if let Some(sent_at) = sent_at.filter(|&it| it <= answered_at) {
            let time = answered_at.saturating_duration_since(sent_at);
            self.round_trip = Some(RoundTrip { sent_at, time });
        }
    }
}

#[derive(Default)]
pub(super) struct Monitor {
    pub(super) refusals: Refusals,
    records: FxHashMap<PeerId, Record>,
    /// The caller drains this queue in each round, in which a peer adds at most two entries.
    notices: VecDeque<Notice>,
}

impl Monitor {
    pub(super) fn on_initiation_sent(&mut self, now: Instant, id: PeerId) {
        self.record(id).initiated_at = Some(now);
    }

    /// An initiator refuses our response in silence, so only its retransmissions show the fault.
    pub(super) fn on_response_sent(
        &mut self,
        now: Instant,
        id: PeerId,
        key: PublicKey,
        to: SocketAddr,
    ) {
        let record = self.record(id);
        record.responded_at = Some(now);
        record.unconfirmed = record.unconfirmed.saturating_add(1);
        if record.unconfirmed > MAX_UNCONFIRMED_RESPONSES {
            (self.refusals).record(now, HandshakeFault::Unconfirmed, to, Some(key));
        }
    }

    pub(super) fn on_response_accepted(&mut self, arrived_at: Instant, id: PeerId) {
        let record = self.record(id);
        record.time_round_trip(record.initiated_at, arrived_at);
    }

    /// An initiator sends a data message as soon as it has our response, and this one has arrived.
    pub(super) fn on_prompt_confirmation(&mut self, at: Instant, id: PeerId) {
        let record = self.record(id);
        record.time_round_trip(record.responded_at, at);
    }

    pub(super) fn on_install(&mut self, id: PeerId, index: u32) {
        self.record(id).loss.on_install(index);
    }

    pub(super) fn on_completed(&mut self, id: PeerId, key: &PublicKey, at: Option<SocketAddr>) {
        self.refusals.forget(key, at);
        let record = self.record(id);
        record.unconfirmed = 0;
        if record.silent_since.take().is_some() {
            self.notices.push_back(Notice::Back(id));
        }
    }

    pub(super) fn on_activity(&mut self, id: PeerId, activity: &Activity) {
        let Some((arrivals, at)) = activity.arrivals.zip(activity.received.last.get()) else {
            return;
        };
        let record = self.record(id);
        record.loss.on_arrivals(at, arrivals);
        if record.silent_since.take().is_some() {
            self.notices.push_back(Notice::Back(id));
        }
    }

    pub(super) fn on_lost(&mut self, now: Instant, id: PeerId) {
        let record = self.record(id);
        if record.silent_since.is_none() {
            record.silent_since = Some(now);
            self.notices.push_back(Notice::Silent(id));
        }
    }

    /// A silent peer keeps its record, so that its return is announced.
    pub(super) fn on_keys_erased(&mut self, id: PeerId) {
        if (self.records.get(&id)).is_some_and(|it| it.silent_since.is_none()) {
            self.records.remove(&id);
        }
    }

    pub(super) fn forget(&mut self, id: PeerId, key: &PublicKey) {
        self.refusals.forget(key, None);
        if self.records.remove(&id).is_some() {
            // Another peer may get the number before the caller polls.
            (self.notices).retain(|&it| it != Notice::Silent(id) && it != Notice::Back(id));
        }
    }

    pub(super) fn initiated_at(&self, id: PeerId) -> Option<Instant> {
        self.records.get(&id)?.initiated_at
    }

    pub(super) fn health(&self, now: Instant, id: PeerId) -> Option<PeerHealth> {
        self.records.get(&id).map(|record| PeerHealth {
            silent_since: record.silent_since,
            round_trip: record.round_trip,
            messages: record.loss.total,
            recent_messages: record.loss.recent(now),
        })
    }

    /// For a restart. The loss of the last minute is not passed on.
    pub(super) fn export(&self, id: PeerId) -> Option<HealthState> {
        self.records.get(&id).map(|record| HealthState {
            silent_since: record.silent_since,
            round_trip: record.round_trip.map(|it| (it.sent_at, it.time)),
            messages: [record.loss.total.expected, record.loss.total.received],
        })
    }

    pub(super) fn reserve(&mut self, peers: usize) {
        self.records.reserve(peers);
    }

    pub(super) fn import(&mut self, id: PeerId, state: HealthState) {
        let (record, [expected, received]) = (self.record(id), state.messages);
        record.silent_since = state.silent_since;
        record.round_trip = (state.round_trip).map(|(sent_at, time)| RoundTrip { sent_at, time });
        record.loss.total = MessageCounts { expected, received };
    }

    pub(super) fn peers(&self) -> impl Iterator<Item = PeerId> {
        self.records.keys().copied()
    }

    pub(super) fn poll_notice(&mut self) -> Option<Notice> {
        let refused = self.refusals.poll_news().map(Notice::Refused);
        refused.or_else(|| self.notices.pop_front())
    }

    fn record(&mut self, id: PeerId) -> &mut Record {
        self.records.entry(id).or_default()
    }
}
