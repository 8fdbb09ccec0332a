//! Bounded waits.

use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, ensure};

/// The limit for anything that should happen at once. It allows for a handshake retry, and for the
/// stalls of a busy or emulated machine.
pub const TIMEOUT: Duration = Duration::from_secs(20);

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// The time after which a program or a script counts as hung. Emulation makes programs in the guest
/// about ten times slower, so that a gateway's start alone takes seconds.
pub fn run_time_limit() -> Duration {
    match env::var_os("TIGHTWIRE_GUEST") {
        Some(_) => TIMEOUT * 6,
        None => TIMEOUT,
    }
}

/// Calls `check` until it gives a value or an error, for at most [`TIMEOUT`].
pub fn wait_for<T>(what: &str, check: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    wait_up_to(TIMEOUT, what, check)
}

/// Calls `check` until it gives a value or an error, for at most `limit`.
pub fn wait_up_to<T>(
    limit: Duration,
    what: &str,
    mut check: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    let mut pause = FIRST_PAUSE;
    loop {
        if let Some(value) = check()? {
            return Ok(value);
        }
        ensure!(
            start.elapsed() < limit,
            "timed out after {limit:?} waiting for {what}"
        );
        thread::sleep(pause);
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}
