//! Waits for a resource that a killed gateway process still holds.

use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// The kernel frees a dead process's queues and links in the background, most within 50 ms.
const TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Repeats `attempt` for up to two seconds while it fails with `busy`.
pub fn retry_while<T>(
    busy: io::ErrorKind,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match attempt() {
            Err(error) if error.kind() == busy && Instant::now() < deadline => {
                sleep(RETRY_INTERVAL);
            }
            result => return result,
        }
    }
}
