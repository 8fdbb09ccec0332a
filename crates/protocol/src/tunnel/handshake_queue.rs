//! The queue of initiations and responses that wait for their X25519. Its length measures the load.
//!
//! A message is *verified* if it has a valid cookie, which proves its source address. Under load,
//! only verified messages are processed, and the others are answered with a cookie.
//!
//! A flood would take every free slot at once, so unverified messages have three classes, each with
//! its own queue and share of the capacity. The classes are served round-robin: a sender accepts a
//! cookie only until it retransmits, so its message must not wait behind a flood.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;

use super::counters::Cause;
use super::rate_limit::source_of;
use crate::limits::{
    HANDSHAKE_QUEUE_LEN, LOAD_THRESHOLD, MAX_HANDSHAKE_QUEUE_LEN, MAX_HANDSHAKE_WAIT, SOURCE_BURST,
    UNDER_LOAD_AFTER_TIME,
};
use crate::message::Kind;
use crate::{Endpoint, Instant, Message};

pub(super) struct Queued {
    pub(super) kind: Kind,
    pub(super) from: Endpoint,
    pub(super) message: Message,
    pub(super) since: Instant,
}

impl Queued {
    /// Whether the sender will have retransmitted before an answer can arrive.
    pub(super) fn is_stale(&self, now: Instant) -> bool {
        now > self.since + MAX_HANDSHAKE_WAIT
    }
}

/// The class of an unverified message.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    /// Half of the capacity is open to all, so forging a peer's address cannot lock that peer out.
    Shared,
    /// A quarter is reserved for sources that have few messages queued.
    QuietSource,
    /// A quarter is reserved for quiet sources that are also a peer's endpoint.
    KnownPeer,
}

#[derive(Default)]
pub(super) struct HandshakeQueue {
    /// Has its own capacity, so a flood from forged sources cannot displace these messages.
    verified: VecDeque<Queued>,
    /// Indexed by [`Class`].
    unverified: [VecDeque<Queued>; 3],
    /// The round-robin position in `unverified`.
    next_class: usize,
    /// How many messages each source has in the two reserved classes.
    reserved: SourceCounts,
    /// How many peers have their endpoint at each source.
    peers: SourceCounts,
    under_load_until: Instant,
}

impl HandshakeQueue {
    /// Picks a class that has room. Prefers a reserved class, since floods fill the shared one.
    pub(super) fn classify(&self, from: Endpoint, peers: usize) -> Result<Class, Cause> {
        let has_room = |class, part| self.unverified[class as usize].len() < capacity(peers) / part;
        let reserved = if has_room(Class::KnownPeer, 4) && self.peers.count(from) > 0 {
            Some(Class::KnownPeer)
        } else {
            has_room(Class::QuietSource, 4).then_some(Class::QuietSource)
        };
        reserved
            .filter(|_| self.reserved.count(from) < SOURCE_BURST)
            .or(has_room(Class::Shared, 2).then_some(Class::Shared))
            .ok_or(Cause::QueueFull)
    }

    pub(super) fn push_unverified(&mut self, class: Class, queued: Queued) {
        if class != Class::Shared {
            self.reserved.add(queued.from);
        }
        self.unverified[class as usize].push_back(queued);
    }

    pub(super) fn push_verified(&mut self, queued: Queued, peers: usize) -> Result<(), Cause> {
        if self.verified.len() >= capacity(peers) {
            return Err(Cause::QueueFull);
        }
        self.verified.push_back(queued);
        Ok(())
    }

    pub(super) fn pop_unverified(&mut self) -> Option<Queued> {
        for _ in 0..self.unverified.len() {
            let class = self.next_class;
            self.next_class = (class + 1) % self.unverified.len();
            if let Some(queued) = self.unverified[class].pop_front() {
                if class != Class::Shared as usize {
                    self.reserved.remove(queued.from);
                }
                return Some(queued);
            }
        }
        None
    }

    /// The next message to process. Under load, that is only ever a verified message.
    pub(super) fn pop(&mut self, now: Instant) -> Option<Queued> {
        match self.verified.pop_front() {
            None if !self.is_under_load(now) => self.pop_unverified(),
            verified => verified,
        }
    }

    pub(super) fn clear(&mut self) {
        self.verified.clear();
        while self.pop_unverified().is_some() {}
        self.under_load_until = Instant::default();
    }

    pub(super) fn len(&self) -> usize {
        self.verified.len() + self.unverified.iter().map(VecDeque::len).sum::<usize>()
    }

    pub(super) fn is_under_load(&mut self, now: Instant) -> bool {
        if self.len() >= LOAD_THRESHOLD {
            self.under_load_until = now + UNDER_LOAD_AFTER_TIME;
        }
        now < self.under_load_until
    }

    /// Frees the memory that the queues took during a past load.
    pub(super) fn shrink(&mut self, now: Instant) {
        if !self.is_under_load(now) {
            let queues = self.unverified.iter_mut().chain([&mut self.verified]);
            queues.for_each(|queue| queue.shrink_to(LOAD_THRESHOLD));
        }
    }

    /// Records that a peer was added or removed, or that its endpoint changed.
    pub(super) fn track_endpoint(&mut self, old: Option<Endpoint>, new: Option<Endpoint>) {
        if old != new {
            old.into_iter().for_each(|it| self.peers.remove(it));
            new.into_iter().for_each(|it| self.peers.add(it));
        }
    }
}

/// The limit on verified messages, and separately on unverified ones. It is twice the number of
/// peers, because all peers may initiate at once and half of the capacity is reserved.
fn capacity(peers: usize) -> usize {
    (2 * peers).clamp(HANDSHAKE_QUEUE_LEN, MAX_HANDSHAKE_QUEUE_LEN)
}

/// A count for each source. It is a tree and not a hash table, because attackers choose the keys.
#[derive(Default)]
struct SourceCounts(BTreeMap<IpAddr, u32>);

impl SourceCounts {
    fn count(&self, endpoint: Endpoint) -> u32 {
        let source = source_of(endpoint.remote().ip());
        self.0.get(&source).copied().unwrap_or(0)
    }

    fn add(&mut self, endpoint: Endpoint) {
        *self.0.entry(source_of(endpoint.remote().ip())).or_default() += 1;
    }

    fn remove(&mut self, endpoint: Endpoint) {
        if let Entry::Occupied(mut entry) = self.0.entry(source_of(endpoint.remote().ip())) {
            *entry.get_mut() -= 1;
            if *entry.get() == 0 {
                entry.remove();
            }
        }
    }
}
