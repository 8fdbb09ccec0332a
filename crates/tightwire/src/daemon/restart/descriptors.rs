//! The descriptors that the next program inherits.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tightwire_sandbox::exec;
use tightwire_sys::Context;

use crate::Failure;

const PASSING: &str = "pass a descriptor to the new program";
const TAKING: &str = "take over a descriptor of the old program";

/// A place in [`Descriptors`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Fd(usize);

/// Duplicates, which stay open whatever becomes of the originals. The receiver closes all that it
/// does not take, so it need not know what another release passes on.
#[derive(Default)]
pub struct Descriptors(Vec<Option<OwnedFd>>);

impl Descriptors {
    pub fn add(&mut self, descriptor: impl AsFd) -> Result<Fd, Failure> {
        let duplicate = descriptor.as_fd().try_clone_to_owned().to(PASSING)?;
        self.0.push(Some(duplicate));
        Ok(Fd(self.0.len() - 1))
    }

    pub fn add_all(&mut self, all: impl IntoIterator<Item: AsFd>) -> Result<Vec<Fd>, Failure> {
        all.into_iter().map(|it| self.add(it)).collect()
    }

    pub fn take(&mut self, Fd(index): Fd) -> Result<OwnedFd, Failure> {
        let taken = self.0.get_mut(index).and_then(Option::take);
        Ok(taken.ok_or(Errno::BADF).to(TAKING)?)
    }

    pub fn take_all(&mut self, all: Vec<Fd>) -> Result<Vec<OwnedFd>, Failure> {
        all.into_iter().map(|it| self.take(it)).collect()
    }

    /// Each [`Fd`] stands for the same file in the copy.
    pub(super) fn duplicate(&self) -> Result<Self, Failure> {
        let mut copy = Self::default();
        copy.add_all(self.0.iter().flatten()).map(|_| copy)
    }

    /// None may have been taken.
    pub(super) fn numbers(&self) -> Vec<RawFd> {
        self.0.iter().flatten().map(AsRawFd::as_raw_fd).collect()
    }

    pub(super) fn get(&self, Fd(index): Fd) -> Option<BorrowedFd<'_>> {
        self.0.get(index)?.as_ref().map(AsFd::as_fd)
    }

    pub(super) fn import(numbers: &[RawFd]) -> Result<Self, Failure> {
        let all = numbers.iter().map(|&it| exec::inherit(it).map(Some));
        Ok(Self(all.collect::<Result<_, _>>().to(TAKING)?))
    }
}
