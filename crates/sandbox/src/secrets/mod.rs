//! Keeps keys from outliving their use: in freed memory, on stacks, in swap and in core dumps.
//!
//! A key wipes itself, but not the copies that moves, parsers and buffers have made of it.
#![allow(unsafe_code)]

mod allocator;
mod mapping;

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use allocator::WipingAllocator;
pub use mapping::Mapping;
use rustix::mm::{MlockAllFlags, mlockall, munlockall};
use rustix::process::{DumpableBehavior, Resource, Rlimit};
use rustix::process::{getrlimit, set_dumpable_behavior, setrlimit};

use tightwire_sys::{Context, Error, clock};

/// Deeper than the calls that handle keys go. Wiping it takes a few microseconds.
const STACK_DEPTH: usize = 128 << 10;

static IS_LOCKED: AtomicBool = AtomicBool::new(false);

/// No core dump is made, even for a handler behind a pipe, and only a debugger with
/// CAP_SYS_PTRACE can attach. Programs that we run are not affected.
pub fn forbid_dumps() -> Result<(), Error> {
    // Before Linux 6.4, rustix finds the vDSO through a file that only root can read afterwards.
    clock::now();
    set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .to("keep the keys out of core dumps")
        .map_err(|error| error.with_cure("allow the system call prctl, or set LimitCORE=0"))
}

/// Locks each page as it is first used, so none is resident that would not have been.
///
/// Under a limit it locks nothing, since allocations would begin to fail there.
pub fn forbid_swapping() -> Result<(), Error> {
    let old = getrlimit(Resource::Memlock);
    // Without any allowance, only a CAP_IPC_LOCK that counts succeeds. In a user namespace none does.
    let current = old.maximum.and(Some(0));
    let flags = MlockAllFlags::CURRENT | MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT;
    let locked = setrlimit(Resource::Memlock, Rlimit { current, ..old });
    let locked = locked.and_then(|()| mlockall(flags));
    if current.is_some() {
        let _ = setrlimit(Resource::Memlock, old);
    }
    IS_LOCKED.store(locked.is_ok(), Relaxed);
    locked
        .to("lock the memory, so keys may be written to swap")
        .map_err(|it| it.with_cure("grant CAP_IPC_LOCK, or set LimitMEMLOCK=infinity"))
}

/// To be called after work that needed much memory for a moment, such as reading a long file.
/// Otherwise glibc keeps every free page that lies below one in use.
///
/// Linux takes back no locked page, so the lock is off for these few milliseconds.
pub fn return_free_memory() -> Result<(), Error> {
    let was_locked = IS_LOCKED.load(Relaxed) && munlockall().is_ok();
    // SAFETY: it takes the allocator's own locks, and touches no memory that is in use.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
    match was_locked {
        true => forbid_swapping(),
        false => Ok(()),
    }
}

/// Runs `work`, and wipes what it has left on the stack.
pub fn without_traces<T>(work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn below<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    let result = below(work);
    wipe_stack();
    result
}

/// Wipes what the caller's earlier calls have left.
#[inline(never)]
pub(crate) fn wipe_stack() {
    let mut stack = MaybeUninit::<[u8; STACK_DEPTH]>::uninit();
    // SAFETY: the array is ours, and that long.
    unsafe { libc::explicit_bzero(stack.as_mut_ptr().cast(), STACK_DEPTH) };
}
