//! Writes to standard error. If that is closed, full or stalled, lines are lost and nobody blocks.

use std::io;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::stdio::stderr;

/// How long a line waits for a reader that has kept up so far.
const TIMEOUT: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 250_000_000,
};
/// A writable pipe accepts this many bytes atomically, without blocking.
const PIPE_BUF: usize = 4096;

/// The lines lost since the last successful report, and the error number of the latest loss.
static LOST: AtomicU64 = AtomicU64::new(0);
static LAST_ERRNO: AtomicI32 = AtomicI32::new(0);

/// Takes no lock and does not allocate.
pub fn write(line: &str) {
    if let Err(cause) = try_to_write(line) {
        LAST_ERRNO.store(cause.raw_os_error(), Relaxed);
        LOST.fetch_add(1, Relaxed);
    }
}

/// Reports lost lines once the log works again. `frame` formats a message as a log line.
pub fn report_loss(frame: impl Fn(&str) -> String) {
    if let Some(loss) = loss()
        && try_to_write(&frame(&loss)).is_ok()
    {
        LOST.store(0, Relaxed);
    }
}

/// Describes the lost lines, with cause and cure, while the log does not work.
pub fn loss() -> Option<String> {
    let lost = Some(LOST.load(Relaxed)).filter(|&lost| lost > 0)?;
    let (cause, cure) = match Errno::from_raw_os_error(LAST_ERRNO.load(Relaxed)) {
        Errno::AGAIN => ("its reader does not keep up".into(), "check that program"),
        Errno::PIPE => ("its reader has gone".into(), "stop and start the gateway"),
        os => (
            io::Error::from(os).to_string(),
            "make room where standard error goes, or stop and start the gateway",
        ),
    };
    let lines = if lost == 1 { "line" } else { "lines" };
    Some(format!("the log has lost {lost} {lines}: {cause}; {cure}"))
}

/// Whether a write would neither block nor fail now, as far as that is known.
pub fn is_open() -> bool {
    // `poll` reports a file on a full disk as writable, so the last error counts too.
    let has_failed =
        LOST.load(Relaxed) > 0 && LAST_ERRNO.load(Relaxed) != Errno::AGAIN.raw_os_error();
    !has_failed && wait_for_room().is_ok()
}

fn try_to_write(line: &str) -> Result<(), Errno> {
    let mut rest = line.as_bytes();
    while !rest.is_empty() {
        wait_for_room()?;
        match rustix::io::write(stderr(), &rest[..rest.len().min(PIPE_BUF)]) {
            Ok(0) => return Err(Errno::IO),
            Ok(written) => rest = &rest[written..],
            Err(Errno::INTR) => {}
            Err(os) => return Err(os),
        }
    }
    Ok(())
}

fn wait_for_room() -> Result<(), Errno> {
    let timeout = match LOST.load(Relaxed) {
        0 => TIMEOUT,
        _ => Timespec::default(),
    };
    let mut entry = [PollFd::from_borrowed_fd(stderr(), PollFlags::OUT)];
    rustix::io::retry_on_intr(|| poll(&mut entry, Some(&timeout)))?;
    match entry[0].revents() {
        PollFlags::OUT => Ok(()),
        events if events.is_empty() => Err(Errno::AGAIN),
        _ => Err(Errno::PIPE),
    }
}
