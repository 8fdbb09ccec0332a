//! Which rules let the kernel path merge UDP.

use tightwire_host::firewall::DeviceRules;
use tightwire_ruleset::MergedUdp;

use super::*;

fn allows_decrypted(host: &Host) -> bool {
    read(host).judge_merged(MergedUdp::Decrypted).is_ok()
}

/// Whether port 51820 may send by GSO, and whether it may receive by GRO.
fn allows_outer(host: &Host) -> [bool; 2] {
    let rules = read(host);
    [MergedUdp::SentFrom(51820), MergedUdp::ArrivingAt(51820)]
        .map(|datagrams| rules.judge_merged(datagrams).is_ok())
}

#[test]
fn nftables_rules_allow_merging_unless_they_could_tell() {
    let host = Host::new();
    for (rule, allows) in [
        ("ct state established,related accept", true),
        (
            "iifname wg0 ip saddr 10.0.0.0/8 udp dport { 53, 443 } drop",
            true,
        ),
        (
            "ip6 daddr 2001:db8::/32 ip6 hoplimit 255 counter accept",
            true,
        ),
        ("ip dscp cs1 meta mark set 7", true),
        ("tcp flags syn limit rate 5/second log", true),
        ("ip protocol icmp limit rate 5/second accept", true),
        ("limit rate 5/second tcp dport 22 accept", false),
        ("udp dport 53 limit rate 5/second accept", false),
        ("meta l4proto != tcp quota 1 mbytes", false),
        ("meta length > 500 drop", false),
        ("ip length > 500 drop", false),
        ("ip6 length > 500 drop", false),
        ("ip id 7 drop", false),
        ("udp length > 500 drop", false),
        ("@th,64,8 1 drop", false),
        ("meta mark set jhash ip id mod 2", false),
        ("ct packets > 9 drop", false),
        ("numgen random mod 2 0 drop", false),
        ("log", false),
        ("udp dport 53 log drop", false),
        ("iifname wg0 oifname lan0 ct state related log", false),
        ("ip ttl set 9", false),
    ] {
        host.run(&format!(
            "nft 'flush ruleset
                  table inet t {{ chain c {{ {rule}; }}
                                  chain f {{ type filter hook forward priority 0; jump c; }}
                  }}'"
        ));
        assert_eq!(allows_decrypted(&host), allows, "{rule}");
    }
}

#[test]
fn iptables_rules_allow_merging_unless_they_could_tell() {
    for iptables in IPTABLES {
        let host = Host::new();
        for (rule, allows) in [
            ("-m conntrack --ctstate ESTABLISHED -j ACCEPT", true),
            ("-i wg0 -s 10.0.0.0/8 -p udp --dport 53 -j REJECT", true),
            ("-p tcp --syn -m limit -j LOG", true),
            ("! -p tcp -m limit -j ACCEPT", false),
            ("-p udp -m length --length 500: -j DROP", false),
            ("-m string --algo bm --string x -j DROP", false),
        ] {
            host.run(&format!(
                "{iptables} -w -F; {iptables} -w -A FORWARD {rule}"
            ));
            assert_eq!(allows_decrypted(&host), allows, "{iptables} {rule}");
        }
    }
}

#[test]
fn a_queue_rules_out_merging() {
    let host = Host::new();
    host.run("iptables-legacy -w -A FORWARD -p udp -j QUEUE");
    assert!(!allows_decrypted(&host));
}

#[test]
fn only_rules_that_outer_packets_can_reach_keep_them_apart() {
    const BOTH: [bool; 2] = [true, true];
    const NO_GSO: [bool; 2] = [false, true];
    const NO_GRO: [bool; 2] = [true, false];
    let host = Host::new();
    for (hook, rules, allows) in [
        ("output", "meta length 1000-1200 drop", NO_GSO),
        ("output", "oifname wan0 udp sport 51820 log", NO_GSO),
        ("output", "meta mark 51820 quota over 9 mbytes drop", NO_GSO),
        ("output", "udp sport 53 udp length > 512 drop", BOTH),
        ("postrouting", "@th,64,8 4 drop", [false; 2]),
        ("prerouting", "ip6 length 156 drop", NO_GRO),
        (
            "input",
            "udp dport 51820 limit rate over 9/second drop",
            NO_GRO,
        ),
        ("input", "ct state new add @seen { ip saddr }", NO_GRO),
        ("input", "ct direction reply ip id 0 drop", NO_GRO),
        ("input", "ip saddr 192.0.2.1 ip length > 99 drop", NO_GRO),
        ("input", "udp dport 53 limit rate over 9/second drop", BOTH),
        ("input", "udp dport 51820 accept; log", BOTH),
        ("input", "ct state invalid limit rate 3/minute log", BOTH),
        ("input", "ct state established accept; log; drop", BOTH),
        (
            "input",
            "ct state established accept; limit rate 9/second accept; drop",
            NO_GRO,
        ),
        ("input", "ip saddr @banned drop", BOTH),
        ("input", "ip length . ip saddr @sized drop", NO_GRO),
        (
            "input",
            "ip ttl < 9 ip dscp cs1 meta hour 01:00-02:00 drop",
            BOTH,
        ),
        ("input", "ether saddr 02:00:00:00:00:01 drop", BOTH),
        ("input", "@ll,128,16 > 500 drop", NO_GRO),
        ("forward", "udp dport 51820 meta length > 500 drop", NO_GRO),
        ("forward", "udp dport 5001 meta length > 500 drop", BOTH),
    ] {
        host.run(&format!(
            "nft 'flush ruleset
                  table inet t {{ set seen {{ type ipv4_addr; flags dynamic, timeout; }}
                                  set banned {{ type ipv4_addr; flags timeout; }}
                                  set sized {{ typeof ip length . ip saddr; flags timeout; }}
                                  chain c {{ type filter hook {hook} priority 0; {rules}; }}
                  }}'"
        ));
        assert_eq!(allows_outer(&host), allows, "{hook}: {rules}");
    }
    host.run("nft flush ruleset; ipset create banned hash:ip counters");
    for iptables in IPTABLES {
        for (rule, allows) in [
            ("OUTPUT -p udp -m length --length 1000:1200 -j DROP", NO_GSO),
            ("INPUT -p udp --dport 51820 -m recent --set", NO_GRO),
            ("INPUT -m set --match-set banned src -j DROP", BOTH),
            (
                "INPUT -m set --match-set banned src --packets-gt 9 -j DROP",
                NO_GRO,
            ),
            ("INPUT -p udp -m u32 --u32 28=0x01000000 -j DROP", NO_GRO),
            (
                "INPUT -m time --weekdays Sun -m dscp --dscp 8 -j DROP",
                BOTH,
            ),
        ] {
            host.run(&format!("{iptables} -w -A {rule}"));
            assert_eq!(allows_outer(&host), allows, "{iptables} {rule}");
            host.run(&format!("{iptables} -w -F"));
        }
    }
}

#[test]
fn chains_and_filters_on_a_device_are_found_but_not_shapers_or_bpf() {
    let host = Host::new();
    let mut rules = host.namespace.enter(|| Ok(DeviceRules::open()?)).unwrap();
    for (script, expected) in [
        ("iptables-nft -A INPUT -j DROP", None),
        ("tc qdisc add dev wan0 root handle 1: htb", None),
        ("tc qdisc add dev wan0 clsact", None),
        (
            "tc filter add dev wan0 egress bpf bytecode '1,6 0 0 0'",
            None,
        ),
        (
            "tc filter add dev wan0 egress prio 60000 u32 match u32 0 0",
            Some("a tc filter on wan0"),
        ),
        ("tc qdisc del dev wan0 clsact", None),
        (
            "tc filter add dev wan0 parent 1: u32 match u32 0 0",
            Some("a tc filter on wan0"),
        ),
        ("tc qdisc del dev wan0 root", None),
        (
            "nft 'table bridge t { chain c { type filter hook forward priority 0; drop; }; }'",
            Some("bridge t c"),
        ),
        ("nft delete table bridge t", None),
        (
            "nft 'table netdev t { chain c { type filter hook ingress device wan0 priority 0; drop; }; }'",
            Some("netdev t c"),
        ),
    ] {
        host.run(script);
        let found = host.namespace.enter(|| Ok(rules.find()?)).unwrap();
        assert_eq!(found.is_some(), expected.is_some(), "{script}: {found:?}");
        for (hook, expected) in found.iter().zip(expected) {
            assert!(hook.what.contains(expected), "{hook:?}");
        }
    }
}
