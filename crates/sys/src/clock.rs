//! The monotonic clock and the wall clock.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, DynamicClockId, clock_gettime_dynamic};
use tightwire_protocol::Instant;

/// Reads CLOCK_BOOTTIME, which counts suspend, so that keys expire while the machine sleeps.
#[inline]
pub fn now() -> Instant {
    let time = clock_gettime_dynamic(DynamicClockId::Known(ClockId::Boottime))
        .expect("every kernel with AF_XDP has CLOCK_BOOTTIME");
    Instant::from_nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// The time since the Unix epoch.
pub fn wall() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
