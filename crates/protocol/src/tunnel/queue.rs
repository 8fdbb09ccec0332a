//! Initiations and responses that wait for their X25519. Their number is the measure of load.

use std::collections::VecDeque;

use super::counters::Cause;
use crate::limits::{HANDSHAKE_QUEUE_LEN, LOAD_LINGER, LOAD_THRESHOLD};
use crate::message::Kind;
use crate::{Endpoint, Instant, Message};

pub(super) struct Waiting {
    pub(super) kind: Kind,
    pub(super) from: Endpoint,
    pub(super) message: Message,
}

#[derive(Default)]
pub(super) struct HandshakeQueue {
    waiting: VecDeque<Waiting>,
    loaded_until: Instant,
}

impl HandshakeQueue {
    pub(super) fn push(&mut self, waiting: Waiting) -> Result<(), Cause> {
        if self.waiting.len() == HANDSHAKE_QUEUE_LEN {
            return Err(Cause::QueueFull);
        }
        self.waiting.push_back(waiting);
        Ok(())
    }

    pub(super) fn pop(&mut self, now: Instant) -> Option<Waiting> {
        if self.waiting.len() >= LOAD_THRESHOLD {
            self.loaded_until = now + LOAD_LINGER;
        }
        self.waiting.pop_front()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(super) fn is_under_load(&self, now: Instant) -> bool {
        now < self.loaded_until
    }
}
