//! Child processes that cannot outlive this one.

#![allow(unsafe_code)]

use std::fs::{self, DirEntry, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};
use std::thread;

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{self, Pid, PidfdFlags, PidfdGetfdFlags, Signal};

use crate::{run_time_limit, wait_for, wait_up_to};

/// A running program whose output is kept in memory. Dropping it kills it.
pub struct Process {
    child: Child,
    program: String,
    stdout: File,
    stderr: File,
}

/// The exit status and output of a program.
#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub(crate) fn spawn(mut command: Command) -> Result<Self> {
        let program = command.get_program().display().to_string();
        let stdout = File::from(memfd_create("stdout", MemfdFlags::CLOEXEC)?);
        let stderr = File::from(memfd_create("stderr", MemfdFlags::CLOEXEC)?);
        command
            .stdin(Stdio::null())
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?);
        let child = spawn_tied(command).with_context(|| format!("cannot run {program}"))?;
        Ok(Self {
            child,
            program,
            stdout,
            stderr,
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Duplicates every descriptor that the process has open.
    pub(crate) fn descriptors(&self) -> Result<Vec<OwnedFd>> {
        let handle = process::pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?;
        let copy = |entry: io::Result<DirEntry>| {
            let number = entry.ok()?.file_name().to_str()?.parse().ok()?;
            process::pidfd_getfd(&handle, number, PidfdGetfdFlags::empty()).ok()
        };
        let entries = fs::read_dir(format!("/proc/{}/fd", self.id()))?;
        Ok(entries.filter_map(copy).collect())
    }

    /// Everything that the program has printed so far.
    pub fn log(&self) -> String {
        contents(&self.stdout) + &contents(&self.stderr)
    }

    /// Fails, quoting the log, if the program has ended.
    pub fn ensure_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            None => Ok(()),
            Some(status) => anyhow::bail!("{} ended ({status}):\n{}", self.program, self.log()),
        }
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // This check also keeps us from signalling a process that has reused the ID.
        self.ensure_running()?;
        Ok(process::kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Sends `signal`, and waits for the process to exit.
    pub fn stop(&mut self, signal: Signal) -> Result<Finished> {
        self.signal(signal)?;
        self.finish()
    }

    /// Waits for the process to exit.
    pub fn finish(&mut self) -> Result<Finished> {
        let what = format!("{} to end", self.program);
        let status = wait_up_to(run_time_limit(), &what, || Ok(self.child.try_wait()?))
            .with_context(|| format!("{} is still running:\n{}", self.program, self.log()))?;
        Ok(Finished {
            status,
            stdout: contents(&self.stdout),
            stderr: contents(&self.stderr),
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // If either call fails, the parent-death signal still kills the child later.
        let _ = self.child.kill();
        let _ = wait_for("a killed child to end", || Ok(self.child.try_wait()?));
    }
}

impl Finished {
    /// The standard output, or an error with all output if the program failed.
    pub fn success(self) -> Result<String> {
        ensure!(
            self.status.success(),
            "{}:\n{}{}",
            self.status,
            self.stdout,
            self.stderr
        );
        Ok(self.stdout)
    }
}

/// Reads without moving the file's offset, which the child shares.
fn contents(file: &File) -> String {
    let mut bytes = Vec::new();
    let mut chunk = [0; 8192];
    while let Ok(length @ 1..) = file.read_at(&mut chunk, bytes.len() as u64) {
        bytes.extend_from_slice(&chunk[..length]);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Starts a child that is killed when this process ends.
///
/// The kernel sends the parent-death signal when the *thread* that forked ends, so all children
/// come from one thread that never does.
fn spawn_tied(mut command: Command) -> io::Result<Child> {
    type Request = (Command, mpsc::Sender<io::Result<Child>>);
    static PARENT: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| {
        let (sender, requests) = mpsc::channel::<Request>();
        thread::spawn(move || {
            for (mut command, reply) in requests {
                let _ = reply.send(command.spawn());
            }
        });
        sender
    });

    let parent = process::getpid();
    let tie = move || {
        // libxdp opens its sockets without close-on-exec, and a child must not keep a flood's.
        // SAFETY: this only sets a flag on descriptors.
        unsafe {
            libc::syscall(
                libc::SYS_close_range,
                3,
                u32::MAX,
                libc::CLOSE_RANGE_CLOEXEC,
            )
        };
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // A parent that died before that call sends no signal.
        if process::getppid() == Some(parent) {
            Ok(())
        } else {
            Err(io::ErrorKind::BrokenPipe.into())
        }
    };
    // SAFETY: between fork and exec, `tie` only makes system calls: no allocation and no lock.
    unsafe { command.pre_exec(tie) };

    let (reply, child) = mpsc::channel();
    PARENT.send((command, reply)).map_err(io::Error::other)?;
    child.recv().map_err(io::Error::other)?
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn sleeper() -> Process {
        let mut command = Command::new("sleep");
        command.arg("60");
        Process::spawn(command).unwrap()
    }

    #[test]
    fn child_outlives_the_thread_that_asked_for_it() {
        use std::os::unix::process::ExitStatusExt;
        let mut child = thread::spawn(sleeper).join().unwrap();
        let status = child.stop(Signal::TERM).unwrap().status;
        assert_eq!(status.signal(), Some(libc::SIGTERM));
    }

    #[test]
    fn dropping_a_process_ends_it() {
        let child = sleeper();
        let entry = format!("/proc/{}", child.id());
        assert!(Path::new(&entry).exists());
        drop(child);
        assert!(!Path::new(&entry).exists());
    }
}
