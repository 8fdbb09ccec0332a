//! Where the program is installed, and how the process replaces it.

use std::env;
use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Signal, parent_process_death_signal, set_parent_process_death_signal};
use tightwire_sys::Context;

use super::{Descriptors, Handover};
use crate::{Failure, log};

/// It stays this program, even if the file has been replaced or deleted.
const RUNNING: &str = "/proc/self/exe";

pub struct Program {
    path: PathBuf,
    /// Linux keeps this for each thread, and `execve` keeps only the calling thread's.
    death_signal: Option<Signal>,
}

impl Program {
    /// The path is the one by which the program was started, so that an upgrade may also repoint a
    /// symbolic link. The main thread must call this.
    pub fn current() -> Self {
        let path = Path::new(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
        let is_lasting =
            path.is_file() && !path.starts_with("/proc") && !path.starts_with("/dev/fd");
        let path = match is_lasting {
            true => Path::new(".").join(path),
            false => env::current_exe().unwrap_or(RUNNING.into()),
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

    pub fn running(&self) -> &'static Path {
        Path::new(RUNNING)
    }

    /// Calls `execve`. If `path` has gone since the stand-in started, this program starts anew, and
    /// reports the failure.
    pub fn replace(&self, path: &Path, mut handover: Handover, descriptors: &Descriptors) -> ! {
        let _ = set_parent_process_death_signal(self.death_signal);
        for path in [path, self.running()] {
            let mut command = command(path);
            let failed = handover.send(descriptors, &mut command).and_then(|_file| {
                Err::<(), _>(command.exec())
                    .to(format_args!("run {}", path.display()))
                    .map_err(Failure::from)
            });
            if let Err(failure) = failed {
                log::log_fatal(&failure.to_string());
                if let Some(process) = &mut handover.process {
                    process.outcome.note::<()>(Err(failure));
                }
            }
        }
        // The host stays as after a crash.
        signal_hook::low_level::exit(1)
    }
}

/// The program at `path`, with this process's command line.
pub(super) fn command(path: &Path) -> Command {
    let (mut command, mut words) = (Command::new(path), env::args_os());
    command.arg0(words.next().unwrap_or_default()).args(words);
    command
}

pub(super) fn set_name(name: &OsStr) {
    let _ = CString::new(name.as_bytes()).map(|it| rustix::thread::set_name(&it));
}
