//! Legacy iptables tables.

use tightwire_host::firewall::FilterHook;
use tightwire_tests::firewall::survey::*;

const PROGRAMS: [&str; 2] = ["iptables-legacy", "ip6tables-legacy"];
const TABLE_NAMES: &str = "cat /proc/net/ip_tables_names /proc/net/ip6_tables_names 2>&- || true";

#[test]
fn a_rule_in_any_built_in_chain_counts_everywhere() {
    let host = Host::new();
    for program in PROGRAMS {
        for (table, chain) in [
            ("filter", "INPUT"),
            ("filter", "FORWARD"),
            ("filter", "OUTPUT"),
            ("raw", "PREROUTING"),
            ("raw", "OUTPUT"),
            ("mangle", "OUTPUT"),
            ("mangle", "POSTROUTING"),
            ("nat", "PREROUTING"),
            ("nat", "INPUT"),
            ("nat", "OUTPUT"),
            ("nat", "POSTROUTING"),
        ] {
            let expected = FilterHook {
                is_nat: table == "nat",
                ..offloadable(&format!("the {program} table `{table}`"))
            };
            let script = format!("{program} -w -t {table} -A {chain} -j ACCEPT");
            assert_eq!(host.survey_after(&script), [expected], "{script}");
            host.run(&format!("{program} -w -t {table} -F"));
        }
    }
}

#[test]
fn a_policy_is_followed_although_no_event_tells_of_it() {
    let host = Host::new();
    let expect = host.follow();
    let expect_after = |policy: &str, expected: &[FilterHook]| {
        for program in PROGRAMS {
            host.run(&format!("{program} -w -P INPUT {policy}"));
        }
        expect(expected);
    };
    let both = [
        offloadable("the ip6tables-legacy table `filter`"),
        offloadable("the iptables-legacy table `filter`"),
    ];
    expect_after("DROP", &both);
    expect_after("ACCEPT", &[]);
}

#[test]
fn the_survey_creates_no_table() {
    let host = Host::new();
    assert_eq!(host.survey_after("iptables-legacy -w -t raw -L"), []);
    assert_eq!(host.run(TABLE_NAMES), "raw\n");
}

#[test]
fn a_users_chain_counts_once_it_has_a_rule() {
    let host = Host::new();
    for program in PROGRAMS {
        let add_chains = format!("{program} -w -N one; {program} -w -N two");
        assert_eq!(host.survey_after(&add_chains), []);
        assert_eq!(
            host.survey_after(&format!("{program} -w -A two -m conntrack --ctstate NEW")),
            [offloadable(&format!("the {program} table `filter`"))]
        );
        host.run(&format!("{program} -w -F"));
    }
}

#[test]
fn a_table_too_large_to_copy_counts_whatever_its_policies() {
    let host = Host::new();
    let with_empty_chains = |count: u32| {
        host.survey_after(&format!(
            "{{ echo '*filter'; seq -f ':c%g - [0:0]' {count}; echo COMMIT; }} \
             | iptables-legacy-restore -w"
        ))
    };
    assert_eq!(with_empty_chains(500), []);
    assert_eq!(
        with_empty_chains(1000),
        [offloadable("the iptables-legacy table `filter`")]
    );
}
