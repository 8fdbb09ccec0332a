//! A stub for the SIMD back ends on architectures other than x86-64 and aarch64.

use crate::{Backend, Job};

pub(crate) enum Simd {}

impl Simd {
    pub(crate) fn supports(_: Backend) -> bool {
        false
    }

    pub(crate) fn new(_: Backend) -> Option<Simd> {
        None
    }

    #[cfg(test)]
    pub(crate) fn forcing_kernels(_: Backend) -> Option<Simd> {
        None
    }

    pub(crate) fn takes(&self, _: usize) -> bool {
        match *self {}
    }

    pub(crate) fn forget_keys(&mut self) {
        match *self {}
    }

    pub(crate) fn seal(&mut self, _: &mut [Job<'_>]) {
        match *self {}
    }

    pub(crate) fn open(&mut self, _: &mut [Job<'_>]) -> u64 {
        match *self {}
    }
}
