//! The engine between two sites in memory.

mod allocations;
mod control;
mod drops;
mod fairness;
mod fast_path;
mod garbage;
mod kernel_path;
mod lanes;
mod moves;
mod onward;
mod removal;
mod rig;
mod sessions;
mod staging;
