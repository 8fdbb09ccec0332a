//! Which rules let the lanes merge UDP for the TUN device.

use super::*;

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
        ("ip ttl set 9", false),
    ] {
        host.run(&format!(
            "nft 'flush ruleset
                  table inet t {{ chain c {{ {rule}; }}
                                  chain f {{ type filter hook forward priority 0; jump c; }}
                  }}'"
        ));
        assert_eq!(read(&host).allows_udp_gro(), allows, "{rule}");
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
            assert_eq!(read(&host).allows_udp_gro(), allows, "{iptables} {rule}");
        }
    }
}

#[test]
fn a_queue_rules_out_merging() {
    let host = Host::new();
    host.run("iptables-legacy -w -A FORWARD -p udp -j QUEUE");
    assert!(!read(&host).allows_udp_gro());
}
