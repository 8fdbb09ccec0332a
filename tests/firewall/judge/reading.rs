//! When the reader reports a change, and what it leaves alone.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use tightwire_host::firewall::RuleEvents;
use tightwire_packet::Transport::Tcp;

use tightwire_tests::firewall::survey::slow_reload;

use super::*;

fn flow() -> Flow<'static> {
    forwarded(tuple(Tcp, "10.1.0.2:40000", "192.0.2.7:443"))
}

#[test]
fn each_change_of_rules_is_reported_and_traffic_is_not() {
    let host = Host::new();
    let follow = || {
        let (mut reader, events) = (RuleReader::new(), RuleEvents::subscribe()?);
        assert!(reader.has_changed()?);
        for (script, is_change) in [
            ("nft 'table ip t { set s { type ipv4_addr; }; }'", true),
            ("nft 'add element ip t s { 10.0.0.1 }'", true),
            (
                "iptables-legacy -w -A OUTPUT -m limit -m quota --quota 900 -d 127.0.0.1",
                true,
            ),
            ("ping -c1 127.0.0.1", false),
            (
                "iptables-legacy -w -R OUTPUT 1 -m limit -m quota --quota 900 -d 127.0.0.2",
                true,
            ),
            ("ip6tables-legacy -w -P INPUT DROP", true),
            (
                "iptables-legacy -w -t nat -A POSTROUTING -o a -j MASQUERADE",
                true,
            ),
            (
                "iptables-legacy -w -t nat -A POSTROUTING -o b -j MASQUERADE",
                false,
            ),
        ] {
            reader.read()?;
            assert!(!reader.has_changed()? && !events.take());
            host.run(script);
            let reported = [reader.has_changed()?, reader.has_changed()?];
            assert_eq!(reported, [is_change; 2], "{script}");
            assert_eq!(events.take(), script.starts_with("nft"), "{script}");
        }
        Ok(())
    };
    host.namespace.enter(follow).unwrap();
}

#[test]
fn reading_creates_no_legacy_table() {
    let host = Host::new();
    assert_eq!(read(&host).judge(&flow()), Ok(()));
    let names = "cat /proc/net/ip_tables_names /proc/net/ip6_tables_names 2>&- || true";
    assert_eq!(host.run(names), "");
}

#[test]
fn a_snapshot_never_mixes_two_rule_sets() {
    let host = Host::new();
    // Each version drops the flow, but one's base chain with the other's set would not.
    let version = |address: &str, test: &str| {
        slow_reload(&format!(
            "table ip t {{ set s {{ type ipv4_addr; elements = {{ {address} }}; }}
                 chain c {{ type filter hook forward priority 0; ip {test} @s drop; }}; }}"
        ))
    };
    let (one, other) = (version("10.1.0.2", "saddr"), version("192.0.2.7", "daddr"));
    host.run(&one);
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let read_on = || {
            let mut reader = RuleReader::new();
            while !is_done.load(Relaxed) {
                match reader.read() {
                    Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                    rules => assert_eq!(outcome(rules?.judge(&flow())), "dropped"),
                }
            }
            Ok(())
        };
        let namespace = &host.namespace;
        scope.spawn(move || namespace.enter(read_on).unwrap());
        let script = format!("for _ in $(seq 15); do {other}; {one}; done");
        let finished = host.namespace.run("sh", ["-ec", &script]);
        is_done.store(true, Relaxed);
        finished.unwrap().success().unwrap();
    });
}
