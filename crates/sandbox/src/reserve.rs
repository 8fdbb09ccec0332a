//! Memory and file descriptors that are reserved during start-up. A start that runs out can then
//! still roll back, and a start that succeeds has headroom for clients and reloads.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use tightwire_sys::{Context, Error};

use crate::secrets::Mapping;

/// More than start-up allocates between two checks, unless there are thousands of peers.
const BYTES: usize = 16 << 20;
/// More than any one step opens temporarily: a netlink socket, a file, a child's pipes.
const DESCRIPTORS: usize = 8;

/// A static, so that the allocator can release the memory when an allocation fails.
static MEMORY: Mutex<Option<Mapping>> = Mutex::new(None);

/// Only one reserve may exist at a time. Dropping it releases the memory and the descriptors.
pub struct Reserve {
    _descriptors: Vec<OwnedFd>,
}

impl Reserve {
    pub fn take() -> Result<Self, Error> {
        let _descriptors = descriptors()?;
        let mapping = Mapping::new(BYTES).to("set memory aside")?;
        *memory() = Some(mapping);
        let reserve = Self { _descriptors };
        reserve.check().map(|()| reserve)
    }

    /// Fails if memory has run out since `take`, or if few descriptors are left. In that case, an
    /// earlier step may have silently skipped a file that it could not open.
    pub fn check(&self) -> Result<(), Error> {
        let is_released = memory().is_none();
        if is_released {
            return Err(Errno::NOMEM).to("allocate all that the tunnels need");
        }
        descriptors().map(drop)
    }
}

impl Drop for Reserve {
    fn drop(&mut self) {
        release_memory();
    }
}

pub(crate) fn release_memory() {
    *memory() = None;
}

/// Do not allocate while holding the guard: the allocator may take this lock.
fn memory() -> MutexGuard<'static, Option<Mapping>> {
    MEMORY.lock().unwrap_or_else(PoisonError::into_inner)
}

fn descriptors() -> Result<Vec<OwnedFd>, Error> {
    let all = (0..DESCRIPTORS).map(|_| eventfd(0, EventfdFlags::CLOEXEC));
    all.collect::<Result<_, _>>().to("set descriptors aside")
}
