//! The firewall survey on a kernel that has modules, and all the qdiscs.

#[path = "../../crates/linux/tests/firewall/host.rs"]
#[expect(dead_code, reason = "the survey's own tests use the rest")]
mod host;

use std::fs;

use tightwire_linux::firewall::Place::Egress;

use self::host::*;
use crate::guest;

#[test]
fn qdiscs_count_if_they_shape_delay_or_classify() {
    guest();
    let host = Host::new();
    let wan = Egress(host.index("wan0"));
    for (kind, options, counts) in [
        ("fq", "", false),
        ("fq_codel", "", false),
        ("codel", "", false),
        ("fq", "maxrate 10mbit", true),
        ("netem", "delay 1ms", true),
        ("cake", "bandwidth 10mbit", true),
        ("prio", "", true),
    ] {
        let found = host.survey_after(&format!("tc qdisc add dev wan0 root {kind} {options}"));
        let expected = counts.then(|| obstacle(wan, &format!("the {kind} qdisc on wan0")));
        assert_eq!(found, Vec::from_iter(expected), "{kind} {options}");
        host.run("tc qdisc del dev wan0 root");
    }
}

#[test]
fn the_default_qdisc_counts_only_with_a_filter() {
    const SETTING: &str = "/proc/sys/net/core/default_qdisc";
    guest();
    let host = Host::new();
    let usual = fs::read_to_string(SETTING).unwrap();
    fs::write(SETTING, "sfq").unwrap();
    let qdiscs =
        host.run("ip tuntap add tap0 mode tap; ip link set tap0 up; tc qdisc show dev tap0");
    fs::write(SETTING, usual).unwrap();
    assert!(qdiscs.contains("sfq"), "{qdiscs}");
    assert_eq!(host.survey(), []);

    let found = host.survey_after("tc filter add dev tap0 matchall action drop");
    assert_eq!(
        found,
        [obstacle(Egress(host.index("tap0")), "a tc filter on tap0")]
    );
}

#[test]
fn legacy_modules_stay_unloaded_and_an_unused_one_stops_no_user() {
    const MODULES: &str = "grep -Eo '^ip6?(table_[a-z]+|_tables)' /proc/modules || true";
    guest();
    let host = Host::new();
    host.run(&format!(
        "for module in $({MODULES}); do /modprobe --remove $module; done"
    ));
    assert_eq!(host.survey(), []);
    assert_eq!(host.run(MODULES), "");

    host.run("/modprobe ip_tables");
    assert_eq!(host.survey(), []);
    assert_eq!(host.survey_as(NOBODY, NOBODY, GATEWAY), []);
    assert_eq!(host.run(MODULES), "ip_tables\n");
}
