//! Turns a crash of any thread into an `execve` by the main thread.

use std::ffi::c_int;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::{mem, ptr};

use super::{Invocation, set_blocked};

/// A panic, a hung thread and a failed allocation all end in `abort`.
const CRASHES: [c_int; 5] = [
    libc::SIGABRT,
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
];

static INVOCATION: AtomicPtr<Invocation> = AtomicPtr::new(ptr::null_mut());

/// While this exists, a crash runs another program instead of ending the process.
///
/// It belongs to the main thread, which must keep its privileges meanwhile. Only one may exist.
pub struct Rescue {
    _invocation: Box<Invocation>,
    old_actions: [libc::sigaction; CRASHES.len()],
}

impl Rescue {
    pub fn arm(invocation: Invocation) -> Self {
        let invocation = Box::new(invocation);
        INVOCATION.store(ptr::from_ref(&*invocation).cast_mut(), SeqCst);
        // SAFETY: zeros are a valid `sigaction`, and the handler makes only system calls.
        let old_actions = CRASHES.map(|signal| unsafe {
            let (mut new, mut old): (libc::sigaction, libc::sigaction) = mem::zeroed();
            new.sa_sigaction = rescue as extern "C" fn(c_int) as libc::sighandler_t;
            // The thread's own stack may have overflowed.
            new.sa_flags = libc::SA_ONSTACK;
            libc::sigaction(signal, &new, &mut old);
            old
        });
        // A program that a handler has started inherits that handler's mask.
        set_blocked(&CRASHES, false);
        Self {
            _invocation: invocation,
            old_actions,
        }
    }

    pub fn is_armed() -> bool {
        !INVOCATION.load(SeqCst).is_null()
    }
}

impl Drop for Rescue {
    fn drop(&mut self) {
        for (signal, old) in CRASHES.into_iter().zip(&self.old_actions) {
            // SAFETY: the action is the one that Linux has returned for this signal.
            unsafe { libc::sigaction(signal, old, ptr::null_mut()) };
        }
        INVOCATION.store(ptr::null_mut(), SeqCst);
    }
}

/// The other threads may not call `execve`, and their capabilities would be too few.
extern "C" fn rescue(_: c_int) {
    // SAFETY: only the main thread reads the invocation. That thread also frees it, and has removed
    // this handler by then. The calls take no other pointer.
    unsafe {
        let process = libc::getpid();
        if libc::gettid() != process {
            libc::syscall(libc::SYS_tgkill, process, process, libc::SIGABRT);
            loop {
                libc::sleep(1);
            }
        }
        (INVOCATION.load(SeqCst).as_ref()).map(Invocation::exec);
        libc::_exit(1);
    }
}
