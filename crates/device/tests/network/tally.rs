//! Counts what has happened, so that no check passes only because its case never arose.

use std::fmt;

use rustc_hash::FxHashMap;

use crate::faults::FAULTS;
use crate::host::DESIGNS;
use crate::restart::{KILLS, UNREADABLE};

/// What must happen, besides every fault and design. Names with underscores are product counters.
const REQUIRED: &[&str] = &[
    "batches lent",
    "batches run by a worker",
    "clocks set back",
    "clocks set forward",
    "counts of all frames",
    "datagrams corrupted",
    "datagrams duplicated",
    "datagrams held back",
    "datagrams lost",
    "datagrams lost in a partition",
    "datagrams replayed",
    "datagrams to a gateway that is down",
    "datagrams to an address that was left",
    "delivered in a calm, with none lost",
    "delivered to a LAN port",
    "delivered to a TUN device",
    "delivered while the hub relays",
    "packets handed to another lane",
    "packets refused with ICMP",
    "peers moved",
    "restarts completed",
    "restarts in a calm",
    "resumptions at once",
    "resumptions from an old address",
    "resumptions that took a while",
    "sessions passed on",
    "starts with a saved state",
    "abandoned",
    "bad_mac1",
    "bad_tag",
    "cookies_received",
    "expired_key",
    "no_peer",
    "no_session",
    "old_timestamp",
    "replay",
    "source_not_allowed",
    "tun_write_failed",
    "udp_send_failed",
    "unexpected_response",
    "unknown_index",
];

#[derive(Debug, Default, PartialEq)]
pub struct Tally(FxHashMap<&'static str, u64>);

impl Tally {
    pub fn count(&mut self, kind: &'static str) {
        self.add(kind, 1);
    }

    pub fn add(&mut self, kind: &'static str, count: u64) {
        *self.0.entry(kind).or_default() += count;
    }

    pub fn merge(&mut self, other: &Tally) {
        (other.0.iter()).for_each(|(kind, &count)| self.add(kind, count));
    }

    /// A short run need not meet each of the ways in which a restart can go wrong.
    pub fn missing(&self, is_thorough: bool) -> Vec<&'static str> {
        let (faults, designs) = (FAULTS.map(|it| it.0), DESIGNS.map(|it| it.0));
        let mishaps = KILLS.into_iter().flatten().flatten().chain([UNREADABLE]);
        let all = REQUIRED.iter().copied().chain(faults).chain(designs);
        let all = all.chain(mishaps.filter(|_| is_thorough));
        (all.filter(|kind| self.0.get(kind).is_none_or(|&count| count == 0))).collect()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut all: Vec<_> = self.0.iter().collect();
        all.sort();
        (all.iter()).try_for_each(|(kind, count)| writeln!(f, "{count:>12}  {kind}"))
    }
}
