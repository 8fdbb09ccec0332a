//! The latest refused handshakes, for the operator.
//!
//! Each fault has its own short list, so a flood of junk cannot displace a known peer's entry.

use std::net::SocketAddr;

use crate::limits::{MAX_REFUSALS, REFUSAL_LIFETIME, REFUSAL_REPEAT_INTERVAL};
use crate::{Instant, PublicKey};

/// Why a caller gets no session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandshakeFault {
    /// The initiation's mac1 was made with another public key than ours.
    WrongKeyForUs,
    /// No peer has the initiator's public key.
    UnknownKey,
    /// The response to our initiation does not decrypt.
    WrongPresharedKey,
    /// The peer keeps initiating, but never uses the session that we offer.
    Unconfirmed,
    /// The initiation's timestamp is older than one that we have accepted.
    OldTimestamp,
    /// The initiation has a valid mac1, but does not decrypt.
    Undecryptable,
}

const FAULTS: usize = HandshakeFault::Undecryptable as usize + 1;

/// One caller's refused handshakes of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RefusedHandshake {
    pub fault: HandshakeFault,
    /// The source of the latest message.
    pub from: SocketAddr,
    /// An unknown key is only the caller's claim, since we cannot authenticate its owner.
    pub public_key: Option<PublicKey>,
    pub count: u64,
    pub latest: Instant,
}

struct Entry {
    refused: RefusedHandshake,
    /// From then on, a repetition is announced again.
    repeat_at: Instant,
    is_news: bool,
}

#[derive(Default)]
pub(super) struct Refusals {
    /// Indexed by [`HandshakeFault`].
    lists: [Vec<Entry>; FAULTS],
    may_have_news: bool,
}

impl Refusals {
    /// A caller is identified by its public key, or else by its address and port.
    pub(super) fn record(
        &mut self,
        now: Instant,
        fault: HandshakeFault,
        from: SocketAddr,
        public_key: Option<PublicKey>,
    ) {
        let list = &mut self.lists[fault as usize];
        let is_same = |Entry { refused, .. }: &Entry| {
            refused.public_key == public_key && (public_key.is_some() || refused.from == from)
        };
        // The list is sorted by age, so the caller that has been quiet the longest makes room.
        let earlier = list.iter().position(is_same).map(|it| list.remove(it));
        if list.len() == MAX_REFUSALS {
            list.remove(0);
        }
        let earlier = earlier.filter(|it| now < it.refused.latest + REFUSAL_LIFETIME);
        let (count, repeat_at, was_news) = earlier.map_or((0, now, false), |it| {
            (it.refused.count, it.repeat_at, it.is_news)
        });
        let is_due = now >= repeat_at;
        list.push(Entry {
            refused: RefusedHandshake {
                fault,
                from,
                public_key,
                count: count + 1,
                latest: now,
            },
            repeat_at: match is_due {
                true => now + REFUSAL_REPEAT_INTERVAL,
                false => repeat_at,
            },
            is_news: was_news || is_due,
        });
        self.may_have_news |= is_due;
    }

    /// Drops the entries of a caller whose fault is mended, or whose peer was added or removed.
    pub(super) fn forget(&mut self, key: &PublicKey, from: Option<SocketAddr>) {
        for list in &mut self.lists {
            list.retain(|Entry { refused, .. }| match &refused.public_key {
                Some(refused) => refused != key,
                None => Some(refused.from) != from,
            });
        }
    }

    pub(super) fn recent(&self, now: Instant) -> impl Iterator<Item = RefusedHandshake> {
        let all = self.lists.iter().flatten().map(|entry| entry.refused);
        all.filter(move |it| now < it.latest + REFUSAL_LIFETIME)
    }

    pub(super) fn poll_news(&mut self) -> Option<RefusedHandshake> {
        if !self.may_have_news {
            return None;
        }
        let entry = self.lists.iter_mut().flatten().find(|it| it.is_news);
        self.may_have_news = entry.is_some();
        entry.map(|entry| {
            entry.is_news = false;
            entry.refused
        })
    }
}
