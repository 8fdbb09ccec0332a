//! TAI64N timestamps, which keep an initiation from being replayed.

use std::time::Duration;

use crate::Instant;

/// The TAI64 label of the Unix epoch.
const EPOCH: u64 = (1 << 62) + 10;
/// Timestamps are rounded down to about 17 ms, so that they tell little about our clock.
const TICK_NANOS: u32 = 1 << 24;

/// Big-endian seconds and nanoseconds, so that comparing the bytes compares the times.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timestamp(pub(crate) [u8; 12]);

/// Issues the timestamps for one peer.
#[derive(Default)]
pub(crate) struct TimestampSource {
    last: Duration,
}

impl TimestampSource {
    pub(crate) fn after(last: Duration) -> TimestampSource {
        TimestampSource { last }
    }

    pub(crate) fn last(&self) -> Duration {
        self.last
    }

    /// Each timestamp is later than the previous one. Otherwise, after our clock was set back, the
    /// peer would refuse our initiations until the clock had caught up.
    pub(crate) fn issue(&mut self, unix: Duration) -> Timestamp {
        let tick = Duration::from_nanos(TICK_NANOS.into());
        let time = unix.max(self.last.saturating_add(tick));
        self.last = Duration::new(time.as_secs(), time.subsec_nanos() & !(TICK_NANOS - 1));

        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&EPOCH.saturating_add(self.last.as_secs()).to_be_bytes());
        bytes[8..].copy_from_slice(&self.last.subsec_nanos().to_be_bytes());
        Timestamp(bytes)
    }
}

/// A simultaneous reading of both clocks, for converting an [`Instant`] to Unix time.
#[derive(Default)]
pub(crate) struct WallClock {
    pub(crate) read_at: Instant,
    pub(crate) unix: Duration,
}

impl WallClock {
    pub(crate) fn unix_at(&self, instant: Instant) -> Duration {
        self.unix
            .saturating_add(instant.saturating_duration_since(self.read_at))
            .saturating_sub(self.read_at.saturating_duration_since(instant))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timestamp_is_big_endian_and_rounded() {
        let timestamp = TimestampSource::default().issue(Duration::new(0x100, 0x12ff_ffff));
        assert_eq!(timestamp.0, [0x40, 0, 0, 0, 0, 0, 1, 10, 0x12, 0, 0, 0]);
    }

    #[test]
    fn timestamps_rise_while_the_clock_stands_or_falls() {
        let mut source = TimestampSource::default();
        let mut last = Timestamp::default();
        for step in 0..200 {
            let next = source.issue(Duration::from_secs(1000 - step / 2));
            assert!(next > last);
            assert_eq!(next.0[9..], [0; 3]);
            last = next;
        }
    }
}
