//! Loads files as a user would write them, through the public interface alone.

mod accepted;
mod edit;
mod examples;
mod files;
mod firewall;
mod import;
mod memory;
mod multipath;
mod names;
mod process;
mod refused;
mod samples;
mod save;
mod secrets;
mod support;
mod wg_quick;
