//! Every `run:` and `set:` line of doctor's is followed as printed, on a host with a firewall.
//! Afterwards all traffic flows, and the firewall decides as it did.

mod host;
mod scenarios;
mod verdicts;

use std::panic::catch_unwind;

use clap::ValueEnum;
use tightwire::Cure;

/// Whether the cure's scenario changes more than a network namespace, or needs a NIC or a kernel
/// feature that only the guest is sure to have.
fn needs_guest(cure: Cure) -> bool {
    use Cure::*;
    matches!(
        cure,
        HugePages
            | LoadTun
            | MoveInterrupts
            | Offload
            | OpenTun
            | ReceiveRing
            | StopIrqbalance
            | StopWgQuickUnit
            | SwitchUnits
    )
}

/// `tests/gateway` and `tests/guest` each follow their part of the cures.
pub fn follow_each(in_guest: bool) {
    let cures = Cure::value_variants().iter().copied();
    let cures = cures.filter(|&cure| needs_guest(cure) == in_guest);
    let failed = Vec::from_iter(cures.filter(|&cure| catch_unwind(|| follow(cure)).is_err()));
    assert_eq!(failed, []);
}

fn follow(cure: Cure) {
    println!("--- {cure:?}");
    let mut host = scenarios::provoke(cure);
    let followed = host.follow_doctor(cure);
    assert!(followed.contains(&cure), "{cure:?} is not in {followed:?}");
    host.assert_works();
}
