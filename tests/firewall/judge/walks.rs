//! Hooks, priorities, NAT, marks and limits: what a flow meets, and in which order.

use tightwire_packet::Transport::{Tcp, Udp};

use super::*;

/// From a client, masqueraded.
fn outbound() -> Flow<'static> {
    Flow {
        after: tuple(Tcp, "198.51.100.1:50000", "192.0.2.7:443"),
        ..forwarded(tuple(Tcp, "10.1.0.2:40000", "192.0.2.7:443"))
    }
}

fn reply_to(flow: Flow) -> Flow {
    Flow {
        input: flow.output,
        output: flow.input,
        before: flow.after.inverse(),
        after: flow.before.inverse(),
        conntrack: (flow.conntrack).map(|it| Conntrack {
            is_reply: true,
            ..it
        }),
        mark: 0,
    }
}

/// A peer's outer packets, as our socket sends them.
fn sent() -> Flow<'static> {
    Flow {
        input: None,
        mark: 51820,
        ..forwarded(tuple(Udp, "198.51.100.1:51820", "203.0.113.9:1234"))
    }
}

fn unanswered(flow: Flow) -> Flow {
    let conntrack = Some(Conntrack {
        status: 0,
        ..ESTABLISHED
    });
    Flow { conntrack, ..flow }
}

fn with_ct_mark(mark: u32, flow: Flow) -> Flow {
    let conntrack = flow.conntrack.map(|it| Conntrack { mark, ..it });
    Flow { conntrack, ..flow }
}

fn without_entry() -> Flow<'static> {
    Flow {
        conntrack: None,
        ..forwarded(outbound().before)
    }
}

/// Loads base chains, each written as "HOOK PRIORITY; RULE; RULE", or plain ones as "NAME: RULE".
fn nft(host: &Host, chains: &[&str]) -> RuleSet {
    let mut table = String::new();
    for (number, chain) in chains.iter().enumerate() {
        let (head, rest) = chain.split_once(' ').unwrap();
        table += &match head.strip_suffix(':') {
            Some(name) => format!("chain {name} {{ {rest}; }}\n"),
            None => format!("chain c{number} {{ type filter hook {head} priority {rest}; }}\n"),
        };
    }
    host.run(&format!("nft 'flush ruleset; table inet t {{\n{table}}}'"));
    read(host)
}

#[track_caller]
fn assert_outcomes<const N: usize>(rules: &RuleSet, flows: [Flow; N], expected: [&str; N]) {
    assert_eq!(flows.map(|it| outcome(rules.judge(&it))), expected);
}

#[test]
fn a_flow_meets_only_its_hooks() {
    let host = Host::new();
    let flows = [outbound(), sent(), reply_to(sent())];
    for (hook, expected) in [
        ("prerouting", ["log", "fast", "log"]),
        ("input", ["fast", "fast", "log"]),
        ("forward", ["log", "fast", "fast"]),
        ("output", ["fast", "log", "fast"]),
        ("postrouting", ["log", "log", "fast"]),
    ] {
        assert_outcomes(&nft(&host, &[&format!("{hook} 0; log")]), flows, expected);
    }
    host.run(
        "nft 'flush ruleset
              table ip nat { chain c { type nat hook postrouting priority 0; log; }; }
              table ip sleeping { flags dormant; chain c { type filter hook forward priority 0; log; }; }
              table ip6 other { chain c { type filter hook forward priority 0; log; }; }'
         iptables-legacy -w -t nat -A POSTROUTING -j LOG",
    );
    assert_outcomes(&read(&host), flows, ["fast"; 3]);
}

#[test]
fn conntrack_and_nat_take_effect_at_their_priorities() {
    let host = Host::new();
    let (out, back) = (outbound(), reply_to(outbound()));
    // At the very priority, the test may be true or false, so it neither drops nor is skipped.
    for (hook, priority, test, flow) in [
        ("prerouting", -200, "ct state established", out),
        (
            "prerouting",
            -100,
            "ip daddr 10.1.0.2 tcp dport 40000",
            back,
        ),
        (
            "postrouting",
            100,
            "ip saddr 198.51.100.1 tcp sport 50000",
            out,
        ),
    ] {
        let judge = |offset, end| {
            let rules = nft(
                &host,
                &[&format!("{hook} {}; {test} {end}", priority + offset)],
            );
            outcome(rules.judge(&flow))
        };
        let judged = [
            judge(-1, "log"),
            judge(0, "log"),
            judge(0, "drop"),
            judge(1, "drop"),
        ];
        assert_eq!(judged, ["fast", "log", "fast", "dropped"], "{test}");
    }
}

#[test]
fn each_hook_sees_its_own_devices() {
    let host = Host::new();
    for (chain, flow, expected) in [
        ("prerouting 0; oifname wan0 drop", outbound(), "fast"),
        (
            "postrouting 0; iifname wg0 oifname wan0 drop",
            outbound(),
            "dropped",
        ),
        ("postrouting 0; iifname != wg0 drop", sent(), "dropped"),
        ("output 0; oifname wan0 drop", sent(), "dropped"),
        // The new mark may have chosen `wan0`, while the hook still sees the first route.
        (
            "output 0; oifname wan0 drop; meta mark set 1",
            sent(),
            "fast",
        ),
        ("output 0; oifname lan0 log; meta mark set 1", sent(), "log"),
    ] {
        assert_eq!(
            outcome(nft(&host, &[chain]).judge(&flow)),
            expected,
            "{chain}"
        );
    }
}

#[test]
fn chains_of_one_priority_may_run_in_any_order() {
    let host = Host::new();
    let (set, test) = ("forward 0; meta mark set 1", "forward 0; meta mark 1 log");
    for (chains, expected) in [
        (&[set, test][..], "log"),
        (&[test, set], "log"),
        (&[set, "forward 0; meta mark 0 drop"], "fast"),
        (&[set, "forward -1; meta mark 1 log"], "fast"),
        (
            &[set, "forward 0; counter", "forward 1; meta mark 1 drop"],
            "dropped",
        ),
        (&["forward 0; accept", "forward 0; policy drop"], "dropped"),
        (&[set; 8], "fast"),
        (&[set; 9], "…"),
    ] {
        assert_eq!(
            outcome(nft(&host, chains).judge(&outbound())),
            expected,
            "{chains:?}"
        );
    }
}

#[test]
fn legacy_tables_run_at_their_priorities() {
    let host = Host::new();
    host.run(
        "iptables-legacy -w -t raw -A PREROUTING -m conntrack --ctstate ESTABLISHED -j DROP
         iptables-legacy -w -t mangle -A PREROUTING -m rpfilter --invert -j DROP
         iptables-legacy -w -t mangle -A FORWARD -j MARK --set-mark 1
         iptables-legacy -w -A FORWARD -m mark --mark 2 -j LOG
         iptables-legacy -w -A FORWARD
         iptables-legacy -w -A OUTPUT -m owner --uid-owner 5 -j REJECT
         iptables-legacy -w -t security -A FORWARD -m mark --mark 3 -j LOG",
    );
    for (priority, mark, expected) in [
        (-151, 2, "fast"),
        (-1, 2, "-j LOG"),
        (1, 2, "fast"),
        (49, 3, "-j LOG"),
        (51, 3, "fast"),
    ] {
        let rules = nft(
            &host,
            &[&format!("forward {priority}; meta mark set {mark}")],
        );
        assert_outcomes(&rules, [outbound(), sent()], [expected, "fast"]);
    }
}

#[test]
fn only_a_per_packet_rule_that_can_matter_is_an_objection() {
    let host = Host::new();
    let unknown = "meta iifgroup 5";
    for (chains, expected) in [
        (&["forward 0; ct state established accept; log"][..], "fast"),
        (&["forward 0; meta length 100 counter"], "fast"),
        (&["forward 0; meta length 100 drop"], "meta length"),
        (&["forward 0; limit rate 1/second log; drop"], "dropped"),
        (&["forward 0; log reject"], "dropped"),
        (&[&format!("forward 0; {unknown} accept; log")], "log"),
        (
            &[
                "forward 0; jump a; log",
                "a: goto b; accept",
                "b: return; accept",
            ],
            "log",
        ),
        (
            &["forward 0; policy drop; goto a; accept", "a: counter"],
            "dropped",
        ),
        (
            &[
                "forward 0; meta iifgroup vmap { 1 : accept, 2 : jump a }",
                "a: log",
            ],
            "log",
        ),
        (
            &["forward 0; meta length vmap { 1 : accept, 2 : drop }"],
            "meta length",
        ),
        // A flow that Linux passes does not go a way on which all packets are dropped.
        (
            &[
                &format!("forward 0; {unknown} jump a"),
                "a: limit rate 1/second log; drop",
            ],
            "fast",
        ),
        (
            &[
                &format!("forward 0; {unknown} jump a"),
                "a: limit rate 1/second return; drop",
            ],
            "limit",
        ),
        (
            &[&format!("forward 0; {unknown} limit rate 1/second drop")],
            "limit",
        ),
        // The other direction must learn of the counters, even behind another objection.
        (
            &["forward 0; log; ct bytes > 5 drop"],
            "ct bytes, both ways",
        ),
        (
            &["forward 0; ip ttl set 5; ct bytes > 5 drop"],
            "ip ttl, both ways",
        ),
    ] {
        assert_eq!(
            outcome(nft(&host, chains).judge(&outbound())),
            expected,
            "{chains:?}"
        );
    }
}

#[test]
fn a_flow_needs_an_entry_unless_it_cannot_have_one() {
    let host = Host::new();
    let (stateful, notrack) = (
        "forward 0; ct state invalid drop",
        "prerouting raw; notrack",
    );
    let flows = [without_entry(), forwarded(outbound().before), outbound()];
    for (chains, expected) in [
        (&["forward 0; counter"][..], ["fast"; 3]),
        (&[stateful], ["no entry", "fast", "fast"]),
        (&[stateful, notrack], ["fast", "fast", "notrack"]),
        (
            &[stateful, "prerouting mangle; notrack"],
            ["no entry", "fast", "fast"],
        ),
        (
            &[
                "forward 0; ct state untracked log",
                "prerouting raw; meta iifgroup 5 notrack",
            ],
            ["no entry", "log", "log"],
        ),
    ] {
        assert_outcomes(&nft(&host, chains), flows, expected);
    }
    for program in IPTABLES {
        let host = Host::new();
        host.run(&format!(
            "{program} -w -t nat -A POSTROUTING -o other -j MASQUERADE"
        ));
        let ipv6 = Flow {
            conntrack: None,
            ..forwarded(tuple(Udp, "[fd01::2]:1", "[2001:db8::7]:2"))
        };
        assert_outcomes(&read(&host), [without_entry(), ipv6], ["no entry", "fast"]);
        for target in ["NOTRACK", "CT --notrack"] {
            host.run(&format!(
                "{program} -w -t raw -F; {program} -w -t raw -A PREROUTING -j {target}"
            ));
            assert_outcomes(&read(&host), [without_entry()], ["fast"]);
        }
        host.run(&format!("{program} -w -t raw -I PREROUTING -j CT --zone 5"));
        assert_outcomes(&read(&host), [outbound()], ["-j CT"]);
    }
}

#[test]
fn the_conntrack_mark_must_come_to_rest() {
    let host = Host::new();
    let changing = "ct mark set, both ways";
    for (rules, expected) in [
        ("ct mark set 5", "fast"),
        ("ct mark set ct mark | 4", "fast"),
        ("ct mark set jhash ip saddr mod 9", "fast"),
        ("ct mark 0 meta iifgroup 5 ct mark set 2", "fast"),
        ("ct mark set ct mark ^ 1", changing),
        ("meta iifgroup 5 ct mark set ct mark ^ 1", changing),
        ("ct mark 5 log; ct mark set 5", "log"),
        (
            "iifname wg0 ct mark set 1; iifname wan0 ct mark set 2",
            changing,
        ),
        (
            "iifname wan0 meta length 100 ct mark set 1 drop; ct mark 1 drop",
            changing,
        ),
        ("iifname wan0 ct mark set 2; ct mark 1 drop", "fast"),
    ] {
        let judged = nft(&host, &[&format!("forward 0; {rules}")]).judge(&outbound());
        assert_eq!(outcome(judged), expected, "{rules}");
    }
}

#[test]
fn the_marks_of_wg_quick_tailscale_and_tightwire_are_fast() {
    let host = Host::new();
    let rules = nft(
        &host,
        &[
            "prerouting -300; iifname != wg0 ip daddr 10.1.0.1 fib saddr type != local drop",
            "prerouting -150; meta l4proto udp meta mark set ct mark",
            "postrouting -150; meta l4proto udp mark 51820 ct mark set mark",
            "prerouting -150; udp dport 51820 fib daddr type local meta mark set 51820",
        ],
    );
    let inner = forwarded(tuple(Udp, "10.1.0.2:40000", "192.0.2.7:53"));
    let marked = with_ct_mark(51820, sent());
    let flows = [
        sent(),
        marked,
        reply_to(sent()),
        reply_to(marked),
        inner,
        outbound(),
    ];
    assert_outcomes(&rules, flows, ["fast"; 6]);
    for program in IPTABLES {
        let host = Host::new();
        host.run(&format!(
            "{program}-restore -w <<END
*mangle
-A PREROUTING -p udp -j CONNMARK --restore-mark
-A POSTROUTING -m mark --mark 51820 -p udp -j CONNMARK --save-mark
-A PREROUTING -m conntrack --ctstate ESTABLISHED -j CONNMARK --restore-mark --mask 0xff0000
-A OUTPUT -m conntrack --ctstate NEW -m mark ! --mark 0/0xff0000 -j CONNMARK --save-mark --mask 0xff0000
COMMIT
*filter
:FORWARD DROP
-A FORWARD -i wg0 -j MARK --set-xmark 0x40000/0xff0000
-A FORWARD -m mark --mark 0x40000/0xff0000 -j ACCEPT
COMMIT
END"
        ));
        assert_outcomes(&read(&host), flows, ["fast"; 6]);
    }
}

#[test]
fn one_way_udp_meets_the_rules_for_new_packets() {
    for program in IPTABLES {
        let host = Host::new();
        // The shape of ufw's input chains.
        host.run(&format!(
            "{program}-restore -w <<END
*filter
:INPUT DROP
:not-local -
-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A INPUT -j not-local
-A INPUT -p udp --dport 51820 -j ACCEPT
-A INPUT -p udp --dport 53 -m limit --limit 3/min -j ACCEPT
-A INPUT -m limit --limit 3/min -j LOG
-A not-local -m addrtype --dst-type LOCAL -j RETURN
-A not-local -m limit --limit 3/min -j RETURN
-A not-local -j DROP
COMMIT
END"
        ));
        let to = |port| Flow {
            output: None,
            ..unanswered(forwarded(tuple(
                Udp,
                "203.0.113.9:1234",
                &format!("198.51.100.1:{port}"),
            )))
        };
        let flows = [to(51820), to(53), to(54), to(0)];
        assert_outcomes(
            &read(&host),
            flows,
            ["fast", "-m limit", "dropped", "-m limit"],
        );
    }
}

#[test]
fn a_connection_that_does_not_exist_is_judged_without_guesses() {
    let host = Host::new();
    let refuses = |rules: &str| {
        nft(&host, &[rules])
            .refuses_first(&outbound())
            .map(|it| it.position)
    };
    let stateful = "forward 0; policy drop; ct state established accept";
    assert_eq!(
        refuses(&format!("{stateful}; limit rate 1/second log")),
        Some(None)
    );
    assert_eq!(
        refuses(&format!("{stateful}; tcp flags syn drop")),
        Some(Some(2))
    );
    assert_eq!(
        refuses(&format!(
            "{stateful}; tcp flags syn limit rate 1/second accept"
        )),
        None
    );

    let rules = nft(
        &host,
        &["forward 0; ct mark 7 log; ip saddr 10.9.9.9 ct mark set 7"],
    );
    assert_eq!(outcome(rules.judge(&outbound())), "fast");
    assert_eq!(outcome(rules.judge_assumed(&outbound())), "log");
    let from_anywhere = forwarded(tuple(Tcp, "0.0.0.0:0", "192.0.2.7:443"));
    let rules = nft(
        &host,
        &["forward 0; ip saddr 0.0.0.0/8 drop; ip saddr 10.9.9.9 log"],
    );
    assert_outcomes(&rules, [from_anywhere], ["log"]);
}

#[test]
fn an_objection_names_the_rule_in_its_owners_words() {
    let host = Host::new();
    let objection = |script: &str| {
        host.run(&format!(
            "nft flush ruleset; iptables-legacy -w -F; {script}"
        ));
        read(&host).judge(&outbound()).unwrap_err().to_string()
    };
    for program in IPTABLES {
        let add = format!("{program} -w -A FORWARD");
        assert_eq!(
            objection(&format!(
                "{add}; {add} -m limit -m comment --comment 'a\tb' -j ACCEPT"
            )),
            format!(
                "`{program} -t filter -A FORWARD … -m limit …` (rule 2) (comment \"a\\tb\") \
                 keeps state, so it must see every packet"
            )
        );
        assert_eq!(
            objection(&format!("{add} -j REJECT")),
            format!("`{program} -t filter -A FORWARD …` (rule 1) refuses the flow's packets")
        );
    }
    let chain = |body| {
        format!(
            "nft 'table ip filter {{ chain FORWARD {{ type filter hook forward priority 0; {body}; }}; }}'"
        )
    };
    assert_eq!(
        objection(&chain("counter; log comment \"why\"")),
        "`log` in `nft` chain `ip filter FORWARD`, handle 3 (comment \"why\") acts on every packet"
    );
    assert_eq!(
        objection("iptables-nft -P FORWARD DROP"),
        "`iptables-nft -t filter -P FORWARD DROP` refuses the flow's packets"
    );
}

#[test]
fn undecided_branches_do_not_multiply_and_depth_is_limited() {
    let host = Host::new();
    let nested = |depth: u32| {
        host.run(&format!(
            "{{ echo '*filter'; seq -f ':c%g -' 0 {depth}; echo '-A FORWARD -j c1'
                for n in $(seq 2 {depth}); do
                    for group in 1 2 3; do echo \"-A c$((n - 1)) -m devgroup --src-group $group -g c$n\"; done
                done
                echo COMMIT; }} | iptables-legacy-restore -w"
        ));
        outcome(read(&host).judge(&outbound()))
    };
    assert_eq!([nested(64), nested(65)], ["fast", "-j"]);
}

#[test]
fn one_ban_among_thousands_is_found() {
    for program in IPTABLES {
        let host = Host::new();
        host.run(&format!(
            "{{ echo '*filter'; echo ':f2b -'; echo '-A FORWARD -p tcp -m multiport --dports 80,443 -j f2b'
                for n in $(seq 0 19); do seq -f \"-A f2b -s 10.1.$n.%g -j REJECT\" 3 252; done
                echo '-A f2b -s 10.1.9.0/24 -j LOG'
                echo COMMIT; }} | {program}-restore -w"
        ));
        let rules = read(&host);
        let from = |client: &str| forwarded(tuple(Tcp, client, "192.0.2.7:443"));
        let flows = [from("10.1.0.2:1"), from("10.1.9.2:1"), from("10.1.9.3:1")];
        assert_outcomes(&rules, flows, ["fast", "-j LOG", "dropped"]);
        let ban = rules.judge(&flows[2]).unwrap_err();
        assert_eq!(ban.rule().unwrap().position, Some(9 * 250 + 1));
    }
}
