//! The engine measured in memory, and its cost model. Internal to Tightwire: no stable API.
//!
//! A [`Rig`] runs the real lanes and workers on pinned threads, a burst of packets at a time. What
//! stands for a NIC's DMA happens between bursts, untimed, and so does the check of every
//! packet that comes out. The driver, the XDP program and the control thread are left out.

mod check;
mod cpus;
mod model;
mod network;
mod offload;
mod rig;
mod terms;
mod threads;
mod wire;
mod workload;
mod yardsticks;

pub use cpus::{cpus, on_first_cpu};
pub use model::{Design, Limit, Prediction, XDP_PROGRAM_CPU, XDP_PROGRAM_NS, ZERO_COPY_DRIVER_NS};
pub use rig::{BURST, Outcome, Rig, Stages};
pub use terms::{Line, Terms};
pub use workload::{Direction, IMIX, Workload};
pub use yardsticks::{Payloads, clock_rate};

/// Of the values that several measurements give.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
