//! nftables chains, and the objects that turn on connection tracking.

use std::io::Write;
use std::process::{Command, Stdio};
use std::task::Waker;
use std::thread;

use tightwire_host::firewall::FilterHook;
use tightwire_host::firewall::Place::{self, *};
use tightwire_tests::firewall::survey::*;

fn chain(place: Place, name: &str) -> FilterHook {
    FilterHook {
        allows_offload: place == Everywhere,
        ..filter_hook(place, &format!("the nftables chain `{name}`"))
    }
}

fn nat_chain(name: &str) -> FilterHook {
    FilterHook {
        is_nat: true,
        ..chain(Everywhere, name)
    }
}

/// A script that leaves only the chain `FAMILY t c`.
fn only_chain(family: &str, kind: &str, hook: &str, body: &str) -> String {
    format!(
        "nft 'flush ruleset; table {family} t {{ chain c {{ type {kind} hook {hook} priority 0; {body} }}; }}'"
    )
}

#[test]
fn a_rule_on_any_ip_hook_counts_everywhere() {
    let host = Host::new();
    for family in ["ip", "ip6", "inet"] {
        for (kind, hook) in [
            ("filter", "prerouting"),
            ("filter", "input"),
            ("filter", "forward"),
            ("filter", "output"),
            ("filter", "postrouting"),
            ("route", "output"),
            ("nat", "prerouting"),
            ("nat", "input"),
            ("nat", "output"),
            ("nat", "postrouting"),
        ] {
            let expected = FilterHook {
                is_nat: kind == "nat",
                ..chain(Everywhere, &format!("{family} t c"))
            };
            let script = only_chain(family, kind, hook, "counter;");
            assert_eq!(host.survey_after(&script), [expected], "{script}");
        }
    }
}

#[test]
fn an_empty_chain_counts_only_with_a_drop_policy() {
    let host = Host::new();
    let with_policy = |policy| host.survey_after(&only_chain("inet", "filter", "forward", policy));
    assert_eq!(with_policy("policy accept;"), []);
    assert_eq!(with_policy("policy drop;"), [chain(Everywhere, "inet t c")]);
}

#[test]
fn rules_that_no_routed_packet_meets_do_not_count() {
    let hooked = "chain c { type filter hook prerouting priority 0; counter; }";
    let ours = hooked.replace("counter", r#"counter comment "set up by tightwire""#);
    let host = Host::new();
    let found = host.survey_after(&format!(
        "nft 'table ip sleeping {{ flags dormant; {hooked}; }}'
         nft 'table bridge t {{ chain c {{ type filter hook forward priority 0; counter; }}; }}'
         nft 'table arp t {{ chain c {{ type filter hook input priority 0; counter; }}; }}'
         nft 'table ip tightwire-ff000001 {{ {ours}; }}'
         nft 'table ip t {{ chain unhooked {{ drop; }}; chain c {{ type filter hook forward priority 0; }}; }}'"
    ));
    assert_eq!(found, []);
    let woken = host.survey_after("nft add table ip sleeping");
    assert_eq!(woken, [chain(Everywhere, "ip sleeping c")]);
    let among_ours = host.survey_after("nft add rule ip tightwire-ff000001 c drop");
    assert_eq!(among_ours.len(), 2);
}

#[test]
fn whatever_turns_on_connection_tracking_counts_although_no_packet_meets_it() {
    let hooked = "chain c { type filter hook forward priority 0; ct state new; }";
    for (family, contents) in [
        ("inet", "chain unhooked { ct state new; }"),
        ("ip", &format!("flags dormant; {hooked}")),
        (
            "ip",
            "ct timeout short { protocol udp; policy = { replied: 5 }; }",
        ),
        (
            "ip",
            "set s { type ipv4_addr; flags dynamic; ct count over 5; }",
        ),
    ] {
        let found = Host::new().survey_after(&format!("nft 'table {family} t {{ {contents}; }}'"));
        let what = format!("connection tracking for the nftables table `{family} t`");
        assert_eq!(found, [offloadable(&what)], "{contents}");
    }
}

#[test]
fn device_chains_count_on_their_devices() {
    let host = Host::new();
    let (lan, wan) = (host.index("lan0"), host.index("wan0"));
    for (family, hook, mut places) in [
        ("netdev", "ingress device lan0", vec![Ingress(lan)]),
        ("netdev", "egress device wan0", vec![Egress(wan)]),
        ("inet", "ingress device wan0", vec![Ingress(wan)]),
        (
            "netdev",
            "ingress devices = { lan0, wan0 }",
            vec![Ingress(lan), Ingress(wan)],
        ),
    ] {
        places.sort();
        let name = format!("{family} t c");
        let expected = Vec::from_iter(places.into_iter().map(|place| chain(place, &name)));
        assert_eq!(
            host.survey_after(&only_chain(family, "filter", hook, "counter;")),
            expected
        );
    }
}

#[test]
fn iptables_nft_is_seen_as_nftables() {
    let found = Host::new().survey_after(
        "iptables-nft -t nat -A POSTROUTING -j MASQUERADE
         iptables-nft -t mangle -A OUTPUT -j MARK --set-mark 1
         iptables-nft -A INPUT -j DROP
         ip6tables-nft -P FORWARD DROP",
    );
    let expected = [
        nat_chain("ip nat POSTROUTING"),
        chain(Everywhere, "ip filter INPUT"),
        chain(Everywhere, "ip mangle OUTPUT"),
        chain(Everywhere, "ip6 filter FORWARD"),
    ];
    assert_eq!(found, expected);
}

#[test]
fn control_characters_in_names_are_escaped() {
    let found = Host::new().survey_after(
        r#"nft -j '{"nftables": [{"table": {"family": "ip", "name": "a\u001b[2J\n"}},
            {"chain": {"family": "ip", "table": "a\u001b[2J\n", "name": "c", "type": "filter",
                       "hook": "forward", "prio": 0, "policy": "drop"}}]}'"#,
    );
    assert_eq!(found, [chain(Everywhere, r"ip a\u{1b}[2J\n c")]);
}

#[test]
fn at_most_sixteen_hooks_are_reported_with_nat_first() {
    let host = Host::new();
    let filters = (0..40)
        .map(|n| format!("chain c{n} {{ type filter hook prerouting priority 0; policy drop; }};"));
    let found = host.survey_after(&format!(
        "nft 'table ip t {{ {} chain z {{ type nat hook prerouting priority 0; counter; }}; }}'",
        String::from_iter(filters)
    ));
    assert_eq!(found.len(), 16);
    assert_eq!(found[0], nat_chain("ip t z"));
}

#[test]
fn rules_are_followed_as_they_come_and_go() {
    let host = Host::new();
    host.run(&only_chain("ip", "filter", "forward", ""));
    let expect = host.follow();
    host.run("nft add rule ip t c counter");
    expect(&[chain(Everywhere, "ip t c")]);
    host.run("nft flush chain ip t c");
    expect(&[]);
}

#[test]
fn a_chain_counts_all_through_a_reload_that_keeps_it() {
    let host = Host::new();
    let reload = slow_reload(
        "table netdev t { chain c { type filter hook ingress device lan0 priority 0; counter; }; }",
    );
    host.run(&reload);
    let expected = vec![chain(Ingress(host.index("lan0")), "netdev t c")];
    let watch = host.watch(Waker::noop().clone());
    assert_eq!(watch.take_update(), Some(expected.clone()));
    thread::scope(|scope| {
        let reloads = scope.spawn(|| host.run(&format!("for _ in $(seq 15); do {reload}; done")));
        while !reloads.is_finished() {
            watch.catch_up();
            assert_eq!(watch.take_update(), None);
            assert_eq!(host.survey(), expected, "at a start");
        }
    });
}

#[test]
fn a_table_stops_counting_when_its_owner_exits() {
    let host = Host::new();
    let expect = host.follow();
    let mut nft = Command::new("nft");
    nft.arg("-i").stdin(Stdio::piped()).stdout(Stdio::null());
    let mut owner = host.namespace.enter(|| Ok(nft.spawn()?)).unwrap();
    let table = "add table ip t { flags owner; chain c { type filter hook forward priority 0; policy drop; }; }";
    writeln!(owner.stdin.as_ref().unwrap(), "{table}").unwrap();
    expect(&[chain(Everywhere, "ip t c")]);
    owner.wait().unwrap();
    expect(&[]);
}

#[test]
fn a_rule_set_of_many_reads_is_surveyed_to_its_end() {
    let host = Host::new();
    host.run(
        "{ echo 'table ip t {'
           seq -f 'chain service%g { counter; }' 2000
           echo 'chain first { type filter hook forward priority 0;'
           seq -f 'jump service%g' 2000
           echo '}; chain empty { type filter hook prerouting priority 0; }'
           echo 'chain last { type filter hook postrouting priority 0; counter; }; }'
         } | nft -f -",
    );
    let watch = host.watch(Waker::noop().clone());
    let expected = vec![
        chain(Everywhere, "ip t first"),
        chain(Everywhere, "ip t last"),
    ];
    assert_eq!(watch.take_update(), Some(expected));
    assert_eq!(watch.take_update(), None);
}
