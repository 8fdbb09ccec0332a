//! The engine between two sites in memory.

mod allocations;
mod control;
mod drops;
mod fairness;
mod fast_path;
mod forwarding;
mod garbage;
mod kernel_path;
mod lanes;
mod migration;
mod offload;
mod removal;
mod sessions;
mod staging;
