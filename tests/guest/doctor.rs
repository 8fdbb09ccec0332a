//! The cures of `doctor` that change the machine itself, or that need the guest's NICs.

#[path = "../gateway/doctor/cures/mod.rs"]
mod cures;
#[path = "../gateway/doctor/patient.rs"]
#[expect(dead_code, reason = "the gateway's tests use the rest")]
mod patient;

#[test]
fn no_cure_for_the_machine_breaks_traffic_or_changes_a_verdict_of_the_firewall() {
    crate::guest();
    cures::follow_each(true);
}
