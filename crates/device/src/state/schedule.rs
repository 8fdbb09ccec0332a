//! When to save the state: soon after each change, but without occupying the control thread.

use std::ops::Range;
use std::time::Duration;

use tightwire_protocol::Instant;
use tightwire_protocol::limits::REJECT_AFTER_TIME;

use super::State;

/// If the last save took no longer than this, a change is saved before `wg` gets its answer.
const QUICK_SAVE: Duration = Duration::from_millis(2);
/// With so few peers and prefixes a save counts as quick, even if a busy host delayed the last one.
const SMALL_DEVICE: usize = 100;
const MIN_PAUSE: Duration = Duration::from_millis(100);
/// The pause after a save, in multiples of its duration. Saving thus gets 2% of the control thread.
const PAUSE_FACTOR: u32 = 50;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct SaveSchedule {
    is_enabled: bool,
    is_requested: bool,
    due: Option<Instant>,
    not_before: Instant,
    last_duration: Duration,
    completed_handshakes: u64,
    /// Why the last save failed.
    failure: Option<String>,
}

impl SaveSchedule {
    pub fn enable(&mut self) {
        self.is_enabled = true;
        self.note_change();
    }

    pub fn note_change(&mut self) {
        self.due = self.is_enabled.then_some(self.not_before);
    }

    /// Requests a save at once if that is quick. `size` is the number of peers or prefixes.
    pub fn note_new_settings(&mut self, size: usize) {
        self.note_change();
        let is_quick = size <= SMALL_DEVICE || self.last_duration <= QUICK_SAVE;
        self.is_requested |= self.is_enabled && is_quick;
    }

    /// `completed` counts the handshakes. A new one may have made a peer active.
    pub fn handle_timeout(&mut self, now: Instant, completed: u64) {
        if std::mem::replace(&mut self.completed_handshakes, completed) != completed {
            self.note_change();
        }
        self.is_requested |= self.due.is_some_and(|due| due <= now);
    }

    pub fn take_request(&mut self) -> bool {
        std::mem::take(&mut self.is_requested)
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    pub fn handle_saved(
        &mut self,
        name: &str,
        state: &State,
        Range { start, end }: Range<Instant>,
        outcome: Result<(), String>,
    ) {
        let failure = (outcome.err()).map(|it| format!("a crash would lose its state: {it}"));
        match &failure {
            _ if failure == self.failure => {}
            Some(failure) => tracing::warn!("{name}: {failure}"),
            None => tracing::info!("{name}: its state is saved again"),
        }
        self.failure = failure;
        self.last_duration = end.saturating_duration_since(start);
        self.not_before = end + MIN_PAUSE.max(self.last_duration * PAUSE_FACTOR);
        self.due = match self.failure {
            Some(_) => Some(self.not_before.max(end + PAUSE_AFTER_FAILURE)),
            // By then the sessions of peers that have gone silent will have expired.
            None => state.has_active_peers().then_some(end + REJECT_AFTER_TIME),
        };
    }
}
