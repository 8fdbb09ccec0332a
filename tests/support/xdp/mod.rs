//! Runs the XDP program on single frames, with `BPF_PROG_TEST_RUN`.

pub mod frames;
pub mod gateway;
