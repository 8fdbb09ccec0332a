//! What the hand-overs between threads are made of. The loom tests put models in its place.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering, fence};

pub(crate) use crossbeam::queue::ArrayQueue as Queue;
