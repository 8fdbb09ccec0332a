//! Liveness probes for multipath failover. The probe is an initiation: only a handshake proves both
//! directions, and every WireGuard implementation answers one at any time.

use crate::limits::{PROBE_AFTER_SILENCE, PROBE_INTERVAL, PROBES_IF_HEARD, PROBES_IF_SILENT};
use crate::{Activity, Instant};

pub(super) struct Liveness {
    pub(super) is_alive: bool,
    /// `None` while a probe is outstanding, or if no probe can be sent.
    pub(super) next_probe: Option<Instant>,
    /// When the next probe is due even if data keeps arriving.
    routine_probe: Instant,
    /// Unanswered initiations since the last completed handshake.
    missed: u32,
}

impl Liveness {
    /// The first probe is due at once.
    pub(super) fn new(now: Instant, is_alive: bool) -> Liveness {
        Liveness {
            is_alive,
            next_probe: Some(now),
            routine_probe: now,
            missed: 0,
        }
    }

    /// Keeps the schedule of an earlier process. `None` is a probe that it had outstanding.
    pub(super) fn postpone_probe(&mut self, until: Option<Instant>) {
        self.next_probe = until;
        self.routine_probe = until.unwrap_or(self.routine_probe);
    }

    /// `at` includes jitter, so that two ends that probe each other do not do so in step.
    pub(super) fn on_handshake_completed(&mut self, at: Instant) {
        *self = Liveness::new(at + PROBE_INTERVAL, true);
    }

    pub(super) fn on_activity(&mut self, Activity { sent, received, .. }: &Activity) {
        let Some(next_probe) = &mut self.next_probe else {
            return;
        };
        if !received.is_empty() {
            *next_probe = self.routine_probe;
        }
        if let Some(since) = sent.first_unanswered.get() {
            *next_probe = (*next_probe).min(since + PROBE_AFTER_SILENCE);
        }
    }

    /// `unanswered` counts the initiations since any message last came from the peer.
    pub(super) fn on_initiation_unanswered(&mut self, unanswered: u32) {
        self.missed = self.missed.saturating_add(1);
        self.is_alive &= unanswered < PROBES_IF_SILENT && self.missed < PROBES_IF_HEARD;
    }
}
