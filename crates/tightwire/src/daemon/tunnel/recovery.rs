//! Saves a tunnel's state as it changes, and takes it up again after a crash.

use std::time::Duration;

use tightwire_config::Endpoint;
use tightwire_protocol::limits::REJECT_AFTER_TIME;
use tightwire_protocol::{Instant, PublicKey};
use tightwire_sys::clock;

use super::Tunnel;
use crate::Failure;
use crate::daemon::change::Change;
use crate::daemon::control::Common;
use crate::daemon::saved::state::State;

/// A save that takes no longer is done before `wg` gets its answer.
const CHEAP: Duration = Duration::from_millis(2);
/// So is one of so few peers and prefixes, however long a busy host has held up the last.
const FEW: usize = 100;
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// The pause after a save, in multiples of its time. So saving gets 2% of the control thread.
const PAUSE: u32 = 50;
/// The pause after a save that has failed.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Saving {
    pub is_on: bool,
    due: Option<Instant>,
    not_before: Instant,
    took: Duration,
    /// Handshakes that had completed at the last save.
    completed: u64,
    /// Why that has failed.
    failure: Option<String>,
}

impl Tunnel {
    /// To be called once the file has been applied.
    pub(super) fn recover(&mut self, state: State, common: &mut Common) {
        let Some(recovery) = state.recover(&self.file.settings) else {
            return tracing::warn!(
                "{} has a new key, so its state from before is dropped",
                self.name
            );
        };
        let mut change = recovery.change;
        let (listen_port, mark) = (change.listen_port.take(), change.mark.take());
        let is_port_random = self.is_port_random;
        // Apart, so that a port that has been taken meanwhile costs no peer. The log has the cause.
        let _ = self.set(
            Change {
                listen_port,
                mark,
                ..Change::default()
            },
            common,
        );
        let _ = self.set(change, common);
        self.is_port_random = is_port_random;
        for (key, endpoint, was_active) in recovery.endpoints {
            // For an idle peer, a name that has just resolved is better than an old address.
            let is_resolved = |&id: &_| {
                self.peers
                    .get(id)
                    .is_some_and(|it| matches!(it.endpoint, Some(Endpoint::Name { .. })))
                    && (self.protocol.peer_status(id)).is_some_and(|it| it.endpoint.is_some())
            };
            if let Some(id) = self
                .peers
                .id(&key)
                .filter(|id| was_active || !is_resolved(id))
            {
                self.protocol.set_endpoint(clock::now(), id, endpoint);
                if was_active {
                    self.protocol.call(clock::now(), id);
                    self.called.insert(key, clock::now());
                }
            }
        }
        tracing::info!("{} takes up the state of its last run", self.name);
    }

    pub(super) fn note_state_changed(&mut self) {
        self.saving.due = Some(self.saving.not_before);
    }

    pub(super) fn save_state_soon(&mut self) {
        self.note_state_changed();
        let is_small = self.peers.len().max(self.peers.prefix_count()) <= FEW;
        if is_small || self.saving.took <= CHEAP {
            self.save_state();
        }
    }

    /// Returns when to call it again.
    pub(super) fn save_state_if_due(&mut self, now: Instant) -> Option<Instant> {
        let completed = self.protocol.counters().completed();
        if std::mem::replace(&mut self.saving.completed, completed) != completed {
            self.note_state_changed();
        }
        if self.saving.due.is_some_and(|due| now >= due) {
            self.save_state();
        }
        self.saving.due
    }

    pub fn save_state(&mut self) {
        self.saving.due = None;
        if !self.saving.is_on {
            return;
        }
        let start = clock::now();
        self.called.retain(|_, at| start < *at + REJECT_AFTER_TIME);
        let since = clock::wall().saturating_sub(REJECT_AFTER_TIME);
        let is_active = |key: &PublicKey| {
            let status = self
                .peers
                .id(key)
                .and_then(|id| self.protocol.peer_status(id));
            status.and_then(|it| it.latest_handshake) > Some(since) || self.called.contains_key(key)
        };
        let state = State::of(&self.file.settings, self.device(), is_active);
        self.note_saved(State::record(&self.name).write(&state));
        let end = clock::now();
        self.saving.took = end.saturating_duration_since(start);
        self.saving.not_before = end + SHORTEST_PAUSE.max(self.saving.took * PAUSE);
        // To note the peers that will have fallen silent.
        self.saving.due = state.has_active_peers().then_some(end + REJECT_AFTER_TIME);
        if self.saving.failure.is_some() {
            self.saving.due = Some(self.saving.not_before.max(end + RETRY));
        }
    }

    /// With cause and cure, until a save succeeds.
    pub fn saving_failure(&self) -> Option<String> {
        self.saving.failure.clone()
    }

    fn note_saved(&mut self, outcome: Result<(), Failure>) {
        let failure = (outcome.err()).map(|it| format!("a crash would lose its state: {it}"));
        match &failure {
            _ if failure == self.saving.failure => {}
            Some(failure) => tracing::warn!("{}: {failure}", self.name),
            None => tracing::info!("{}: its state is saved again", self.name),
        }
        self.saving.failure = failure;
    }
}
