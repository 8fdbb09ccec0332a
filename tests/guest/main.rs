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

#[path = "../gateway/affinity.rs"]
#[expect(dead_code, reason = "the gateway's tests use the rest")]
mod affinity;
#[path = "../gateway/icmp.rs"]
#[expect(dead_code, reason = "the gateway's tests use the rest")]
mod icmp;
#[path = "../gateway/operator.rs"]
#[expect(dead_code, reason = "the gateway's tests use the rest")]
mod operator;
#[path = "../gateway/pressure.rs"]
#[expect(dead_code, reason = "the gateway's tests use the rest")]
mod pressure;
#[path = "../gateway/rig.rs"]
#[expect(dead_code, reason = "the gateway's tests use the rest")]
mod rig;
#[path = "../gateway/traffic.rs"]
#[expect(dead_code, reason = "the gateway's tests use the rest")]
mod traffic;
#[path = "../gateway/wide.rs"]
mod wide;

use tightwire_testbed::Guest;

fn guest() -> &'static Guest {
    Guest::current().expect("these tests need a guest; use `cargo xtask vm`")
}
