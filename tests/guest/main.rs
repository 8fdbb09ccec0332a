//! What only the guest of `cargo xtask vm` has: NICs that differ, a slow wire, netem, many CPUs.
//!
//! `cargo test` leaves these tests out. They fail on any other machine.

mod differential;
mod doctor;
mod drivers;
mod firewall;
mod foreign_devices;
mod impaired;
mod kernel_tunnels;
mod links;
mod machine;
mod mixed;
mod pppoe;
mod saturation;
mod switching;
mod timers;
mod tuning;

use tightwire_tests::Guest;

fn guest() -> &'static Guest {
    Guest::current().expect("these tests need a guest; use `cargo xtask vm`")
}
