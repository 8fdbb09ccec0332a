//! Exports and imports one peer's state.

use std::hint::black_box;
use std::time::Duration;

use super::{Liveness, Peer, Shared};
use crate::handover::KeyBytes;
use crate::limits::{MAX_INITIATIONS, MIN_INITIATION_INTERVAL, QUICK_TIMEOUT};
use crate::timestamp::{Timestamp, TimestampSource};
use crate::{Command, DetachedTransport, Endpoint, Instant, PeerState, Resumption};

/// The wait before an interrupted initiation is repeated. The peer would refuse it much sooner.
const REPEAT_AFTER: Duration = MIN_INITIATION_INTERVAL.saturating_mul(3);

impl Peer {
    /// Reads from each of the peer's cache lines that an export or an import touches.
    pub(in crate::tunnel) fn prefetch(&self) {
        black_box((self.next_deadline(), self.status(), self.remote.public_key));
        black_box((self.indices.first().copied(), self.attempts, self.installs));
        black_box(self.greatest_timestamp);
    }

    pub(in crate::tunnel) fn export(
        &mut self,
        now: Instant,
        mut detached: DetachedTransport,
        shared: &mut Shared,
    ) -> PeerState {
        if let Some(activity) = detached.transport.take_activity() {
            self.handle_activity(&activity, shared);
        }
        while let Some(event) = detached.transport.poll_event() {
            self.handle_event(now, event, shared);
        }
        // An ephemeral key never leaves its process, so the response to an outstanding initiation
        // is of no use to the next one.
        let sent = self.timers.last_handshake_sent();
        if self.outstanding.is_some() && sent.is_some_and(|at| now < at + QUICK_TIMEOUT) {
            self.timers.on_sessions_reset();
            self.timers.handshake = Some(now + REPEAT_AFTER);
        }
        let health = shared.monitor.export(self.id);
        self.forget(shared);
        PeerState {
            public_key: KeyBytes::new(self.remote.public_key.as_bytes()),
            endpoint: self.endpoint().map(Into::into),
            transport: detached.export(&mut shared.spare_keypairs),
            timers: self.timers.export(),
            attempts: self.attempts,
            unanswered: self.unanswered,
            sent_timestamp: self.timestamps.last(),
            received_timestamp: self.greatest_timestamp.0,
            liveness: (self.liveness.as_ref()).map(|it| (it.is_alive, it.next_probe)),
            latest_handshake: self.latest_handshake,
            rx_bytes: self.rx_bytes,
            tx_bytes: self.tx_bytes,
            health,
            is_probing: self.is_probing,
        }
    }

    pub(in crate::tunnel) fn import(
        &mut self,
        now: Instant,
        state: PeerState,
        shared: &mut Shared,
    ) {
        if let Some(endpoint) = state.endpoint {
            self.adopt_endpoint(now, endpoint.into(), shared);
        }
        self.timers.import(state.timers);
        self.attempts = state.attempts.map(|it| it.min(MAX_INITIATIONS));
        self.is_probing = state.is_probing;
        (self.unanswered, self.clock_offsets) = (state.unanswered, &[]);
        self.timestamps = TimestampSource::after(state.sent_timestamp.max(self.timestamps.last()));
        shared.latest_timestamp = shared.latest_timestamp.max(self.timestamps.last());
        self.greatest_timestamp = Timestamp(state.received_timestamp);
        if let Some((liveness, (is_alive, next_probe))) = self.liveness.as_mut().zip(state.liveness)
        {
            **liveness = Liveness::new(now, is_alive);
            liveness.postpone_probe(next_probe);
        }
        self.latest_handshake = state.latest_handshake;
        (self.rx_bytes, self.tx_bytes) = (state.rx_bytes, state.tx_bytes);
        if let Some(health) = state.health {
            shared.monitor.import(self.id, health);
        }

        // A handshake that the transport has asked for while it had no keypairs is now needless.
        self.installs += 1;
        self.installs_when_initiated = self.installs;
        let resumption =
            Resumption::new(state.transport, self.installs, &mut shared.spare_keypairs);
        self.indices = resumption.local_indices().collect();
        (shared.indices).extend(self.indices.iter().map(|&index| (index, self.id)));
        shared.command(self.id, Command::Resume(resumption));
        if self.attempts.is_some() && self.timers.handshake.is_none() {
            self.initiate(now, shared);
        }
    }

    pub(in crate::tunnel) fn adopt_endpoint(
        &mut self,
        now: Instant,
        endpoint: Endpoint,
        shared: &mut Shared,
    ) {
        if self.endpoint().is_none() {
            self.set_endpoint(now, endpoint.remote(), shared);
        }
        if self.endpoint() != Some(endpoint) {
            self.learn_endpoint(now, endpoint, shared);
        }
    }
}
