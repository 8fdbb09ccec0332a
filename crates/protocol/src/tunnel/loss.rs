//! Counts the data messages that a peer has sent and that never arrived.
//!
//! A sender numbers the messages of each keypair from zero, so the highest counter tells how many
//! it has sent. RTP receivers count their loss in the same way (RFC 3550, appendix A.3).

use crate::Instant;
use crate::events::Arrivals;
use crate::limits::LOSS_PERIOD;

/// A peer's data messages, keepalives included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MessageCounts {
    /// The messages that the peer has sent, by their counters.
    pub expected: u64,
    /// This may exceed `expected`, if late messages belong to an earlier period.
    pub received: u64,
}

impl MessageCounts {
    /// The sum saturates, because the peer chooses its counters.
    fn plus(self, other: Self) -> Self {
        Self {
            expected: self.expected.saturating_add(other.expected),
            received: self.received.saturating_add(other.received),
        }
    }
}

#[derive(Default)]
pub(super) struct LossMeter {
    /// The local index of the newest keypair, until the peer sends with it.
    unused_index: Option<u32>,
    /// The keypair that the peer last sent with, and its highest counter.
    last: Option<(u32, u64)>,
    pub(super) total: MessageCounts,
    period_start: Instant,
    this_period: MessageCounts,
    previous_period: MessageCounts,
}

impl LossMeter {
    pub(super) fn on_install(&mut self, index: u32) {
        self.unused_index = Some(index);
    }

    pub(super) fn on_arrivals(&mut self, at: Instant, arrivals: Arrivals) {
        let (index, highest) = (arrivals.index, arrivals.highest_counter);
        let received = u64::from(arrivals.messages);
        let is_first = self.unused_index.take_if(|it| *it == index).is_some();
        let expected = match self.last.replace((index, highest)) {
            // Some of the messages may still belong to the previous keypair.
            _ if is_first => received.max(highest.saturating_add(1)),
            Some((last, before)) if last == index => highest.saturating_sub(before),
            // A late message has come with an older keypair, whose earlier counter is not kept.
            _ => received,
        };
        if at >= self.period_start + LOSS_PERIOD {
            self.previous_period = self.recent(at);
            (self.period_start, self.this_period) = (at, MessageCounts::default());
        }
        let counts = MessageCounts { expected, received };
        self.this_period = self.this_period.plus(counts);
        self.total = self.total.plus(counts);
    }

    /// The messages of the last one or two periods.
    pub(super) fn recent(&self, now: Instant) -> MessageCounts {
        match now.saturating_duration_since(self.period_start) {
            age if age < LOSS_PERIOD => self.this_period.plus(self.previous_period),
            age if age < 2 * LOSS_PERIOD => self.this_period,
            _ => MessageCounts::default(),
        }
    }
}
