//! Initiations and responses that wait for their X25519. Their number is the measure of load.

use std::collections::VecDeque;

use super::counters::Cause;
use super::lobby::{Lobby, Seat};
use crate::limits::{
    HANDSHAKE_QUEUE_LEN, LOAD_LINGER, LOAD_THRESHOLD, MAX_HANDSHAKE_QUEUE_LEN, MAX_HANDSHAKE_WAIT,
};
use crate::message::Kind;
use crate::{Endpoint, Instant, Message};

pub(super) struct Waiting {
    pub(super) kind: Kind,
    pub(super) from: Endpoint,
    pub(super) message: Message,
    pub(super) since: Instant,
}

impl Waiting {
    /// Whether its sender would have repeated it before an answer arrived.
    pub(super) fn is_stale(&self, now: Instant) -> bool {
        now > self.since + MAX_HANDSHAKE_WAIT
    }
}

#[derive(Default)]
pub(super) struct HandshakeQueue {
    pub(super) lobby: Lobby,
    /// These have shown a cookie, so no flood from forged sources can take their places.
    proven: VecDeque<Waiting>,
    loaded_until: Instant,
}

impl HandshakeQueue {
    pub(super) fn find_seat(&self, from: Endpoint, peers: usize) -> Option<Seat> {
        self.lobby.find_seat(from, capacity(peers))
    }

    pub(super) fn push_proven(&mut self, waiting: Waiting, peers: usize) -> Result<(), Cause> {
        if self.proven.len() >= capacity(peers) {
            return Err(Cause::QueueFull);
        }
        self.proven.push_back(waiting);
        Ok(())
    }

    /// The next that is worth an X25519.
    pub(super) fn pop(&mut self, now: Instant) -> Option<Waiting> {
        match self.proven.pop_front() {
            None if !self.is_under_load(now) => self.lobby.pop(),
            proven => proven,
        }
    }

    pub(super) fn clear(&mut self) {
        self.proven.clear();
        while self.lobby.pop().is_some() {}
        self.loaded_until = Instant::default();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lobby.len() + self.proven.len() == 0
    }

    pub(super) fn is_under_load(&mut self, now: Instant) -> bool {
        if self.lobby.len() + self.proven.len() >= LOAD_THRESHOLD {
            self.loaded_until = now + LOAD_LINGER;
        }
        now < self.loaded_until
    }

    /// Frees what a past load has needed.
    pub(super) fn shrink(&mut self, now: Instant) {
        if !self.is_under_load(now) {
            self.lobby.shrink_to(LOAD_THRESHOLD);
            self.proven.shrink_to(LOAD_THRESHOLD);
        }
    }
}

/// Of the lobby, and of the proven. All peers may call at once, and some seats are reserved.
fn capacity(peers: usize) -> usize {
    (2 * peers).clamp(HANDSHAKE_QUEUE_LEN, MAX_HANDSHAKE_QUEUE_LEN)
}
