//! Distinguishes `wg-quick down` from any other deletion of a tunnel's interface.
//!
//! wg-quick runs the down hooks itself, and then deletes the interface as `ip link del` would.
//! Linux does not say who deleted it. But wg-quick begins with `wg show interfaces`, which connects
//! to the tunnel's socket without a request, so that is the moment to look for its process.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use tightwire_sys::sockopt;

/// How long a finished `wg-quick down` is remembered. It may exit before the gateway notices the
/// deletion, which can take about a second.
const RECENT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const SOL_SOCKET: i32 = 1;
const SO_PEERCRED: i32 = 17;

pub struct WgQuickDown {
    tunnel: String,
    latest: Mutex<Option<Run>>,
}

struct Run {
    file: PathBuf,
    ended: Option<Instant>,
}

impl WgQuickDown {
    pub fn new(tunnel: &str) -> Self {
        Self {
            tunnel: tunnel.into(),
            latest: Mutex::default(),
        }
    }

    /// Looks for a `wg-quick down` of this tunnel. If there is one, this returns when it has ended.
    /// `client` is the connection that has just closed without a request.
    pub fn watch(&self, client: &UnixStream) {
        if self.is_running() || is_wg_set(client) {
            return;
        }
        let Some((process, file)) = self.find() else {
            return;
        };
        *self.latest() = Some(Run {
            file: file.clone(),
            ended: None,
        });
        while self.file_of(&process).is_some() {
            thread::sleep(POLL_INTERVAL);
        }
        let ended = Some(Instant::now());
        *self.latest() = Some(Run { file, ended });
    }

    pub fn is_running(&self) -> bool {
        self.latest()
            .as_ref()
            .is_some_and(|run| run.ended.is_none())
    }

    /// The file of a `wg-quick down` that is running, or has just ended.
    pub fn recent_file(&self) -> Option<PathBuf> {
        let is_recent = |run: &&Run| run.ended.is_none_or(|at| at.elapsed() < RECENT);
        let seen = self
            .latest()
            .as_ref()
            .filter(is_recent)
            .map(|run| run.file.clone());
        seen.or_else(|| Some(self.find()?.1))
    }

    fn latest(&self) -> MutexGuard<'_, Option<Run>> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the process's directory in /proc, and the file that wg-quick reads.
    fn find(&self) -> Option<(PathBuf, PathBuf)> {
        let entries = fs::read_dir("/proc").ok()?.flatten();
        let mut processes = entries.filter(|it| it.file_name().as_bytes()[0].is_ascii_digit());
        processes.find_map(|it| self.file_of(&it.path()).map(|file| (it.path(), file)))
    }

    fn file_of(&self, process: &Path) -> Option<PathBuf> {
        // The name comes first, because reading the arguments of a stuck process can block.
        let name = fs::read_to_string(process.join("comm")).ok()?;
        let may_be_wg_quick = name == "bash\n" || name.contains("wg-quick");
        if !may_be_wg_quick || fs::metadata(process).ok()?.uid() != 0 {
            return None;
        }
        file_to_take_down(&fs::read(process.join("cmdline")).ok()?, &self.tunnel)
    }
}

/// `wg set` also connects once without a request. Scanning /proc for it would double its time.
fn is_wg_set(client: &UnixStream) -> bool {
    // The process ID is zero for a client in another PID namespace, which rustix cannot represent.
    let credentials = sockopt::get(client, SOL_SOCKET, SO_PEERCRED);
    let command_line = credentials.and_then(|[pid, _, _]| fs::read(format!("/proc/{pid}/cmdline")));
    command_line.is_ok_and(|it| it.split(|&byte| byte == 0).nth(1) == Some(b"set"))
}

/// Returns wg-quick's file, if this command line is a `wg-quick down` of the tunnel.
fn file_to_take_down(command_line: &[u8], tunnel: &str) -> Option<PathBuf> {
    let mut words = command_line.strip_suffix(b"\0")?.rsplit(|&byte| byte == 0);
    let (target, verb, program) = (words.next()?, words.next()?, words.next()?);
    let program = Path::new(OsStr::from_bytes(program))
        .file_name()?
        .to_str()?;
    if verb != b"down" || !program.contains("wg-quick") {
        return None;
    }
    let (target, file_name) = (
        Path::new(OsStr::from_bytes(target)),
        format!("{tunnel}.conf"),
    );
    if target == Path::new(tunnel) {
        return Some(Path::new("/etc/wireguard").join(file_name));
    }
    (target.file_name()? == &*file_name).then(|| target.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_wg_quick_down_of_this_tunnel_is_recognised() {
        for (line, file) in [
            (
                "/bin/bash /usr/bin/wg-quick down wg0",
                Some("/etc/wireguard/wg0.conf"),
            ),
            (
                "bash -- /usr/bin/wg-quick down /a/wg0.conf",
                Some("/a/wg0.conf"),
            ),
            ("/bin/bash /usr/bin/wg-quick down wg1", None),
            ("/bin/bash /usr/bin/wg-quick save wg0", None),
            ("/bin/bash other down wg0", None),
            ("bash", None),
        ] {
            let line = line.replace(' ', "\0") + "\0";
            assert_eq!(
                file_to_take_down(line.as_bytes(), "wg0"),
                file.map(PathBuf::from)
            );
        }
    }
}
