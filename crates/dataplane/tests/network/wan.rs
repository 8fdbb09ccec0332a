//! The Internet between the gateways, and what is wrong with it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tightwire_protocol::data;

use crate::chance::{Chance, micros, millis};
use crate::tally::Tally;
use crate::wire::Packet;

const RECORDED: usize = 48;

/// A fault that hits one datagram in so many, until then.
#[derive(Clone, Copy, Default)]
pub struct Spell {
    pub until: Duration,
    pub one_in: usize,
}

impl Spell {
    fn hits(self, now: Duration, chance: &mut Chance) -> bool {
        now < self.until && chance.one_in(self.one_in)
    }
}

#[derive(Default)]
pub struct Wan {
    /// One way.
    pub latency: Duration,
    pub loss: Spell,
    pub duplication: Spell,
    pub corruption: Spell,
    pub reordering: Spell,
    /// Of a datagram that is duplicated or reordered.
    pub longest_delay: Duration,
    /// By sender and receiver.
    pub cut_until: BTreeMap<(usize, usize), Duration>,
    /// Recent datagrams, for replays.
    pub recorded: VecDeque<Packet>,
}

impl Wan {
    pub fn new(chance: &mut Chance) -> Wan {
        Wan {
            latency: chance.time(micros(50), millis(150)),
            longest_delay: millis(1),
            ..Wan::default()
        }
    }

    /// Calls `arrive` for each copy that gets through, with its delay beyond the latency.
    pub fn carry(
        &mut self,
        now: Duration,
        (from, to): (usize, Option<usize>),
        mut datagram: Packet,
        chance: &mut Chance,
        tally: &mut Tally,
        mut arrive: impl FnMut(Duration, Packet),
    ) {
        if !data::is_data(&datagram.payload) || chance.one_in(4) {
            self.recorded.truncate(RECORDED - 1);
            self.recorded.push_front(datagram.clone());
        }
        let cut_until = to.and_then(|to| self.cut_until.get(&(from, to)));
        if cut_until.is_some_and(|&until| now < until) {
            return tally.count("datagrams lost in a partition");
        }
        if self.loss.hits(now, chance) {
            return tally.count("datagrams lost");
        }
        if self.duplication.hits(now, chance) {
            tally.count("datagrams duplicated");
            arrive(chance.time(micros(1), self.longest_delay), datagram.clone());
        }
        if self.corruption.hits(now, chance) {
            tally.count("datagrams corrupted");
            let place = chance.below(datagram.payload.len());
            datagram.payload[place] ^= 1 << chance.below(8);
        }
        if self.reordering.hits(now, chance) {
            tally.count("datagrams held back");
            return arrive(chance.time(micros(1), self.longest_delay), datagram);
        }
        arrive(Duration::ZERO, datagram);
    }
}
