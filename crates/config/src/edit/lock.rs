//! The lock that commands and `SaveConfig` take before they change a tunnel's file.
//!
//! It is a `flock` on `.FILE.lock`, which exists only while it is held, or after a crash. The file
//! itself would not do, since everyone who may read it could hold its lock.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::{cannot_change, is_at};
use crate::{Error, redact};

pub struct FileLock {
    target: PathBuf,
    path: PathBuf,
    _file: File,
}

impl FileLock {
    /// Returns `None` if another has the lock.
    pub fn try_take(file: &Path) -> Result<Option<Self>, Error> {
        let lock = |it: &File| it.try_lock().map_err(TryLockError::into);
        match Self::take_with(file, lock) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            taken => taken.map(Some).map_err(|it| cannot_change(file, it)),
        }
    }

    /// Waits for the lock.
    pub fn take(file: &Path) -> Result<Self, Error> {
        Self::take_with(file, File::lock).map_err(|it| cannot_change(file, it))
    }

    /// The locked file, behind any symbolic link.
    pub(super) fn target(&self) -> &Path {
        &self.target
    }

    fn take_with(file: &Path, lock: impl Fn(&File) -> io::Result<()>) -> io::Result<Self> {
        let target = fs::canonicalize(file)?;
        let metadata = fs::metadata(&target)?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let name = target.file_name().unwrap_or_default();
        let name = OsString::from_iter([".".as_ref(), name, ".lock".as_ref()]);
        let path = target.with_file_name(name);
        loop {
            let Some(file) = open(&path, metadata.uid())? else {
                continue;
            };
            lock(&file)?;
            // The previous holder has removed the file that it had locked.
            if is_at(&file, &path)? {
                return Ok(Self {
                    target,
                    path,
                    _file: file,
                });
            }
        }
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Only `owner` and root can open the result. Returns `None` if the file has just been removed.
fn open(path: &Path, owner: u32) -> io::Result<Option<File>> {
    let mut options = File::options();
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    (options.write(true).mode(0o600)).custom_flags(flags.bits().cast_signed());
    match options.clone().create_new(true).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        created => {
            let file = created?;
            if let Err(error) = fchown(&file, Some(owner), None) {
                let _ = fs::remove_file(path);
                return Err(error);
            }
            return Ok(Some(file));
        }
    }
    let file = match options.open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    // In a directory such as /tmp, anyone can make a file with this name.
    match [0, owner].contains(&file.metadata()?.uid()) {
        true => Ok(Some(file)),
        false => Err(io::Error::other(format!(
            "its lock {} belongs to another user, and must be removed",
            redact::path(path)
        ))),
    }
}
