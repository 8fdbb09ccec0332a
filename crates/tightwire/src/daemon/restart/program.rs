//! Where the program is installed, and how the process replaces it.

use std::ffi::{CString, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Signal, parent_process_death_signal, set_parent_process_death_signal};
use tightwire_sys::Error;

use super::fallback::{Attempt, Programs};
use super::handover::Written;
use super::{Descriptors, Memfd};
use crate::Failure;

pub(super) const CURE: &str = "the old program goes on; install one that works, or see the log";

pub struct Program {
    path: PathBuf,
    /// Linux keeps this for each thread, and `execve` keeps only the calling thread's.
    death_signal: Option<Signal>,
}

impl Program {
    /// It stays this program, even if the file has been replaced or deleted.
    pub const RUNNING: &str = "/proc/self/exe";

    /// The path is the one by which the program was started, so that an upgrade may also repoint a
    /// symbolic link. The main thread must call this.
    pub fn current() -> Self {
        let path = Path::new(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
        let is_lasting =
            path.is_file() && !path.starts_with("/proc") && !path.starts_with("/dev/fd");
        let path = match is_lasting {
            true => Path::new(".").join(path),
            false => env::current_exe().unwrap_or(Self::RUNNING.into()),
        };
        Self::at(path)
    }

    /// Also names the calling thread after the program, whichever path has started it.
    pub(super) fn inherit(path: PathBuf) -> Self {
        set_name(path.file_name().unwrap_or_default());
        Self::at(path)
    }

    fn at(path: PathBuf) -> Self {
        let death_signal = parent_process_death_signal().ok().flatten();
        Self { path, death_signal }
    }

    pub fn installed(&self) -> &Path {
        &self.path
    }

    pub fn open(path: &Path) -> Result<OwnedFd, Failure> {
        let opened = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        opened.map_err(|os| cannot_run(path, &os.into()))
    }

    /// Calls `execve`, with the old program if the new one cannot be run after all.
    pub fn replace(&self, programs: Programs, memfd: &Memfd, descriptors: &Descriptors) -> ! {
        let _ = set_parent_process_death_signal(self.death_signal);
        Attempt::default().make(programs, &Written { memfd, descriptors })
    }
}

pub(super) fn cannot_run(path: &Path, os: &io::Error) -> Failure {
    let error = Error::system(format_args!("run {}", path.display()), os);
    let cure = tightwire_sys::cure_for_shortage(os).unwrap_or(CURE);
    error.with_cure(cure).into()
}

pub(super) fn set_name(name: &OsStr) {
    let _ = CString::new(name.as_bytes()).map(|it| rustix::thread::set_name(&it));
}
