//! What a process needs to replace its own program: descriptors and signals that outlast `execve`.
#![allow(unsafe_code)]

mod invocation;
mod rescue;

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::{io, ptr};

pub use invocation::Invocation;
pub use rescue::Rescue;
use tightwire_sys::error::check;

/// Takes a descriptor that the previous program has left open, and closes it at the next `execve`.
///
/// This fails for any other number. All that this program opens has `FD_CLOEXEC`, and so has a
/// descriptor that has been taken before.
pub fn inherit(number: RawFd) -> io::Result<OwnedFd> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: `F_GETFD` only reads a flag, and fails if the number is not in use.
    let flags = check(unsafe { libc::fcntl(number, libc::F_GETFD) })?;
    if number <= libc::STDERR_FILENO || flags & libc::FD_CLOEXEC != 0 {
        return Err(io::Error::from_raw_os_error(libc::EBADF));
    }
    // SAFETY: the descriptor is open, and its flag has shown that nothing in this program owns it.
    unsafe {
        check(libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC))?;
        Ok(OwnedFd::from_raw_fd(number))
    }
}

/// Blocks or unblocks signals for this thread. A blocked signal stays pending through `execve`, until
/// the next program has its handlers.
pub fn set_blocked(signals: &[c_int], are_blocked: bool) {
    let how = match are_blocked {
        true => libc::SIG_BLOCK,
        false => libc::SIG_UNBLOCK,
    };
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set before the other calls read it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for &signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        libc::pthread_sigmask(how, set.as_ptr(), ptr::null_mut());
    }
}

/// Whether any of these signals has come while it was blocked.
pub fn is_pending(signals: &[c_int]) -> bool {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: both calls get a set that is valid and initialised.
    unsafe {
        libc::sigpending(set.as_mut_ptr());
        (signals.iter()).any(|&signal| libc::sigismember(set.as_ptr(), signal) == 1)
    }
}

/// From now on these signals stay pending for this thread, whichever thread Linux gives them to. So
/// none is lost to a handler whose thread this one's `execve` is about to end.
pub fn keep_pending(signals: &[c_int]) {
    static PROCESS: AtomicI32 = AtomicI32::new(0);
    static THREAD: AtomicI32 = AtomicI32::new(0);
    extern "C" fn redirect(signal: c_int) {
        // SAFETY: `tgkill` takes no pointer, and may be called in a signal handler.
        unsafe {
            libc::syscall(
                libc::SYS_tgkill,
                PROCESS.load(SeqCst),
                THREAD.load(SeqCst),
                signal,
            )
        };
    }
    set_blocked(signals, true);
    PROCESS.store(std::process::id().cast_signed(), SeqCst);
    // SAFETY: `gettid` has no arguments, and cannot fail.
    THREAD.store(unsafe { libc::gettid() }, SeqCst);
    for &signal in signals {
        // SAFETY: the handler only reads atomics and makes one system call.
        unsafe {
            libc::signal(
                signal,
                redirect as extern "C" fn(c_int) as libc::sighandler_t,
            )
        };
    }
}
