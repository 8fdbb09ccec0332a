//! A stub for aws-lc-rs under Miri, which cannot call C. Only the SIMD kernels run there.

use crate::Job;

pub(crate) struct Key;

pub(crate) fn key(_: &[u8; 32]) -> Key {
    Key
}

pub(crate) fn seal(job: &mut Job<'_>) {
    open(job);
}

pub(crate) fn open(job: &mut Job<'_>) -> bool {
    let Key = job.key.aws_lc;
    panic!("Miri cannot call aws-lc-rs; use `Cipher::forcing_kernels`")
}
