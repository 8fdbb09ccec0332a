//! Starting, stopping and reconfiguring a gateway.

mod crash_recovery;
mod endpoint_names;
mod hooks;
mod lifecycle;
mod reconfigure;
mod released;
mod reload;
mod restart;
mod settings;
mod uapi;
mod wg_quick;
