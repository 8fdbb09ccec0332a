//! The interfaces of a running gateway: the control socket, WireGuard's UAPI and the metrics.

mod acceptor;
pub mod capture;
pub mod control_socket;
pub mod explanation;
pub mod flows;
pub mod gate;
pub mod health;
pub mod metrics;
pub mod probe;
pub mod rule;
pub mod status;
pub mod uapi;

pub use acceptor::keep_spare_descriptor;
