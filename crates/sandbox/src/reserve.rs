//! Memory and descriptors that are set aside during a start. One that runs short can then still
//! undo its work, and one that succeeds has room for clients and reloads.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use tightwire_sys::{Context, Error};

use crate::secrets::Mapping;

/// More than a start takes between two checks, unless there are thousands of peers.
const BYTES: usize = 16 << 20;
/// More than any one step opens for a moment: a netlink socket, a file, a program's pipes.
const DESCRIPTORS: usize = 8;

/// Here the allocator can reach it.
static MEMORY: Mutex<Option<Mapping>> = Mutex::new(None);

/// One at a time. Dropping it frees all.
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

    /// Fails if memory has run out meanwhile, or descriptors are about to. Steps that do without
    /// what they cannot open may then have done so.
    pub fn check(&self) -> Result<(), Error> {
        let is_spent = memory().is_none();
        if is_spent {
            return Err(Errno::NOMEM).to("allocate all that the tunnels need");
        }
        descriptors().map(drop)
    }
}

impl Drop for Reserve {
    fn drop(&mut self) {
        spend_memory();
    }
}

pub(crate) fn spend_memory() {
    *memory() = None;
}

/// Nothing may allocate while this is held.
fn memory() -> MutexGuard<'static, Option<Mapping>> {
    MEMORY.lock().unwrap_or_else(PoisonError::into_inner)
}

fn descriptors() -> Result<Vec<OwnedFd>, Error> {
    let all = (0..DESCRIPTORS).map(|_| eventfd(0, EventfdFlags::CLOEXEC));
    all.collect::<Result<_, _>>().to("set descriptors aside")
}
