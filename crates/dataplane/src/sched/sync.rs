//! The atomics and the queue that threads synchronise with. The loom tests replace this module.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering, fence};

pub(crate) use crossbeam::queue::ArrayQueue as Queue;
