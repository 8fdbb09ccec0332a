//! Stores a tunnel's latest handshake timestamp. Peers refuse earlier timestamps, so a gateway
//! whose clock was set back must continue from the stored one.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::{self, Sender};
use rustix::fs::Access;
use serde::{Deserialize, Serialize};
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::clock;

use super::Record;
use crate::Failure;

/// The clock is most often wrong after a boot, when /run is empty.
const DIRECTORY: &str = "/var/lib/tightwire";
const EXTENSION: &str = "clock";
/// How far timestamps may be ahead of the stored one. A clock that is set back by less than this
/// costs one repeated initiation.
const SLACK: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Mark {
    unix_seconds: u64,
}

pub struct ClockMark {
    saved: Duration,
    /// A thread writes the file, so that the control thread never waits for the disk.
    writer: Option<(Sender<Mark>, JoinHandle<()>)>,
}

impl ClockMark {
    /// Also returns the time that timestamps must exceed.
    pub fn open(tunnel: &str) -> Result<(Self, Duration), Failure> {
        let _ = DirBuilder::new().mode(0o700).create(DIRECTORY);
        let record = match rustix::fs::access(DIRECTORY, Access::WRITE_OK) {
            Ok(()) => Record::within(Path::new(DIRECTORY), tunnel, EXTENSION),
            Err(_) => Record::in_run(tunnel, EXTENSION),
        };
        let mark: Option<Mark> = record.read()?;
        let saved = Duration::from_secs(mark.map_or(0, |mark| mark.unix_seconds));
        let floor = floor(saved, clock::wall());
        if !floor.is_zero() {
            tracing::warn!(
                "{tunnel}: the clock is {} s behind its last handshake, so handshakes go on from that",
                saved.saturating_sub(clock::wall()).as_secs()
            );
        }
        let (marks, received) = channel::bounded::<Mark>(1);
        let role = Role::PLAIN.with_access_to(record.directory());
        let write = move || {
            for error in received.iter().filter_map(|mark| record.write(&mark).err()) {
                tracing::warn!("{error}");
            }
        };
        let writer = Some((marks, threads::spawn("clock-mark", role, write)?));
        Ok((Self { saved, writer }, floor))
    }

    pub fn note(&mut self, timestamp: Duration) {
        let unix_seconds = timestamp.as_secs();
        if timestamp >= self.saved.saturating_add(SLACK)
            && let Some((marks, _)) = &self.writer
            && marks.try_send(Mark { unix_seconds }).is_ok()
        {
            self.saved = Duration::from_secs(unix_seconds);
        }
    }
}

impl Drop for ClockMark {
    fn drop(&mut self) {
        if let Some((marks, thread)) = self.writer.take() {
            drop(marks);
            let _ = thread.join();
        }
    }
}

/// Zero while the clock is right, because timestamps from the future would lock out the next
/// WireGuard implementation that uses this key.
fn floor(saved: Duration, wall: Duration) -> Duration {
    if wall < saved {
        saved.saturating_add(SLACK)
    } else {
        Duration::ZERO
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_run_ahead_only_of_a_clock_that_was_set_back() {
        let [earlier, saved, later] = [99, 100, 101].map(Duration::from_secs);
        assert_eq!(floor(saved, earlier), saved + SLACK);
        assert_eq!(floor(saved, later), Duration::ZERO);
    }

    #[test]
    fn version_1_is_read() {
        let mark: Mark =
            tightwire_device::state::json::parse(br#"{"version":1,"unix_seconds":1798229357}"#)
                .unwrap();
        assert_eq!(mark.unix_seconds, 1_798_229_357);
    }
}
