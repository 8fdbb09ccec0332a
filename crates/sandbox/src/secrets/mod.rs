//! Keeps keys from outliving their use: in freed memory, on stacks, in swap and in core dumps.
//!
//! A key wipes itself on drop, but not the copies that moves, parsers and buffers have made.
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

/// Deeper than any call chain that handles keys. Wiping this much takes a few microseconds.
const STACK_DEPTH: usize = 128 << 10;

static IS_LOCKED: AtomicBool = AtomicBool::new(false);

/// Disables core dumps, even to a handler behind a pipe, and lets only a debugger with
/// CAP_SYS_PTRACE attach. Child programs are not affected.
pub fn forbid_dumps() -> Result<(), Error> {
    // Before Linux 6.4, rustix finds the vDSO through /proc/self/auxv. Only root can read that file
    // once the process is not dumpable, so read the clock first.
    clock::now();
    set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .to("keep the keys out of core dumps")
        .map_err(|error| error.with_cure("allow the system call prctl, or set LimitCORE=0"))
}

/// Locks each page when it is first touched, so that locking makes no extra page resident.
///
/// Locks nothing if RLIMIT_MEMLOCK applies, since allocations would fail at that limit.
pub fn forbid_swapping() -> Result<(), Error> {
    let old = getrlimit(Resource::Memlock);
    // With a limit of zero, only CAP_IPC_LOCK in the initial user namespace lets `mlockall`
    // succeed.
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

/// Returns free heap pages to the kernel, which glibc otherwise does only at the top of the heap.
/// Call it after work that needed much memory briefly, such as reading a long file.
///
/// The kernel reclaims no locked page, so memory is unlocked for these few milliseconds.
pub fn return_free_memory() -> Result<(), Error> {
    let was_locked = IS_LOCKED.load(Relaxed) && munlockall().is_ok();
    // SAFETY: `malloc_trim` takes the allocator's locks, and touches no memory that is in use.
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
pub fn with_stack_wipe<T>(work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn below<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    let result = below(work);
    wipe_stack();
    result
}

/// Wipes the stack below the caller's frame, which earlier calls have used.
#[inline(never)]
pub(crate) fn wipe_stack() {
    let mut stack = MaybeUninit::<[u8; STACK_DEPTH]>::uninit();
    // SAFETY: the array is a local variable of `STACK_DEPTH` bytes.
    unsafe { libc::explicit_bzero(stack.as_mut_ptr().cast(), STACK_DEPTH) };
}
