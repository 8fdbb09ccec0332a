//! Handshake messages whose source may be forged. Under load they wait here for a cookie.
//!
//! A flood would take every seat as soon as it is free. So half the seats are for sources that have
//! few messages here, and half of those for the addresses of peers. Everyone may take the others,
//! so that forging a peer's address does not shut that peer out.
//!
//! Each kind of seat has its own queue, and the queues are served in turn. A sender accepts a cookie
//! only until it repeats its message, so it must not have to wait behind a flood.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;

use super::queue::Waiting;
use super::rate_limit::source_of;
use crate::Endpoint;
use crate::limits::SOURCE_BURST;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Seat {
    Open,
    ForQuiet,
    ForPeer,
}

#[derive(Default)]
pub(super) struct Lobby {
    /// By [`Seat`].
    queues: [VecDeque<Waiting>; 3],
    /// The queue that is served next, if it has a message.
    turn: usize,
    /// The sources in seats that are not open.
    seated: Census,
    peers: Census,
}

impl Lobby {
    pub(super) fn len(&self) -> usize {
        self.queues.iter().map(VecDeque::len).sum()
    }

    /// A reserved seat if the source may have one, since the open queue is the one that floods fill.
    pub(super) fn find_seat(&self, from: Endpoint, seats: usize) -> Option<Seat> {
        let is_free = |seat, share| self.queues[seat as usize].len() < seats / share;
        let reserved = if is_free(Seat::ForPeer, 4) && self.peers.count(from) > 0 {
            Some(Seat::ForPeer)
        } else {
            is_free(Seat::ForQuiet, 4).then_some(Seat::ForQuiet)
        };
        reserved
            .filter(|_| self.seated.count(from) < SOURCE_BURST)
            .or(is_free(Seat::Open, 2).then_some(Seat::Open))
    }

    pub(super) fn push(&mut self, seat: Seat, waiting: Waiting) {
        if seat != Seat::Open {
            self.seated.add(waiting.from);
        }
        self.queues[seat as usize].push_back(waiting);
    }

    pub(super) fn pop(&mut self) -> Option<Waiting> {
        for _ in 0..self.queues.len() {
            let seat = self.turn;
            self.turn = (seat + 1) % self.queues.len();
            if let Some(waiting) = self.queues[seat].pop_front() {
                if seat != Seat::Open as usize {
                    self.seated.remove(waiting.from);
                }
                return Some(waiting);
            }
        }
        None
    }

    pub(super) fn shrink_to(&mut self, len: usize) {
        self.queues.iter_mut().for_each(|it| it.shrink_to(len));
    }

    /// A peer has come, moved or gone.
    pub(super) fn follow_peer(&mut self, old: Option<Endpoint>, new: Option<Endpoint>) {
        if old != new {
            old.into_iter().for_each(|it| self.peers.remove(it));
            new.into_iter().for_each(|it| self.peers.add(it));
        }
    }
}

/// How often each source occurs. A tree, because others choose the keys.
#[derive(Default)]
struct Census(BTreeMap<IpAddr, u32>);

impl Census {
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
