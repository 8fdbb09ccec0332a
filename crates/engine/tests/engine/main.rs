//! The engine between two sites in memory.

mod allocations;
mod control;
mod drops;
mod fast_path;
mod garbage;
mod kernel_path;
mod onward;
mod rig;
mod sessions;
mod staging;
