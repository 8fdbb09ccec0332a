//! Starting, stopping and reconfiguring a gateway.

mod crash_recovery;
mod endpoint_names;
mod hooks;
mod lifecycle;
mod reload;
mod settings;
mod uapi;
mod wg_quick;
