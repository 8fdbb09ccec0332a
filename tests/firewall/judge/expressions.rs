//! Each expression that is decoded, in each back end and family, for TCP and for UDP.
//!
//! The flow goes from a client's port 40000 to `$public` port 8443, which DNAT makes `$server` port
//! 443. It is judged in the forward hook, and Linux must agree with each true and each false.

use std::fmt::Write;
use std::net::SocketAddr;

use tightwire_packet::Transport::{self, Tcp, Udp};
use tightwire_packet::Tuple;
use tightwire_ruleset::{Conntrack, Device, Flow};

use self::Class::*;
use super::router::Router;
use super::*;

#[derive(Clone, Copy)]
enum Class {
    True,
    False,
    /// Constant for the flow, but not evaluated.
    Unknown,
    /// A test that differs between packets, and the name that it is blamed by.
    Stateless(&'static str),
    /// Must see each packet, whatever follows it.
    Stateful(&'static str),
    /// The same, and the packets could then reach any rule, such as one that reads `ct bytes`.
    Opaque(&'static str),
}

/// A rule without its verdict. It may begin with the family or the protocol that it is for, and
/// have whole rules before it, each ending in a semicolon.
type Case = (&'static str, Class);

const NFT_OBJECTS: &str = r#"
    set servers { type $addr; elements = { $server, $public }; }
    set networks { type $addr; flags interval; elements = { $net }; }
    set empty { type $addr; }
    set counted { type $addr; counter; elements = { $server }; }
    set services { type $addr . inet_proto . inet_service; elements = { $server . $proto . 443 }; }
    set blocks { type $addr . inet_service; flags interval; elements = { $net . 400-500, $public . 1-9 }; }
    set lengths { typeof meta length; elements = { $(seq -s, 1025) }; }
    set many { type inet_service; elements = { $(seq -s, 1025) }; }
    set every { type inet_service; elements = { 80, * }; }
    set timed { type $addr; flags timeout; }
    set seen { type $addr; flags dynamic; }
    set knocked { type $addr; }
    set metered { type $addr; limit rate 1/second; }
    map marks { type inet_service : mark; elements = { 443 : 7, 80 : 8 }; }
    map others { type inet_service : mark; elements = { 80 : 8, * : 9 }; }
    counter total {}
    quota ration { until 1 mbytes; }
    limit rate_limit { rate 1/second; }
    ct timeout brief { protocol udp; policy = { replied: 5 }; }
    ct helper ftp { type "ftp" protocol tcp; }
    chain nothing {}
    chain marks_7 { meta mark set 7; }
"#;

#[rustfmt::skip]
const NFT: &[Case] = &[
    ("counter", True),
    ("counter name total", True),
    ("counter name $l4 dport map { 80 : total }", False),
    ("$ip daddr $server", True),
    ("$ip daddr $public", False),
    ("$ip daddr != $net", False),
    ("$ip saddr $clients $ip daddr $net", True),
    ("$ip daddr $server-$public", True),
    ("$ip daddr > $server", False),
    ("$l4 sport 40000 $l4 dport 443", True),
    ("$l4 dport != 443", False),
    ("$l4 dport < 443", False),
    ("$l4 dport <= 443", True),
    ("$l4 dport >= 444", False),
    ("$l4 dport != 400-443", False),
    ("th dport { 80, 443 }", True),
    ("th dport != { 80, 443 }", False),
    ("th dport { 1-442, 444-500 }", False),
    ("th dport { 1-100, 443-65535 }", True),
    ("meta l4proto $proto", True),
    ("meta l4proto { icmp, ipv6-icmp } limit rate 1/second", False),
    ("meta protocol $ip", True),
    ("4: ip protocol $proto ip version 4 ip hdrlength 5", True),
    ("6: ip6 nexthdr $proto ip6 version 6", True),
    ("iifname wg0 oifname up0", True),
    ("iifname \"wg*\"", True),
    ("iifname wg", False),
    ("oifname { wg0, lo }", False),
    ("iif wg0 oif != lo", True),
    ("oif { lo, wg0 }", False),
    ("meta pkttype host", True),
    ("meta pkttype { broadcast, multicast }", False),
    // Sets and maps.
    ("$ip daddr @servers", True),
    ("$ip saddr @servers", False),
    ("$ip daddr @networks", True),
    ("$ip saddr @networks", False),
    ("$ip daddr @empty", False),
    ("$ip daddr @counted", True),
    ("$ip daddr . meta l4proto . th dport @services", True),
    ("$ip daddr . meta l4proto . th sport @services", False),
    ("$ip daddr . th dport @blocks", True),
    ("$ip daddr . th sport @blocks", False),
    ("iifname . oifname { wg0 . up0, lo . lo }", True),
    ("th dport @every", True),
    ("th dport != @every", Unknown),
    ("th dport @many", Unknown),
    ("@ih,800,8 >= 0", Stateless("@ih")),
    ("meta length @lengths", Stateless("@lengths")),
    ("$ip daddr @timed", Stateless("@timed")),
    ("$ip daddr @knocked", Stateless("@knocked")),
    ("$ip daddr @seen", Stateful("@seen")),
    ("$ip daddr @metered", Stateful("@metered")),
    ("th dport { 443 limit rate 1/second, 80 }", Stateful("th dport")),
    ("update @seen { $ip saddr }", Stateful("add or update @set")),
    ("meta mark set th dport map @marks meta mark 7", True),
    ("meta mark set th sport map @marks", False),
    ("meta mark set th dport map @others meta mark 9", True),
    ("th dport vmap { 443 : jump marks_7, 80 : drop }; meta mark 7", True),
    ("th dport vmap { 1-442 : drop, 443-500 : continue } meta mark set 7; meta mark 7", True),
    ("th dport vmap { 80 : drop, 81 : jump marks_7 }; meta mark 7", False),
    ("meta iifgroup vmap { 0 : jump nothing, 1 : jump marks_7 }; meta mark 7", Unknown),
    // Marks.
    ("meta mark 0", True),
    ("meta mark set 0x1234 meta mark & 0xff00 == 0x1200", True),
    ("meta mark set 0x100 meta mark > 0xff", True),
    ("meta mark set 0x100 meta mark { 1-0xff, 0x101-0x200 }", False),
    ("meta mark set 6 meta mark set meta mark ^ 3 meta mark 5", True),
    ("ct mark set 0x180 meta mark set ct mark << 1 meta mark 0x300", True),
    ("meta mark set 0x300 ct mark set meta mark >> 4 ct mark 0x30", True),
    ("meta mark set jhash $ip saddr . th sport mod 2 meta mark 1", Unknown),
    ("ct mark set symhash mod 2", True),
    // Conntrack.
    ("ct state established,related", True),
    ("ct state { new, invalid, untracked }", False),
    ("ct status dnat", True),
    ("ct status snat", False),
    ("ct status seen-reply ct status confirmed", True),
    ("tcp: ct status assured", True),
    ("udp: ct status assured", Stateless("ct status")),
    ("ct direction original", True),
    ("ct direction reply", False),
    ("ct original $ip daddr $public ct reply $ip saddr $server", True),
    ("ct original $ip saddr $clients ct reply $ip daddr $clients", True),
    ("ct original $ip daddr $server", False),
    ("meta l4proto $proto ct original proto-dst 8443 ct reply proto-src 443", True),
    ("ct l3proto ipv$version ct protocol $proto", True),
    ("ct helper \"ftp\"", False),
    ("ct id 5", Unknown),
    ("ct bytes > 100", Stateless("ct bytes, both ways")),
    ("ct original packets > 100", Stateless("ct packets, both ways")),
    ("ct avgpkt > 100", Stateless("ct avgpkt, both ways")),
    ("ct expiration > 5s", Stateless("ct expiration")),
    ("ct label 3", Stateless("ct label")),
    ("ct zone 3", Stateless("ct zone")),
    ("ct count over 5", Stateful("ct count")),
    ("ct label set 3", Stateful("ct label set")),
    ("ct timeout set \"brief\"", Stateful("ct timeout set")),
    ("ct helper set \"ftp\"", Stateful("ct helper set")),
    // Constant, but not evaluated.
    ("fib daddr type local", Unknown),
    ("fib saddr . iif type unicast", Unknown),
    ("meta iiftype ether", Unknown),
    ("meta oifgroup 3", Unknown),
    ("meta skuid 0", Unknown),
    ("meta ipsec exists", Unknown),
    ("rt $ip nexthop $server", Unknown),
    // What the fast path never carries.
    ("tcp: tcp flags syn", False),
    ("tcp: tcp flags & (fin|syn|rst|ack) != syn", True),
    ("tcp: tcp flags & (fin|ack) == fin", False),
    ("tcp: tcp flags & (fin|rst) == fin|rst", False),
    ("tcp: tcp flags & (ack|rst) != 0", True),
    ("tcp: tcp flags { syn, fin, 0, fin|psh|urg }", False),
    ("tcp: tcp flags syn tcp option maxseg size set rt mtu", False),
    ("tcp: tcp flags rst", Stateless("tcp flags")),
    ("tcp: tcp flags & (fin|syn|rst|ack) == ack", Stateless("tcp flags")),
    ("tcp: tcp option timestamp exists", Stateless("tcp option")),
    ("tcp: tcp option maxseg size set 1000", Stateful("tcp option")),
    ("udp: tcp flags rst", False),
    ("udp: tcp option maxseg size set 1000", False),
    ("4: ip frag-off & 0x3fff != 0", False),
    ("4: ip frag-off & 0x4000 != 0", Stateless("ip frag-off")),
    ("4: ip option lsrr exists", False),
    ("4: ip ttl 0", False),
    ("4: ip ttl < 5", Stateless("ip ttl")),
    ("6: exthdr frag missing", True),
    ("6: rt type 0", False),
    ("6: ip6 hoplimit 255", False),
    ("6: ip6 hoplimit 64", Stateless("ip6 hoplimit")),
    // Per packet.
    ("meta length > 100", Stateless("meta length")),
    ("meta hour \"08:00\"-\"09:00\"", Stateless("meta hour")),
    ("meta day Monday", Stateless("meta day")),
    ("meta time > \"2020-01-01 00:00:00\"", Stateless("meta time")),
    ("meta cpu 0", Stateless("meta cpu")),
    ("meta random > 5", Stateless("meta random")),
    ("meta priority 1:1", Stateless("meta priority")),
    ("4: ip dscp cs1", Stateless("ip dscp")),
    ("6: ip6 dscp cs1", Stateless("ip6 dscp")),
    ("udp: udp length 100", Stateless("udp length")),
    ("@th,800,32 5", Stateless("@th")),
    ("@ih,0,8 5", Stateless("@ih")),
    ("ether saddr 02:00:00:00:00:01", Stateless("ether")),
    ("meta mark set meta length", Stateful("meta mark set")),
    ("limit rate 1/second", Stateful("limit")),
    ("limit name rate_limit", Stateful("limit name")),
    ("quota 1 mbytes", Stateful("quota")),
    ("quota name ration", Stateful("quota name")),
    ("numgen inc mod 2 0", Stateful("numgen")),
    ("log", Stateful("log")),
    ("meta priority set 1:1", Stateful("meta priority set")),
    ("meta nftrace set 1", Stateful("meta nftrace set")),
    ("4: ip dscp set cs1", Opaque("ip dscp")),
    ("6: ip6 hoplimit set 5", Opaque("ip6 hoplimit")),
    ("4: osf name \"Linux\"", Opaque("osf")),
];

#[rustfmt::skip]
const XT: &[Case] = &[
    ("", True),
    ("-m comment --comment hello", True),
    ("-d $server", True),
    ("-d $public", False),
    ("! -d $net", False),
    ("-s $clients -d $net", True),
    ("! -s $net", True),
    ("-i wg0 -o up0", True),
    ("-i wg+", True),
    ("-i wg", False),
    ("! -o up+", False),
    ("-p $l4", True),
    ("! -p $l4", False),
    ("-p sctp --dport 443", False),
    ("4: -p icmp --icmp-type 8", False),
    ("6: -p icmpv6 --icmpv6-type 128", False),
    ("-p $l4 --sport 40000 --dport 400:443", True),
    ("-p $l4 ! --dport 443", False),
    ("-p $l4 ! --sport 1:1023", True),
    ("-p $l4 -m multiport --dports 22,400:500,600", True),
    ("-p $l4 -m multiport --dports 22,444:500,40000", False),
    ("-p $l4 -m multiport --sports 22,40000", True),
    ("-p $l4 -m multiport ! --ports 22,443", False),
    ("-m iprange --dst-range $server-$public", True),
    ("-m iprange --src-range $server-$public", False),
    ("-m iprange ! --dst-range $server-$public", False),
    ("-m pkttype --pkt-type unicast", True),
    ("-m pkttype --pkt-type broadcast", False),
    ("-m addrtype --dst-type MULTICAST", False),
    ("-m addrtype ! --dst-type MULTICAST", True),
    // Marks.
    ("-m mark --mark 0", True),
    ("-j MARK --set-mark 0x1234; -m mark --mark 0x1200/0xff00", True),
    ("-j MARK --set-mark 6; -j MARK --xor-mark 3; -m mark ! --mark 5", False),
    ("-j MARK --set-mark 0xf0f; -j MARK --set-xmark 0x20/0xff; -m mark --mark 0xf20", True),
    ("-j CONNMARK --set-mark 0x180; -m connmark --mark 0x100/0xf00", True),
    ("-j CONNMARK --set-mark 0x180; -j CONNMARK --restore-mark --mask 0xff; -m mark --mark 0x80", True),
    ("-j MARK --set-mark 0x180; -j CONNMARK --save-mark; -m connmark ! --mark 0x180", False),
    ("-j MARK --set-mark 0x180; -j CONNMARK --save-mark --left-shift-mark 1; -m connmark --mark 0x300", True),
    ("-j CHECKSUM --checksum-fill; ", True),
    // Conntrack.
    ("-m conntrack --ctstate ESTABLISHED,RELATED", True),
    ("-m conntrack --ctstate NEW,INVALID,UNTRACKED,SNAT", False),
    ("-m conntrack ! --ctstate DNAT", False),
    ("-m state --state ESTABLISHED", True),
    ("-m state --state NEW", False),
    ("-m conntrack --ctstatus SEEN_REPLY", True),
    ("-m conntrack --ctstatus EXPECTED", False),
    ("udp: -m conntrack --ctstatus ASSURED", Stateless("-m conntrack")),
    ("-m conntrack --ctdir ORIGINAL", True),
    ("-m conntrack --ctdir REPLY", False),
    ("-m conntrack --ctproto $l4 --ctorigdst $public --ctreplsrc $net", True),
    ("-m conntrack --ctorigsrc $clients --ctrepldst $clients", True),
    ("-m conntrack --ctstate ESTABLISHED ! --ctorigdst $public", False),
    ("-m conntrack --ctorigdstport 8000:9000 --ctreplsrcport 443", True),
    ("-m conntrack --ctorigsrcport 40000 ! --ctrepldstport 40000", False),
    ("-m conntrack --ctexpire 5:10", Stateless("-m conntrack")),
    ("-m helper --helper ftp", False),
    ("-m connbytes --connbytes 100 --connbytes-dir both --connbytes-mode bytes", Stateless("-m connbytes, both ways")),
    ("-m connlimit --connlimit-above 5", Stateful("-m connlimit")),
    // Constant, but not evaluated.
    ("-m addrtype --dst-type LOCAL", Unknown),
    ("-m addrtype --src-type LOCAL", Unknown),
    ("-m policy --dir in --pol ipsec", Unknown),
    ("-m physdev --physdev-is-bridged", Unknown),
    ("-m devgroup --src-group 3", Unknown),
    ("4: -m realm --realm 3", Unknown),
    // What the fast path never carries.
    ("tcp: -p tcp --syn", False),
    ("tcp: -p tcp ! --syn", True),
    ("tcp: -p tcp --tcp-flags ALL NONE", False),
    ("tcp: -p tcp --tcp-flags FIN,ACK FIN", False),
    ("tcp: -p tcp --tcp-flags SYN,RST SYN -j TCPMSS --clamp-mss-to-pmtu; ", True),
    ("tcp: -p tcp --tcp-flags RST RST", Stateless("-m tcp|--tcp-flags")),
    ("tcp: -p tcp --tcp-option 8", Stateless("-m tcp|--tcp-option")),
    ("4: -f", False),
    ("4: ! -f", True),
    ("4: -m ttl --ttl-gt 0", True),
    ("4: -m ttl --ttl-lt 1", False),
    ("4: -m ttl --ttl-eq 64", Stateless("-m ttl")),
    ("6: -m hl --hl-eq 255", False),
    ("6: -m hl ! --hl-eq 255", True),
    ("6: -m hl --hl-lt 64", Stateless("-m hl")),
    ("6: -m rt --rt-type 0", False),
    ("6: -m rt ! --rt-type 0", False),
    ("6: -m frag --fragmore", False),
    ("6: -m hbh", False),
    ("6: -m dst", False),
    ("6: -m ah", False),
    ("6: -m ipv6header --header prot", True),
    ("6: -m ipv6header --header frag --soft", False),
    ("6: -m ipv6header ! --header frag --soft", True),
    // Per packet.
    ("-m length --length 100:200", Stateless("-m length")),
    ("-m dscp --dscp 8", Stateless("-m dscp")),
    ("-m tos --tos 8", Stateless("-m tos")),
    ("-m ecn --ecn-ip-ect 1", Stateless("-m ecn")),
    ("-m mac --mac-source 02:00:00:00:00:01", Stateless("-m mac")),
    ("-m time --timestart 08:00", Stateless("-m time")),
    ("-m string --algo bm --string x", Stateless("-m string")),
    ("-m u32 --u32 0=1", Stateless("-m u32")),
    ("-m cpu --cpu 0", Stateless("-m cpu")),
    ("tcp: -p tcp -m tcpmss --mss 1:500", Stateless("-m tcpmss")),
    ("-m set --match-set banned src", Stateless("-m set")),
    ("-m limit --limit 1/second", Stateful("-m limit")),
    ("-m hashlimit --hashlimit 1/second --hashlimit-name h", Stateful("-m hashlimit")),
    ("-m quota --quota 1000", Stateful("-m quota")),
    ("-m recent --set", Stateful("-m recent")),
    ("-m statistic --mode nth --every 2 --packet 0", Stateful("-m statistic")),
    ("-m cluster --cluster-total-nodes 2 --cluster-local-node 1 --cluster-hash-seed 1", Opaque("-m cluster")),
    ("-j LOG; ", Stateful("-j LOG")),
    ("-j NFLOG; ", Stateful("-j NFLOG")),
    ("-j DSCP --set-dscp 8; ", Stateful("-j DSCP")),
    ("-j CLASSIFY --set-class 1:1; ", Stateful("-j CLASSIFY")),
    ("-j SET --add-set banned src; ", Stateful("-j SET")),
    ("-j TEE --gateway $server; ", Stateful("-j TEE")),
    ("-j NFQUEUE; ", Opaque("-j NFQUEUE")),
    ("4: -j TTL --ttl-inc 1; ", Opaque("-j TTL")),
    ("6: -j HL --hl-inc 1; ", Opaque("-j HL")),
    ("-j HMARK --hmark-tuple src --hmark-mod 2 --hmark-rnd 1; ", Opaque("-j HMARK")),
];

/// One family and protocol, on a router of its own.
struct Trial {
    router: Router,
    version: u8,
    transport: Transport,
    cases: Vec<Case>,
}

impl Trial {
    fn all(cases: &[Case]) -> impl Iterator<Item = Self> {
        let kinds = [(4, Tcp), (4, Udp), (6, Tcp), (6, Udp)];
        kinds
            .into_iter()
            .map(|(version, transport)| Self::new(version, transport, cases))
    }

    fn new(version: u8, transport: Transport, cases: &[Case]) -> Self {
        let mut trial = Self {
            router: Router::new(),
            version,
            transport,
            cases: Vec::new(),
        };
        for &(text, class) in cases {
            let (condition, rule) = match text.split_once(": ") {
                Some(parts @ ("4" | "6" | "tcp" | "udp", _)) => parts,
                _ => ("4", text),
            };
            if rule == text
                || [&trial.expand("$version"), &trial.expand("$l4")].contains(&&condition.into())
            {
                trial.cases.push((rule, class));
            }
        }
        trial.run(
            "nft 'table $ip setup { chain c { type nat hook prerouting priority -100
                 meta l4proto $proto dnat to $bracketed:443; }; }'",
        );
        for (before, after) in trial.chains().map(|chain| trial.tuples(chain)) {
            assert!(trial.router.forwards_from_client(before));
            assert!(trial.router.forwards_to_client(after.inverse()));
        }
        trial
    }

    fn expand(&self, text: &str) -> String {
        let of_family = |v4, v6| if self.version == 4 { v4 } else { v6 };
        let of_transport = |tcp, udp| if self.transport == Tcp { tcp } else { udp };
        let words = [
            ("$version", of_family("4", "6")),
            ("$ip", of_family("ip", "ip6")),
            ("$addr", of_family("ipv4_addr", "ipv6_addr")),
            ("$clients", of_family("10.1.0.0/16", "fd01::/64")),
            ("$server", of_family("192.0.2.7", "2001:db8::7")),
            ("$bracketed", of_family("192.0.2.7", "[2001:db8::7]")),
            ("$net", of_family("192.0.2.0/28", "2001:db8::/124")),
            ("$public", of_family("203.0.113.9", "2001:db8:1::9")),
            ("$l4", of_transport("tcp", "udp")),
            ("$proto", of_transport("6", "17")),
        ];
        (words.iter()).fold(text.into(), |text, (name, word)| text.replace(name, word))
    }

    fn run(&self, script: &str) {
        self.router.host.run(&self.expand(script));
    }

    /// Each case has two chains, and each chain a client of its own.
    fn chains(&self) -> impl Iterator<Item = usize> + use<> {
        0..2 * self.cases.len()
    }

    fn tuples(&self, chain: usize) -> (Tuple, Tuple) {
        let client = match self.version {
            4 => format!("10.1.{}.{}", chain / 2, 2 + chain % 2),
            _ => format!("fd01::1:{chain:x}"),
        };
        let socket =
            |address: &str, port| SocketAddr::new(self.expand(address).parse().unwrap(), port);
        let to = |destination| Tuple {
            transport: self.transport,
            source: socket(&client, 40000),
            destination,
        };
        (to(socket("$public", 8443)), to(socket("$server", 443)))
    }

    /// A case's first chain drops what it matches, and its second drops all else. A per-packet case
    /// has `never` in its first chain, which tells whether the test matters by itself.
    fn rules(&self, chain: usize, [accept, drop, never]: [&str; 3]) -> Vec<String> {
        let (text, class) = self.cases[chain / 2];
        let rules = match (chain % 2, class) {
            (0, Stateless(_) | Stateful(_) | Opaque(_)) => format!("{text} {never} {drop}"),
            (0, _) => format!("{text} {drop}"),
            _ => format!("{text} {accept}; {drop}"),
        };
        rules.split("; ").map(Into::into).collect()
    }

    fn check(&self, tool: &str) {
        let (rules, mut faults) = (read(&self.router.host), String::new());
        let [input, output] = ["wg0", "up0"].map(|name| {
            let index = self.router.host.index(name);
            Some(Device {
                index,
                name,
                is_bridged: false,
            })
        });
        // A UDP entry becomes assured only after two seconds.
        let assured = if self.transport == Tcp {
            IPS_ASSURED
        } else {
            0
        };
        let status = IPS_SEEN_REPLY | IPS_DST_NAT | assured;
        for chain in self.chains() {
            let ((before, after), (text, class)) = (self.tuples(chain), self.cases[chain / 2]);
            let judged = outcome(rules.judge(&Flow {
                input,
                output,
                before,
                after,
                conntrack: Some(Conntrack {
                    status,
                    ..ESTABLISHED
                }),
                mark: 0,
            }));
            let expected = match class {
                True => ["dropped", "fast"],
                False => ["fast", "dropped"],
                Unknown => ["fast", "fast"],
                Stateless(name) => ["fast", name],
                Stateful(name) | Opaque(name) => [name, name],
            }[chain % 2];
            let expected = match class {
                Opaque(name) => &format!("{name}, both ways"),
                _ => expected,
            };
            if !expected.split('|').any(|it| it == judged) {
                writeln!(faults, "`{text}` is {judged}, and not {expected}").unwrap();
            }
            if matches!(class, True | False)
                && self.router.forwards_from_client(before) != (expected == "fast")
            {
                writeln!(faults, "Linux denies that `{text}` is {expected}").unwrap();
            }
        }
        assert!(
            faults.is_empty(),
            "{tool}, {}:\n{faults}",
            self.expand("IPv$version, $l4")
        );
    }
}

fn check_nft(family: &str) {
    for trial in Trial::all(NFT) {
        let (mut chains, mut jumps) = (String::new(), String::new());
        for chain in trial.chains() {
            let rules = trial.rules(chain, ["accept", "drop", "meta mark 0xdead"]);
            let client = trial.tuples(chain).0.source.ip();
            writeln!(chains, "chain c{chain} {{\n{}\n}}", rules.join("\n")).unwrap();
            writeln!(jumps, "$ip saddr {client} goto c{chain}").unwrap();
        }
        // The set `knocked` lacks the flag `dynamic`, and is added to in a chain that is not read.
        trial.run(&format!(
            "nft -f - <<END\ntable {family} t {{ {NFT_OBJECTS} {chains}
                 chain base {{ type filter hook forward priority 0\n{jumps} }}
             }}\nEND
             nft 'table {family} t {{ chain unread {{ add @knocked {{ $ip saddr }}; }}; }}'"
        ));
        trial.check(family);
    }
}

fn check_iptables(back_end: &str) {
    for trial in Trial::all(XT) {
        let (mut chains, mut rules) = (String::new(), String::new());
        for chain in trial.chains() {
            let client = trial.tuples(chain).0.source.ip();
            writeln!(chains, ":c{chain} -").unwrap();
            writeln!(rules, "-A FORWARD -s {client} -g c{chain}").unwrap();
            for rule in trial.rules(chain, ["-j ACCEPT", "-j DROP", "-m mark --mark 0xdead"]) {
                writeln!(rules, "-A c{chain} {rule}").unwrap();
            }
        }
        trial.run(&format!(
            "ipset create banned hash:ip family ipv$version
             $iptables-{back_end}-restore -w <<END\n*mangle\n{chains}{rules}COMMIT\nEND"
        ));
        trial.check(back_end);
    }
}

#[test]
fn nft_in_an_inet_table() {
    check_nft("inet");
}

#[test]
fn nft_in_a_table_of_one_family() {
    check_nft("$ip");
}

#[test]
fn iptables_nft() {
    check_iptables("nft");
}

#[test]
fn iptables_legacy() {
    check_iptables("legacy");
}
