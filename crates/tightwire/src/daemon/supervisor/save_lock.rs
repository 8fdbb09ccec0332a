//! Keeps `SaveConfig` from overwriting what `peer add` or `peer remove` has written but not applied.

use std::path::Path;
use std::time::{Duration, Instant};

use tightwire_config::FileLock;

use super::{CAPACITY, Request, Supervisor};

/// A command needs less even for a million peers, unless it has been stopped or its output is unread.
const PATIENCE: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

impl Supervisor {
    /// The command that holds the lock waits for us to apply its peer, so that request is served
    /// meanwhile. Without the lock the file is saved all the same, and the command then fails.
    pub(super) fn lock_for_saving(&mut self, file: &Path) -> Option<FileLock> {
        let (deadline, mut has_waited) = (Instant::now() + PATIENCE, false);
        while Instant::now() < deadline && self.postponed.len() < CAPACITY {
            // If the lock cannot be made, saving fails too, and names the cause.
            if let Some(lock) = FileLock::try_take(file).ok()? {
                return Some(lock);
            }
            if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("saving waits for a command that changes the file");
            }
            match self.requests.recv_timeout(POLL_INTERVAL) {
                Ok(Request::ReloadPeer(id, key, client)) => self.reload_peer(id, key, client),
                other => self.postponed.extend(other),
            }
        }
        None
    }
}
