//! The commands that end by themselves.

mod bench;
mod check;
mod demo;
pub mod doctor;
mod down;
mod import;
mod keys;
pub mod manual;
pub mod service;
mod show;
pub mod top;

pub use bench::bench;
pub use check::check;
pub use demo::demo;
pub use down::down;
pub use import::import;
pub use keys::{genkey, genpsk, pubkey};
pub use show::show;

use crate::terminal::escape;

/// The first line of a peer's paragraph.
fn peer_heading(public_key: &str, name: Option<&str>) -> String {
    match name {
        Some(name) => format!("peer: {public_key} ({})", escape(name)),
        None => format!("peer: {public_key}"),
    }
}
