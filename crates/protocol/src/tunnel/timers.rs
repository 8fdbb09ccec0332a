//! One peer's timers. The hooks are named after the events that start and cancel them.
//!
//! Handshake messages are reported at once, but data messages late and in bulk. The timers
//! therefore run from the times in an [`Activity`], never from the time of its arrival.

use std::time::Duration;

use rand::{Rng, RngExt};

use crate::events::Traffic;
use crate::handover::TimerState;
use crate::limits::{
    ERASE_AFTER_TIME, KEEPALIVE_TIMEOUT, MAX_ACTIVITY_DELAY, MAX_JITTER, NEW_HANDSHAKE_TIMEOUT,
};
use crate::time::Stamp;
use crate::{Activity, Instant};

/// A timer that has expired. The names follow Linux's `timers.c`.
pub(super) enum Expiry {
    RetransmitHandshake,
    NewHandshake,
    ZeroKeyMaterial,
    Keepalive { since: Instant },
    PersistentKeepalive { last_traffic: Option<Instant> },
}

/// Received data that we have yet to acknowledge.
#[derive(Clone, Copy)]
struct Keepalive {
    since: Instant,
    /// More data came while the timer ran (Linux's `timer_need_another_keepalive`).
    repeat: bool,
    /// The timer is running again for `repeat`, and the first keepalive is not yet reported.
    awaits_report: bool,
}

#[derive(Default)]
pub(super) struct Timers {
    /// When to retransmit, to send a postponed initiation, or to give up.
    pub(super) handshake: Option<Instant>,
    new_handshake: Option<Instant>,
    zero_key_material: Option<Instant>,
    keepalive: Option<Keepalive>,
    persistent: Option<Instant>,
    persistent_interval: Option<Duration>,
    last_traffic: Stamp,
    last_handshake_sent: Stamp,
    last_handshake_received: Stamp,
}

impl Timers {
    pub(super) fn new(persistent_interval: Option<Duration>) -> Timers {
        Timers {
            persistent_interval: persistent_interval.filter(|interval| !interval.is_zero()),
            ..Timers::default()
        }
    }

    /// Returns whether the change turned the persistent keepalive on.
    pub(super) fn set_persistent_interval(&mut self, interval: Option<Duration>) -> bool {
        let interval = interval.filter(|interval| !interval.is_zero());
        let was_off = std::mem::replace(&mut self.persistent_interval, interval).is_none();
        self.persistent = None;
        self.on_traffic(Stamp::NEVER);
        was_off && interval.is_some()
    }

    pub(super) fn has_unanswered_data(&self) -> bool {
        self.new_handshake.is_some()
    }

    pub(super) fn has_persistent_keepalive(&self) -> bool {
        self.persistent_interval.is_some()
    }

    /// The sessions were reset, so the next initiation need not wait for the rekey timeout.
    pub(super) fn on_sessions_reset(&mut self) {
        (self.handshake, self.last_handshake_sent) = (None, Stamp::NEVER);
    }

    /// When we last sent an initiation or a response.
    pub(super) fn last_handshake_sent(&self) -> Option<Instant> {
        self.last_handshake_sent.get()
    }

    /// The peer has both an endpoint and an interval now, so a persistent keepalive is due.
    pub(super) fn start_persistent(&mut self, now: Instant) {
        self.persistent = self.persistent_interval.map(|_| now);
    }

    /// We sent an initiation or a response.
    pub(super) fn on_handshake_sent(&mut self, now: Instant) {
        self.last_handshake_sent = Stamp::at(now);
        self.keepalive = None;
        self.on_traffic(Stamp::at(now));
    }

    /// We accepted an initiation or a response.
    pub(super) fn on_handshake_received(&mut self, now: Instant) {
        self.last_handshake_received = Stamp::at(now);
        self.new_handshake = None;
        self.on_traffic(Stamp::at(now));
    }

    pub(super) fn on_keys_derived(&mut self, now: Instant) {
        self.zero_key_material = Some(now + ERASE_AFTER_TIME);
    }

    pub(super) fn on_giving_up(&mut self, now: Instant) {
        self.keepalive = None;
        self.zero_key_material.get_or_insert(now + ERASE_AFTER_TIME);
    }

    pub(super) fn on_activity(&mut self, activity: &Activity, rng: &mut impl Rng) {
        let Activity { sent, received, .. } = activity;
        self.on_traffic(sent.last.max(received.last));

        // Timers are cancelled first, because a summary's unanswered data is its latest traffic.
        if !received.is_empty() {
            self.new_handshake = None;
        }
        if !sent.is_empty() {
            self.keepalive = self.keepalive.and_then(|running| running.after(sent));
        }

        if self.new_handshake.is_none()
            && let Some(since) = unanswered_since(sent, self.last_handshake_received)
        {
            // The minimum jitter leaves time for a last-moment answer to be reported.
            let jitter = rng.random_range(MAX_ACTIVITY_DELAY..=MAX_JITTER);
            self.new_handshake = Some(since + NEW_HANDSHAKE_TIMEOUT + jitter);
        }
        if let Some(since) = unanswered_since(received, self.last_handshake_sent) {
            match &mut self.keepalive {
                Some(running) => running.repeat = true,
                None => {
                    self.keepalive = Some(Keepalive {
                        since,
                        repeat: received.last_data > Stamp::at(since),
                        awaits_report: false,
                    });
                }
            }
        }
    }

    fn on_traffic(&mut self, at: Stamp) {
        self.last_traffic = self.last_traffic.max(at);
        if let (Some(last), Some(interval)) = (self.last_traffic.get(), self.persistent_interval) {
            self.persistent = Some(last + interval);
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let keepalive = self.keepalive.map(Keepalive::deadline);
        [
            self.handshake,
            self.new_handshake,
            self.zero_key_material,
            keepalive,
            self.persistent,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Stops or rearms one expired timer, and returns which timer it was.
    pub(super) fn poll_expired(&mut self, now: Instant) -> Option<Expiry> {
        let expire = |timer: &mut Option<Instant>| timer.take_if(|at| *at <= now).is_some();
        // After a suspend several timers are due. Keys are zeroed first, so that zeroing cannot
        // cancel a handshake that another timer starts.
        if expire(&mut self.zero_key_material) {
            return Some(Expiry::ZeroKeyMaterial);
        }
        if expire(&mut self.handshake) {
            return Some(Expiry::RetransmitHandshake);
        }
        if expire(&mut self.new_handshake) {
            return Some(Expiry::NewHandshake);
        }
        if let Some(expired) = self.keepalive.take_if(|running| running.deadline() <= now) {
            self.keepalive = expired.repeat.then_some(Keepalive {
                since: now,
                repeat: false,
                awaits_report: true,
            });
            let since = expired.since;
            return Some(Expiry::Keepalive { since });
        }
        if expire(&mut self.persistent) {
            // Sending the keepalive restarts the timer too, but sending may be impossible.
            self.persistent = (self.persistent_interval)
                .map(|interval| now + interval)
                .filter(|&at| at > now);
            let last_traffic = self.last_traffic.get();
            return Some(Expiry::PersistentKeepalive { last_traffic });
        }
        None
    }
}

// Passing the timers to the next process. The persistent keepalive's interval is that process's own.
impl Timers {
    pub(super) fn export(&self) -> TimerState {
        TimerState {
            handshake: self.handshake,
            new_handshake: self.new_handshake,
            zero_key_material: self.zero_key_material,
            keepalive: self.keepalive.map(|it| (it.since, it.repeat)),
            last_traffic: self.last_traffic.get(),
            last_handshake_sent: self.last_handshake_sent.get(),
            last_handshake_received: self.last_handshake_received.get(),
        }
    }

    pub(super) fn import(&mut self, state: TimerState) {
        let stamp = |at: Option<Instant>| at.map_or(Stamp::NEVER, Stamp::at);
        (self.handshake, self.new_handshake) = (state.handshake, state.new_handshake);
        self.zero_key_material = state.zero_key_material;
        self.keepalive = state.keepalive.map(|(since, repeat)| Keepalive {
            since,
            repeat,
            awaits_report: false,
        });
        self.last_handshake_sent = stamp(state.last_handshake_sent);
        self.last_handshake_received = stamp(state.last_handshake_received);
        self.on_traffic(stamp(state.last_traffic));
    }
}

impl Keepalive {
    fn deadline(self) -> Instant {
        self.since + KEEPALIVE_TIMEOUT
    }

    /// Sent traffic cancels the timer. The exception is the timer's own keepalive, from which the
    /// repeated run starts.
    fn after(self, sent: &Traffic) -> Option<Keepalive> {
        let is_own_keepalive = self.awaits_report && sent.last_data == Stamp::NEVER;
        is_own_keepalive.then_some(Keepalive {
            since: sent.last.get()?,
            awaits_report: false,
            ..self
        })
    }
}

/// The time of the first unanswered data in `traffic`, given that a handshake message went in the
/// other direction at `answered`. If `answered` falls within the summary, the first data after it
/// is unknown, so the time of the last data is used.
fn unanswered_since(traffic: &Traffic, answered: Stamp) -> Option<Instant> {
    traffic.first_unanswered.get()?;
    [traffic.first_unanswered, traffic.last_data]
        .into_iter()
        .find(|&data| data >= answered)?
        .get()
}
