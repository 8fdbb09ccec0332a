//! Records the steps of an aarch64 CPU that QEMU emulates.

use crate::tests::qemu;

/// An executed instruction, or one of its memory accesses.
#[derive(PartialEq)]
pub(super) struct Step {
    pub(super) pc: u64,
    address: u64,
}

/// The steps that `action` takes.
pub(super) fn steps(action: &mut dyn FnMut()) -> Vec<Step> {
    let steps = qemu::trace(action).into_iter();
    steps.map(|[pc, address]| Step { pc, address }).collect()
}
