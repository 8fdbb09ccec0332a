//! Tunnel names that are unique on the machine, and the files that are named after them.
//!
//! Control sockets are files, so no network namespace isolates them, and a killed program leaves
//! them behind. Each name therefore holds our process ID, by which a later run can clean up.

use std::fmt;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Once};

use anyhow::{Context, Result};

const PREFIX: &str = "twt";
const CONFIG_FOLDER: &str = "/run/tightwire-testbed";
const CONTROL_FOLDER: &str = "/run/tightwire";
const STATE_FOLDER: &str = "/var/lib/tightwire";
const UAPI_FOLDER: &str = "/var/run/wireguard";

/// The name of a tunnel and of its device. Dropping the last clone removes its files.
#[derive(Clone)]
pub struct TunnelName(Arc<Owned>);

struct Owned(String);

impl TunnelName {
    pub fn unique() -> Self {
        static CLEAN_UP: Once = Once::new();
        static SERIAL: AtomicU16 = AtomicU16::new(0);
        CLEAN_UP.call_once(|| remove_files(is_orphan));
        // At most 14 characters, since a process ID has 22 bits. A device's name may have 15.
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let name = format!("{PREFIX}{:06x}-{serial:x}", std::process::id());
        Self(Arc::new(Owned(name)))
    }

    pub fn as_str(&self) -> &str {
        &self.0.0
    }

    pub fn control_socket(&self) -> PathBuf {
        Path::new(CONTROL_FOLDER).join(format!("{self}.sock"))
    }

    pub fn uapi_socket(&self) -> PathBuf {
        Path::new(UAPI_FOLDER).join(format!("{self}.sock"))
    }

    /// Writes this tunnel's configuration for Tightwire.
    pub fn write_config(&self, text: &str) -> Result<PathBuf> {
        self.write_file("toml", text)
    }

    /// The file is in a folder that only root can read.
    pub fn write_file(&self, extension: &str, text: &str) -> Result<PathBuf> {
        let path = Path::new(CONFIG_FOLDER).join(format!("{self}.{extension}"));
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(CONFIG_FOLDER)
            .and_then(|()| fs::write(&path, text))
            .and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(0o600)))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}

impl fmt::Display for TunnelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        remove_files(|name| name == self.0);
    }
}

/// The ID of the process that made `name`, if the name has the testbed's format.
fn owner(name: &str) -> Option<u32> {
    let (process, serial) = name.strip_prefix(PREFIX)?.split_once('-')?;
    u16::from_str_radix(serial, 16).ok()?;
    u32::from_str_radix(process, 16)
        .ok()
        .filter(|_| process.len() == 6)
}

/// Whether `name` is left from a run that was killed. Its sockets are tried too, because a run in
/// another PID namespace may share these folders.
fn is_orphan(name: &str) -> bool {
    let answers = |folder| UnixStream::connect(format!("{folder}/{name}.sock")).is_ok();
    owner(name).is_some_and(|process| !Path::new(&format!("/proc/{process}")).exists())
        && !answers(CONTROL_FOLDER)
        && !answers(UAPI_FOLDER)
}

fn remove_files(is_unwanted: impl Fn(&str) -> bool) {
    let folders = [CONFIG_FOLDER, CONTROL_FOLDER, UAPI_FOLDER, STATE_FOLDER];
    for entry in folders.iter().flat_map(fs::read_dir).flatten().flatten() {
        let path = entry.path();
        let stem = path.file_stem().and_then(|stem| stem.to_str());
        if stem.is_some_and(&is_unwanted) {
            // Another run may be cleaning up too, and a file that stays does no harm.
            let _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_of_dead_runs_are_orphans() {
        assert!(is_orphan("twtffffff-1a"));
        assert!(!is_orphan(TunnelName::unique().as_str()));
        for foreign in ["wg0", "tw0", "twt0", "twt1-2", "twtffffff-east"] {
            assert!(!is_orphan(foreign), "{foreign}");
        }
    }

    #[test]
    fn files_go_with_the_last_clone_of_their_name() {
        let name = TunnelName::unique();
        let file = name.write_config("").unwrap();
        let clone = name.clone();
        drop(name);
        assert!(file.exists());
        drop(clone);
        assert!(!file.exists());
    }
}
