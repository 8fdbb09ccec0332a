//! One peer's timers. The hooks are named after the events that start and cancel them.
//!
//! Handshake messages are noted as they happen, and data messages late and in bulk. The timers
//! therefore run from the times in an [`Activity`], never from its arrival.

use std::time::Duration;

use rand::{Rng, RngExt};

use crate::handover::Traffic;
use crate::limits::{
    ERASE_AFTER_TIME, KEEPALIVE_TIMEOUT, MAX_ACTIVITY_DELAY, MAX_JITTER, SILENCE_TIMEOUT,
};
use crate::time::Stamp;
use crate::{Activity, Instant};

/// A timer that has run out.
pub(super) enum Expiry {
    Handshake,
    Silence,
    Erase,
    Keepalive { since: Instant },
    PersistentKeepalive { last_traffic: Option<Instant> },
}

/// Received data that we have yet to acknowledge.
#[derive(Clone, Copy)]
struct Keepalive {
    since: Instant,
    /// More data came while the timer ran, so it runs once more.
    repeat: bool,
    /// This is that second run, and the keepalive from the first has not been reported yet.
    awaits_report: bool,
}

#[derive(Default)]
pub(super) struct Timers {
    /// When to retransmit, to send an initiation that had to wait, or to give up.
    pub(super) handshake: Option<Instant>,
    silence: Option<Instant>,
    erase: Option<Instant>,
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

    /// Returns whether that has turned the persistent keepalive on.
    pub(super) fn set_persistent_interval(&mut self, interval: Option<Duration>) -> bool {
        let interval = interval.filter(|interval| !interval.is_zero());
        let was_off = std::mem::replace(&mut self.persistent_interval, interval).is_none();
        self.persistent = None;
        self.on_traffic(Stamp::NEVER);
        was_off && interval.is_some()
    }

    /// Our key has changed, so the next initiation is no repetition.
    pub(super) fn on_new_identity(&mut self) {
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
        self.silence = None;
        self.on_traffic(Stamp::at(now));
    }

    pub(super) fn on_keys_derived(&mut self, now: Instant) {
        self.erase = Some(now + ERASE_AFTER_TIME);
    }

    pub(super) fn on_giving_up(&mut self, now: Instant) {
        self.keepalive = None;
        self.erase.get_or_insert(now + ERASE_AFTER_TIME);
    }

    pub(super) fn on_activity(&mut self, activity: &Activity, rng: &mut impl Rng) {
        let Activity { sent, received } = activity;
        self.on_traffic(sent.last.max(received.last));

        // Cancellations come first: what a summary calls unanswered is what followed them.
        if !received.is_empty() {
            self.silence = None;
        }
        if !sent.is_empty() {
            self.keepalive = self.keepalive.and_then(|running| running.after(sent));
        }

        if self.silence.is_none()
            && let Some(since) = unanswered_since(sent, self.last_handshake_received)
        {
            // The least jitter is the time that news of a last-moment answer may take.
            let jitter = rng.random_range(MAX_ACTIVITY_DELAY..=MAX_JITTER);
            self.silence = Some(since + SILENCE_TIMEOUT + jitter);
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
            self.silence,
            self.erase,
            keepalive,
            self.persistent,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Stops or rearms one timer that has run out, and names it.
    pub(super) fn poll_expired(&mut self, now: Instant) -> Option<Expiry> {
        let expire = |timer: &mut Option<Instant>| timer.take_if(|at| *at <= now).is_some();
        // After a suspend several are due. Erasing must not undo what the others begin.
        if expire(&mut self.erase) {
            return Some(Expiry::Erase);
        }
        if expire(&mut self.handshake) {
            return Some(Expiry::Handshake);
        }
        if expire(&mut self.silence) {
            return Some(Expiry::Silence);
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
            // The keepalive restarts the timer, but it may be that none can be sent.
            self.persistent = (self.persistent_interval)
                .map(|interval| now + interval)
                .filter(|&at| at > now);
            let last_traffic = self.last_traffic.get();
            return Some(Expiry::PersistentKeepalive { last_traffic });
        }
        None
    }
}

impl Keepalive {
    fn deadline(self) -> Instant {
        self.since + KEEPALIVE_TIMEOUT
    }

    /// Sending cancels the timer, except that a second run begins with the first one's keepalive.
    fn after(self, sent: &Traffic) -> Option<Keepalive> {
        let is_own_keepalive = self.awaits_report && sent.last_data == Stamp::NEVER;
        is_own_keepalive.then_some(Keepalive {
            since: sent.last.get()?,
            awaits_report: false,
            ..self
        })
    }
}

/// When a timer that `traffic` starts begins to run, given that a handshake message went the
/// other way at `answered`. If that fell amid the summary, the last data stands in for the first
/// data after it.
fn unanswered_since(traffic: &Traffic, answered: Stamp) -> Option<Instant> {
    traffic.first_unanswered.get()?;
    [traffic.first_unanswered, traffic.last_data]
        .into_iter()
        .find(|&data| data >= answered)?
        .get()
}
