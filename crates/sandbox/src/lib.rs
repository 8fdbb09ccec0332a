//! Capabilities, seccomp, the watchdog and locked memory. Internal to Tightwire: no stable API.

pub mod exec;
pub mod orphans;
mod reserve;
pub mod secrets;
pub mod threads;

pub use reserve::Reserve;
