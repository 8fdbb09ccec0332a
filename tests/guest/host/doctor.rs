//! The cures of `doctor` that change the machine itself, or that need the guest's NICs.

use tightwire_tests::doctor::cures;

#[test]
fn no_cure_for_the_machine_breaks_traffic_or_changes_a_verdict_of_the_firewall() {
    crate::guest();
    cures::follow_each(true);
}
