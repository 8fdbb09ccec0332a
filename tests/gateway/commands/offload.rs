//! What `flows`, `explain`, `show`, `top` and `doctor` say of flow offload, beside real traffic.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tightwire_tests::doctor::Doctor;
use tightwire_tests::firewall::{self, ask, assert_nothing_arrives, chain, load, moved_by};
use tightwire_tests::network::{Family, LAN, WAN};
use tightwire_tests::rig::{Network, Setup, shell, wait_for_status};
use tightwire_tests::traffic::Pipe;
use tightwire_tests::{Gateway, Packets, binary, wait_for, wait_until};

/// The round trips of one call of [`ask`].
const ROUND_TRIPS: u64 = 21;
/// Many times as long as a busy flow takes to be offloaded.
const OFFLOAD_TIME: Duration = Duration::from_millis(300);
const LIMIT: &str = "limit rate over 100000/second";

const FAST: &str = "path:     fast once offloaded, if the firewall accepts the flow";
const SLOW: &str = "path:     kernel, because the firewall must see each packet of its flow";
const SLOW_OUTSIDE: &str = "kernel, because the firewall must see each packet of the peer's outer";
const DEAD: &str = "result:   dropped";

fn forward(rules: &str) -> String {
    chain("inet", "between", "filter hook forward", rules)
}

fn masquerade() -> String {
    chain(
        "inet",
        "nat",
        "nat hook postrouting",
        &format!("oifname {LAN} masquerade"),
    )
}

fn talk(gateway: &Gateway, pipe: &Pipe) -> Packets {
    moved_by(gateway, ROUND_TRIPS, || {
        _ = ask(pipe, pipe.sink.local_addr().unwrap())
    })
}

fn talk_until_fast(gateway: &Gateway, pipe: &Pipe) {
    wait_until("both directions to be fast", || {
        talk(gateway, pipe).kernel.total() == 0
    });
}

/// No packet from the far side is fast, however long the flow lasts.
#[track_caller]
fn assert_stays_slow(gateway: &Gateway, pipe: &Pipe) {
    let start = Instant::now();
    while start.elapsed() < OFFLOAD_TIME {
        talk(gateway, pipe);
    }
    assert_eq!(talk(gateway, pipe).fast.decrypted, 0);
}

/// The arguments of `explain` for the pipe's packets, without their source port.
fn question(pipe: &Pipe) -> String {
    let (from, to) = (
        pipe.source.local_addr().unwrap(),
        pipe.sink.local_addr().unwrap(),
    );
    format!("{} {} --port {}", from.ip(), to.ip(), to.port())
}

fn exact_question(pipe: &Pipe) -> String {
    let port = pipe.source.local_addr().unwrap().port();
    format!("{} --source-port {port}", question(pipe))
}

/// Waits until `explain` says all of `parts`, since it learns of a first rule only in a moment.
#[track_caller]
fn assert_explains(network: &Network, arguments: &str, parts: &[&str]) -> String {
    let told = || network.command("explain", arguments).success().unwrap();
    let complete = || Ok(Some(told()).filter(|text| parts.iter().all(|it| text.contains(it))));
    let text = wait_for("an explanation", complete);
    let text = text.unwrap_or_else(|_| panic!("not all of {parts:#?} in\n{}", told()));
    println!("{text}");
    text
}

fn flows(network: &Network) -> Vec<Value> {
    serde_json::from_str(&network.command("flows", "--json").success().unwrap()).unwrap()
}

#[test]
fn flows_lists_a_connection_with_its_translation_and_its_traffic() {
    let (network, gateway) = Setup::FAST.connect();
    let pipe = network.inbound(Family::V4);
    talk_until_fast(&gateway, &pipe);
    assert_eq!(flows(&network).len(), 0);
    assert!(!gateway.status().unwrap().offload.active);

    load(&network, &masquerade());
    wait_for_status(&gateway, "offload", |it| it.offload.active);
    let pipe = network.inbound(Family::V4);
    let (client, server) = (
        pipe.source.local_addr().unwrap(),
        pipe.sink.local_addr().unwrap(),
    );
    let masqueraded = ask(&pipe, server);
    assert_ne!(masqueraded.ip(), client.ip());
    talk_until_fast(&gateway, &pipe);
    let inner = || {
        flows(&network)
            .into_iter()
            .find(|it| it["outer"] == false)
            .unwrap()
    };
    let before = inner();
    assert_eq!(talk(&gateway, &pipe).kernel.total(), 0);
    let since =
        |direction: &str, field: &str, more: u64| before[direction][field].as_u64().unwrap() + more;
    let name = network.ours.name.as_str();
    let expected = json!({
        "tunnel": name, "protocol": "udp", "outer": false,
        "original": {
            "source": client, "destination": server, "translated_source": masqueraded, "translated_destination": server,
            "input": name, "output": LAN, "fast": true, "reason": null,
            "packets": since("original", "packets", ROUND_TRIPS),
            "bytes": since("original", "bytes", ROUND_TRIPS * (28 + "question".len() as u64)),
        },
        "reply": {
            "source": server, "destination": masqueraded, "translated_source": server, "translated_destination": client,
            "input": LAN, "output": name, "fast": true, "reason": null,
            "packets": since("reply", "packets", ROUND_TRIPS),
            "bytes": since("reply", "bytes", ROUND_TRIPS * (28 + "answer".len() as u64)),
        },
    });
    assert_eq!(inner(), expected);

    let text = network.command("flows", "").success().unwrap();
    println!("{text}");
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    for part in [
        format!("{name} udp {client} {server} {name} {LAN} "),
        format!("fast from {masqueraded} reply {server} {masqueraded} {LAN} {name} "),
        format!("{name} outer "),
        format!(" - {WAN} "),
    ] {
        assert!(words.contains(&part), "{part}\n{text}");
    }
    wait_for_status(&gateway, "both flows to be counted", |it| {
        it.offload.flows == 2
    });

    // Only its conntrack entry shows where a reply goes.
    let reply = format!(
        "{} {} --source-port {} --port {}",
        server.ip(),
        masqueraded.ip(),
        server.port(),
        masqueraded.port()
    );
    assert_explains(
        &network,
        &reply,
        &[&format!("becomes {server} to {client}"), FAST],
    );
}

#[test]
fn explain_tells_fast_flows_from_slow_and_dead_ones() {
    let (network, gateway) = Setup::FAST.connect();
    let established = "ct state established accept";
    let input = |rules: &str| chain("inet", "arriving", "filter hook input", rules);
    let marked = format!("ct mark 7 {LIMIT} drop; ct state new ct mark set 7");
    let cases = [
        (
            forward(&format!("{established}; log")),
            FAST,
            "one way:  `log",
        ),
        (
            forward(&format!("tcp dport 1 {LIMIT} drop")) + &masquerade(),
            FAST,
            "NAT keeps its",
        ),
        (
            forward(&format!("{LIMIT} drop; {established}")),
            SLOW,
            "rule:     limit rate over",
        ),
        (forward(&marked), SLOW, "rule:     ct mark 0x00000007 limit"),
        (
            forward(&format!("ct status snat {LIMIT} drop")) + &masquerade(),
            SLOW,
            "rule:     ct status",
        ),
        (
            input(&format!("udp dport 51820 {LIMIT} drop")),
            SLOW_OUTSIDE,
            "rule:     udp dport 51820",
        ),
        (
            forward(&format!("policy drop; {established}")),
            DEAD,
            "the policy of",
        ),
        (
            forward(&format!("{established}; udp dport != 1 log drop")),
            DEAD,
            "rule:     udp dport != 1",
        ),
    ];
    for (index, (rules, path, words)) in cases.iter().enumerate() {
        load(&network, rules);
        let pipe = network.inbound(Family::BOTH[index % 2]);
        assert_explains(&network, &question(&pipe), &[path, words]);
        match *path {
            FAST => talk_until_fast(&gateway, &pipe),
            DEAD => assert_nothing_arrives(&pipe),
            _ => assert_stays_slow(&gateway, &pipe),
        }
        assert_explains(&network, &exact_question(&pipe), &[path]);
    }
}

#[test]
fn explain_judges_both_directions_and_the_protocol() {
    let (network, gateway) = Setup::FAST.connect();
    load(
        &network,
        &forward(&format!("ct direction reply {LIMIT} drop")),
    );
    let pipe = network.inbound(Family::V4);
    let asked = question(&pipe);
    assert_explains(&network, &asked, &[FAST, "replies:  `limit"]);
    wait_until("one direction to be fast", || {
        talk(&gateway, &pipe).kernel.decrypted == 0
    });
    assert_eq!(talk(&gateway, &pipe).fast.encrypted, 0);
    let flow = flows(&network)
        .into_iter()
        .find(|it| it["outer"] == false)
        .unwrap();
    assert_eq!(
        (&flow["reply"]["fast"], &flow["reply"]["reason"]),
        (&json!(false), &json!("rule"))
    );

    assert_explains(&network, &format!("{asked} --protocol tcp"), &[SLOW]);
    assert_explains(
        &network,
        &format!("{asked} --protocol icmp"),
        &["only TCP and UDP"],
    );
    load(
        &network,
        &chain(
            "inet",
            "leaving",
            "filter hook output",
            &format!("{LIMIT} drop"),
        ),
    );
    assert_explains(
        &network,
        &question(&network.outbound(Family::V4)),
        &[SLOW_OUTSIDE],
    );
}

#[test]
fn explain_quotes_a_rule_as_its_own_program_prints_it() {
    let (network, _gateway) = Setup::FAST.connect();
    let asked = Family::BOTH.map(|family| question(&network.inbound(family)));
    let rule = "-A FORWARD -p udp -m length --length 2000:3000 -j DROP";
    for (program, asked) in [("iptables-nft", &asked[0]), ("ip6tables-legacy", &asked[1])] {
        firewall::run(
            &network,
            &format!("{program} -A FORWARD -p tcp -j ACCEPT; {program} {rule}"),
        );
        let quoted = format!("rule:     {program} -t filter {rule}\n");
        assert_explains(&network, asked, &[&quoted, "(rule 2)", SLOW]);
    }

    // Without the program, or among another namespace's rules, the gateway's own words must do.
    let other_rules = "iptables-nft -A FORWARD -j ACCEPT; iptables-nft -A FORWARD -j ACCEPT";
    shell(&network.far.host(Family::V4).namespace, other_rules);
    let command = format!(
        "{} explain {} {}",
        binary().display(),
        network.ours.name,
        asked[0]
    );
    for told in [
        firewall::run(&network, &format!("PATH=/nowhere {command}")),
        shell(&network.far.host(Family::V4).namespace, &command),
    ] {
        assert!(told.contains("-m length") && told.contains(SLOW), "{told}");
        assert!(!told.contains("rule:"), "{told}");
    }
}

#[test]
fn show_top_and_doctor_name_the_rule_that_keeps_traffic_slow() {
    let doctor = Doctor::new(Setup::ON_VETH);
    let network = &doctor.network;
    let rule = format!("{LIMIT} drop comment \"a\x1b[2J\"");
    load(network, &forward(&format!("counter\n{rule}")));
    let (gateway, pipe) = (network.start(), network.inbound(Family::V4));
    network.establish();
    let status = wait_for("the rule to cost packets", || {
        (0..10).for_each(|_| _ = ask(&pipe, pipe.sink.local_addr().unwrap()));
        let status = gateway.status()?;
        Ok(status
            .offload
            .rules
            .iter()
            .any(|it| it.packets >= 1000)
            .then_some(status))
    });
    let offload = status.unwrap().offload;
    assert!(offload.kernel_packets["rule"] >= offload.rules[0].packets);

    let report = doctor.report();
    report.assert_only_helps("have taken the kernel path");
    let help = report.cures("note", "have taken the kernel path", "help");
    assert!(
        help[0].starts_with(&format!("the rule is `{LIMIT}")),
        "{help:?}"
    );
    report.assert_lacks("bypass");
    let [show, top] = [("show", ""), ("top", "--once")]
        .map(|(verb, flags)| network.command(verb, flags).success().unwrap());
    assert!(show.contains("fast share: 0.0% of packets"), "{show}");
    for text in [show, top, report.text] {
        println!("{text}");
        assert!(text.contains("`nft` chain `inet test between`"));
        assert!(text.contains(r"a\u{1b}[2J") && !text.contains('\x1b'));
    }

    load(network, &forward("counter"));
    talk_until_fast(&gateway, &pipe);
    wait_for_status(&gateway, "the rule to go", |it| it.offload.rules.is_empty());
    doctor.report().assert_lacks("have taken the kernel path");
}
