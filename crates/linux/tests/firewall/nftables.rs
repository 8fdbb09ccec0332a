use std::io::Write;
use std::process::{Command, Stdio};
use std::task::Waker;

use tightwire_linux::firewall::Obstacle;
use tightwire_linux::firewall::Place::{self, *};

use crate::host::*;

fn chain(place: Place, name: &str) -> Obstacle {
    obstacle(place, &format!("the nftables chain `{name}`"))
}

/// A script that leaves only the chain `FAMILY t c`.
fn only_chain(family: &str, kind: &str, hook: &str, body: &str) -> String {
    format!(
        "nft 'flush ruleset; table {family} t {{ chain c {{ type {kind} hook {hook} priority 0; {body} }}; }}'"
    )
}

#[test]
fn a_rule_counts_at_its_hook_unless_it_filters_input_or_output() {
    let host = Host::new();
    for family in ["ip", "ip6", "inet"] {
        for (kind, hook, place) in [
            ("filter", "prerouting", Some(Prerouting)),
            ("filter", "input", None),
            ("filter", "forward", Some(Forward)),
            ("filter", "output", None),
            ("filter", "postrouting", Some(Postrouting)),
            ("route", "output", Some(Output)),
            ("nat", "prerouting", Some(Prerouting)),
            ("nat", "output", Some(Output)),
            ("nat", "postrouting", Some(Postrouting)),
        ] {
            let expected = place.map(|place| Obstacle {
                is_nat: kind == "nat",
                ..chain(place, &format!("{family} t c"))
            });
            let script = only_chain(family, kind, hook, "counter;");
            assert_eq!(
                host.survey_after(&script),
                Vec::from_iter(expected),
                "{script}"
            );
        }
    }
}

#[test]
fn an_empty_chain_counts_only_with_a_drop_policy() {
    let host = Host::new();
    let with_policy = |policy| host.survey_after(&only_chain("inet", "filter", "forward", policy));
    assert_eq!(with_policy("policy accept;"), []);
    assert_eq!(with_policy("policy drop;"), [chain(Forward, "inet t c")]);
}

#[test]
fn rules_that_no_routed_packet_meets_do_not_count() {
    let hooked = "chain c { type filter hook prerouting priority 0; counter; }";
    let [preraw, peers] = ["preraw", "peers"].map(|it| hooked.replace(" c ", &format!(" {it} ")));
    let host = Host::new();
    let found = host.survey_after(&format!(
        "nft 'table ip sleeping {{ flags dormant; {hooked}; }}'
         nft 'table bridge t {{ {hooked}; }}'
         nft 'table arp t {{ chain c {{ type filter hook input priority 0; counter; }}; }}'
         nft 'table ip wg-quick-wg0 {{ {preraw}; }}'
         nft 'table ip6 wg-quick-wg0 {{ {preraw}; }}'
         nft 'table ip tightwire-ff000001 {{ {peers}; }}'
         nft 'table ip t {{ chain unhooked {{ drop; }}; chain c {{ type filter hook forward priority 0; }}; }}'"
    ));
    assert_eq!(found, []);
    let woken = host.survey_after("nft add table ip sleeping");
    assert_eq!(woken, [chain(Prerouting, "ip sleeping c")]);
    let beside_ours = format!("nft 'table ip tightwire-ff000001 {{ {hooked}; }}'");
    assert_eq!(host.survey_after(&beside_ours).len(), 2);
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
        chain(Forward, "ip6 filter FORWARD"),
        chain(Output, "ip mangle OUTPUT"),
        nat(Postrouting, "the nftables chain `ip nat POSTROUTING`"),
    ];
    assert_eq!(found, expected);
}

#[test]
fn names_cannot_steer_a_terminal() {
    let found = Host::new().survey_after(
        r#"nft -j '{"nftables": [{"table": {"family": "ip", "name": "a\u001b[2J\n"}},
            {"chain": {"family": "ip", "table": "a\u001b[2J\n", "name": "c", "type": "filter",
                       "hook": "forward", "prio": 0, "policy": "drop"}}]}'"#,
    );
    assert_eq!(found, [chain(Forward, r"ip a\u{1b}[2J\n c")]);
}

#[test]
fn a_crowded_place_reports_sixteen_obstacles_and_nat_first() {
    let host = Host::new();
    let filters = (0..40)
        .map(|n| format!("chain c{n} {{ type filter hook prerouting priority 0; policy drop; }};"));
    let found = host.survey_after(&format!(
        "nft 'table ip t {{ {} chain z {{ type nat hook prerouting priority 0; counter; }}; }}'",
        String::from_iter(filters)
    ));
    assert_eq!(found.len(), 16);
    assert_eq!(found[0], nat(Prerouting, "the nftables chain `ip t z`"));
}

#[test]
fn rules_are_followed_as_they_come_and_go() {
    let host = Host::new();
    host.run(&only_chain("ip", "filter", "forward", ""));
    let expect = host.follow();
    host.run("nft add rule ip t c counter");
    expect(&[chain(Forward, "ip t c")]);
    host.run("nft flush chain ip t c");
    expect(&[]);
}

#[test]
fn a_table_that_ends_with_its_owner_is_lifted() {
    let host = Host::new();
    let expect = host.follow();
    let mut nft = Command::new("nft");
    nft.arg("-i").stdin(Stdio::piped()).stdout(Stdio::null());
    let mut owner = host.namespace.enter(|| Ok(nft.spawn()?)).unwrap();
    let table = "add table ip t { flags owner; chain c { type filter hook forward priority 0; policy drop; }; }";
    writeln!(owner.stdin.as_ref().unwrap(), "{table}").unwrap();
    expect(&[chain(Forward, "ip t c")]);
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
        chain(Forward, "ip t first"),
        chain(Postrouting, "ip t last"),
    ];
    assert_eq!(watch.take_news(), Some(expected));
    assert_eq!(watch.take_news(), None);
}
