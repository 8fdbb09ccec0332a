use tightwire_linux::firewall::Obstacle;
use tightwire_linux::firewall::Place::*;

use crate::host::*;

const PROGRAMS: [&str; 2] = ["iptables-legacy", "ip6tables-legacy"];
const TABLE_NAMES: &str = "cat /proc/net/ip_tables_names /proc/net/ip6_tables_names 2>&- || true";

#[test]
fn a_rule_counts_at_its_hook_unless_it_filters_input_or_output() {
    let host = Host::new();
    for program in PROGRAMS {
        for (table, chain, place) in [
            ("filter", "INPUT", None),
            ("filter", "FORWARD", Some(Forward)),
            ("filter", "OUTPUT", None),
            ("raw", "PREROUTING", Some(Prerouting)),
            ("raw", "OUTPUT", None),
            ("mangle", "OUTPUT", Some(Output)),
            ("mangle", "POSTROUTING", Some(Postrouting)),
            ("nat", "PREROUTING", Some(Prerouting)),
            ("nat", "OUTPUT", Some(Output)),
            ("nat", "POSTROUTING", Some(Postrouting)),
        ] {
            let expected = place.map(|place| Obstacle {
                is_nat: table == "nat",
                ..obstacle(place, &format!("the {program} table `{table}`"))
            });
            let script = format!("{program} -w -t {table} -A {chain} -j ACCEPT");
            assert_eq!(
                host.survey_after(&script),
                Vec::from_iter(expected),
                "{script}"
            );
            host.run(&format!("{program} -w -t {table} -F"));
        }
    }
}

#[test]
fn a_policy_is_followed_although_no_event_tells_of_it() {
    let host = Host::new();
    let expect = host.follow();
    let expect_after = |policy: &str, expected: &[Obstacle]| {
        for program in PROGRAMS {
            host.run(&format!(
                "{program} -w -A INPUT; {program} -w -P FORWARD {policy}"
            ));
        }
        expect(expected);
    };
    let both = [
        obstacle(Forward, "the ip6tables-legacy table `filter`"),
        obstacle(Forward, "the iptables-legacy table `filter`"),
    ];
    expect_after("DROP", &both);
    expect_after("ACCEPT", &[]);
}

#[test]
fn looking_creates_no_table() {
    let host = Host::new();
    assert_eq!(host.survey_after("iptables-legacy -w -t raw -L"), []);
    assert_eq!(host.run(TABLE_NAMES), "raw\n");
}

#[test]
fn a_table_too_large_to_copy_counts_whatever_its_policies() {
    let host = Host::new();
    let with_input_rules = |count: u32| {
        host.survey_after(&format!(
            "{{ echo '*filter'; seq -f '-A INPUT -p udp --dport %g -j DROP' {count}; echo COMMIT; }} \
             | iptables-legacy-restore -w"
        ))
    };
    assert_eq!(with_input_rules(1000), []);
    assert_eq!(
        with_input_rules(2000),
        [obstacle(Forward, "the iptables-legacy table `filter`")]
    );
}
