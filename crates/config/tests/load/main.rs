//! Loads files as a user would write them, through the public interface alone.

mod accepted;
mod examples;
mod files;
mod firewall;
mod process;
mod refused;
mod secrets;
mod support;
