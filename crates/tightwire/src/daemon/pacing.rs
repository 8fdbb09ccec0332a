//! How often the threads that follow the host's rules and routes may work.

use std::time::Duration;

use tightwire_protocol::Instant;
use tightwire_sys::clock;

/// Legacy iptables announces no change.
pub const RULES_POLL: Duration = Duration::from_millis(100);
/// The pause after a failure.
pub const RETRY: Duration = Duration::from_secs(1);
/// The pause after a piece of work, in multiples of the time that it took.
const PAUSE_FACTOR: u32 = 2;

/// When work that began at `start` and has just ended may be done again.
pub fn pause_after(start: Instant, least: Duration) -> Instant {
    let end = clock::now();
    end + least.max(end.saturating_duration_since(start) * PAUSE_FACTOR)
}
