//! What only the guest of `cargo xtask vm` has: NICs that differ, a slow wire, netem, many CPUs.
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
