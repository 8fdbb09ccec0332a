//! The Internet between the gateways, and what is wrong with it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tightwire_engine_rig::Packet;
use tightwire_protocol::data;

use crate::random::{Random, micros, millis};
use crate::tally::Tally;

const RECORDED: usize = 48;

/// A fault that hits one in `one_in` datagrams until it ends.
#[derive(Clone, Copy, Default)]
pub struct Impairment {
    pub until: Duration,
    pub one_in: usize,
}

impl Impairment {
    fn hits(self, now: Duration, random: &mut Random) -> bool {
        now < self.until && random.one_in(self.one_in)
    }
}

#[derive(Default)]
pub struct Wan {
    /// The one-way delay.
    pub latency: Duration,
    pub loss: Impairment,
    pub duplication: Impairment,
    pub corruption: Impairment,
    pub reordering: Impairment,
    /// The longest extra delay of a datagram that is duplicated or reordered.
    pub longest_delay: Duration,
    /// When each partition ends, by sender and receiver.
    pub cut_until: BTreeMap<(usize, usize), Duration>,
    /// Recent datagrams, for replays.
    pub recorded: VecDeque<Packet>,
}

impl Wan {
    pub fn new(random: &mut Random) -> Wan {
        Wan {
            latency: random.time(micros(50), millis(150)),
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
        random: &mut Random,
        tally: &mut Tally,
        mut arrive: impl FnMut(Duration, Packet),
    ) {
        if !data::is_data(&datagram.payload) || random.one_in(4) {
            self.recorded.truncate(RECORDED - 1);
            self.recorded.push_front(datagram.clone());
        }
        let cut_until = to.and_then(|to| self.cut_until.get(&(from, to)));
        if cut_until.is_some_and(|&until| now < until) {
            return tally.count("datagrams lost in a partition");
        }
        if self.loss.hits(now, random) {
            return tally.count("datagrams lost");
        }
        if self.duplication.hits(now, random) {
            tally.count("datagrams duplicated");
            arrive(random.time(micros(1), self.longest_delay), datagram.clone());
        }
        if self.corruption.hits(now, random) {
            tally.count("datagrams corrupted");
            let index = random.below(datagram.payload.len());
            datagram.payload[index] ^= 1 << random.below(8);
        }
        if self.reordering.hits(now, random) {
            tally.count("datagrams held back");
            return arrive(random.time(micros(1), self.longest_delay), datagram);
        }
        arrive(Duration::ZERO, datagram);
    }
}
