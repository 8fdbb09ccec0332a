//! Reaps the processes that a container's first process inherits, such as those that a hook has
//! left in the background.

use rustix::process::{WaitOptions, getpid, wait};

/// Only the main thread may call this, at a time when it has no child of its own. Linux gives
/// orphans to that thread, and `__WNOTHREAD` leaves the children of the others to them.
pub fn reap() {
    let own_thread = WaitOptions::from_bits_retain(libc::__WNOTHREAD.cast_unsigned());
    if getpid().is_init() {
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG | own_thread) {}
    }
}
