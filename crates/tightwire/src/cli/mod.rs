//! The commands that end by themselves.

pub mod args;
mod bench;
pub mod capture;
mod check;
mod demo;
pub mod doctor;
mod down;
mod explain;
mod import;
mod keys;
pub mod manual;
mod reload;
pub mod service;
mod show;
pub mod terminal;
pub mod top;
pub mod userspace;

pub use bench::bench;
pub use check::check;
pub use demo::demo;
pub use down::down;
pub use explain::explain;
pub use import::import;
pub use keys::{genkey, genpsk, pubkey};
pub use reload::reload;
pub use show::show;
