//! Tests that need the guest of `cargo xtask vm`: its NICs, its slow link, netem or its CPUs.
//!
//! `cargo test` leaves these tests out. They fail on any other machine.

mod differential;
mod host;
mod nics;
mod peers;

use tightwire_tests::Guest;

fn guest() -> &'static Guest {
    Guest::current().expect("these tests need a guest; use `cargo xtask vm`")
}
