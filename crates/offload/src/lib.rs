//! Decides which flows may skip the firewall, and keeps their conntrack entries true. It reaches
//! Linux only through [`Kernel`]. Internal to Tightwire: no stable API.
//!
//! A flow takes these steps. Start reading at [`Offloader::handle_sample`].
//!
//! | Step | File | Needs |
//! |---|---|---|
//! | candidate | `candidates.rs` | a sample: Linux has let one of its packets pass |
//! | in the lanes' table | `admission.rs` | further samples, a plain conntrack entry, and rules that treat all its packets alike |
//! | permitted | `admission.rs` | for each direction, a sample that is newer than all this knowledge |
//! | checked and refreshed | `upkeep.rs` | its conntrack entry, unchanged |
//! | retired | `flows.rs` | its end, its entry's deletion, or idleness |

mod admission;
mod candidates;
mod connection;
pub mod conntrack;
mod devices;
mod flows;
mod handover;
mod kernel;
mod offloader;
mod refusals;
mod report;
mod upkeep;

pub use connection::Connection;
pub use devices::{Device, Devices, Role};
pub use handover::FlowState;
pub use kernel::{Kernel, Sample, XdpPermit};
pub use offloader::Offloader;
pub use report::{DirectionReport, FlowReport, Refusal, SlowReason, Summary, TunnelSummary};
