//! Rules that treat a flow's packets differently keep their effect, and slow no other flow.

use std::io::Read;
use std::thread;
use std::time::Duration;

use tightwire_tests::firewall::{chain, run};
use tightwire_tests::network::{Family, Site};
use tightwire_tests::offload::Protocol::{Tcp, Udp};
use tightwire_tests::offload::*;
use tightwire_tests::rig::{Network, Setup};
use tightwire_tests::traffic::{IpPacket, Tap, pattern};
use tightwire_tests::{checks::payload_for, wait_until};

/// Each flow sends this many packets, over far more time than an offload takes.
const SENT: usize = 200;
/// Each rule that drops lets this many through.
const PASSED: usize = SENT / 2;
/// The sizes of the IP packets. Under a length match, every second one is long.
const SHORT: usize = 200;
const LONG: usize = 600;
/// CS1, as a TOS byte.
const TOS: u8 = 0x20;
const MSS: u32 = 1200;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    Limit,
    Quota,
    Length,
    Mangle,
}
use Rule::*;

#[derive(Clone, Copy)]
enum Backend {
    Nftables,
    /// The suffix of the programs' names.
    Iptables(&'static str),
}

impl Backend {
    /// A stateful firewall with masquerade and MSS clamping.
    fn base(self) -> String {
        let Self::Iptables(suffix) = self else {
            let routed = format!(
                "tcp flags syn tcp option maxseg size set {MSS}
                 ct state established,related accept; ct state != new drop"
            );
            let routed = chain("inet", "routed", "filter hook forward", &routed);
            let masquerade = "oifname != wan0 meta l4proto { 6, 17 } masquerade";
            let hide = chain("inet", "hide", "nat hook postrouting", masquerade);
            return format!("nft '{routed}{hide}'");
        };
        format!(
            "for ipt in iptables-{suffix} ip6tables-{suffix}; do
                 $ipt -w -t mangle -A FORWARD -p tcp --tcp-flags SYN,RST SYN -j TCPMSS --set-mss {MSS}
                 $ipt -w -A FORWARD -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
                 $ipt -w -A FORWARD -m conntrack ! --ctstate NEW -j DROP
                 $ipt -w -t nat -A POSTROUTING ! -o wan0 -p tcp -j MASQUERADE
                 $ipt -w -t nat -A POSTROUTING ! -o wan0 -p udp -j MASQUERADE
             done"
        )
    }

    /// Puts `rule` before the one that accepts established packets, for those to `port`.
    fn insert(self, rule: Rule, family: Family, port: u16) -> String {
        let quota = PASSED * SHORT + SHORT / 2;
        let Self::Iptables(suffix) = self else {
            let text = match rule {
                Limit => format!("limit rate over 1/minute burst {PASSED} packets drop"),
                Quota => format!("quota over {quota} bytes drop"),
                Length => format!("meta length {LONG} drop"),
                Mangle => format!("{} dscp set cs1", family.pick("ip", "ip6")),
            };
            return format!("nft insert rule inet test routed th dport {port} {text}\n");
        };
        let program = format!("{}-{suffix} -w", family.pick("iptables", "ip6tables"));
        let udp = format!("{program} -I FORWARD -p udp --dport {port}");
        let only = |matching| format!("{udp} -j DROP; {udp} {matching} -j ACCEPT\n");
        match rule {
            Limit => only(format!("-m limit --limit 1/minute --limit-burst {PASSED}")),
            Quota => only(format!("-m quota --quota {quota}")),
            Length => format!("{udp} -m length --length {LONG} -j DROP\n"),
            Mangle => format!(
                "{program} -t mangle -I FORWARD -p tcp --dport {port} -j DSCP --set-dscp-class cs1\n"
            ),
        }
    }
}

/// A flow with a rule of its own.
struct Case {
    rule: Rule,
    family: Family,
    port: u16,
    /// The flow is offloaded before the rule is added.
    is_older: bool,
}

impl Case {
    fn all() -> Vec<Self> {
        let mut cases = Vec::new();
        for rule in [Limit, Quota, Length, Mangle] {
            for family in Family::BOTH {
                for is_older in [true, false] {
                    let port = 5000 + cases.len() as u16;
                    cases.push(Self {
                        rule,
                        family,
                        port,
                        is_older,
                    });
                }
            }
        }
        cases
    }

    /// The client's site and the server's. Each family has each direction.
    fn sites<'a>(&self, network: &'a Network) -> [&'a Site; 2] {
        match self.is_older == (self.family == Family::V4) {
            true => [&network.far, &network.near],
            false => [&network.near, &network.far],
        }
    }

    fn open(&self, network: &Network) -> Connection {
        let [from, to] = self.sites(network).map(|site| site.host(self.family));
        let protocol = if self.rule == Mangle { Tcp } else { Udp };
        protocol.dial(&from, &to).port(self.port).open()
    }

    fn send(&self, connection: &Connection, number: usize) {
        let size = match self.rule {
            Mangle => return connection.exchange(),
            Length if number % 2 == 1 => LONG,
            _ => SHORT,
        };
        let payload = pattern(0, payload_for(size, self.family));
        connection.client.send(payload).unwrap();
    }

    /// `captured` has the packets on the server's link.
    fn assert_effect(&self, connection: &Connection, captured: &[IpPacket]) {
        let what = format!("{:?} on {connection}", self.rule);
        if self.rule == Mangle {
            let is_request = |it: &&IpPacket| {
                it.protocol() == IpPacket::TCP && it.payload()[2..4] == self.port.to_be_bytes()
            };
            let marks = Vec::from_iter(captured.iter().filter(is_request).map(IpPacket::tos));
            let are_marked = marks.len() >= SENT && marks.iter().all(|&it| it == TOS);
            return assert!(are_marked, "{what}: {marks:?}");
        }
        // A newer flow's first datagram has used up some of its limit.
        let expected = PASSED - usize::from(self.rule == Limit && !self.is_older);
        let (mut server, mut buffer) = (&connection.server, [0; LONG]);
        for number in 0..expected {
            let length = (server.read(&mut buffer)).unwrap_or_else(|_| panic!("{what}: {number}"));
            assert_eq!(length, payload_for(SHORT, self.family), "{what}");
        }
        server.set_nonblocking(true).unwrap();
        assert!(
            server.read(&mut buffer).is_err(),
            "{what}: too many arrived"
        );
    }
}

fn assert_rules_keep_their_effect(backend: Backend) {
    let network = Setup::FAST.network();
    run(&network, &backend.base());
    let gateway = network.start_established();
    let (older, newer): (Vec<_>, Vec<_>) = Case::all().into_iter().partition(|it| it.is_older);
    let mut connections = Vec::from_iter(older.iter().map(|case| case.open(&network)));
    let exchange_all = || connections.iter().for_each(Connection::exchange);
    wait_for_only_fast(
        &gateway,
        "the older flows",
        2 * older.len() as u64,
        exchange_all,
    );

    let cases = Vec::from_iter(older.iter().chain(&newer));
    let script = (cases.iter()).map(|it| backend.insert(it.rule, it.family, it.port));
    run(&network, &script.collect::<String>());
    thread::sleep(LEGACY_DELAY);
    wait_until("the older flows to leave the fast path", || {
        let is_fast = |it| flow_of(&gateway, it).is_some_and(|flow| flow.original.fast);
        !connections.iter().any(is_fast)
    });
    connections.extend(newer.iter().map(|case| case.open(&network)));

    let [(near, far), (near6, far6)] = Family::BOTH.map(|family| network.hosts(family));
    let bystanders = [Tcp.connect(&far, &near), Udp.connect(&near6, &far6)];
    assert!(bystanders[0].client.tcp_mss().unwrap() <= MSS);
    for bystander in &bystanders {
        wait_for_offload(&gateway, bystander);
    }

    let sites = [&network.near, &network.far];
    let taps = sites.map(|site| Tap::open(&site.host_link).unwrap());
    let mut captured = [Vec::new(), Vec::new()];
    for number in 0..SENT {
        // The exchanges over TCP keep the datagrams from filling any queue.
        for (case, connection) in cases.iter().zip(&connections) {
            case.send(connection, number);
        }
        for (tap, captured) in taps.iter().zip(&mut captured) {
            captured.extend(tap.gather(0, Some).unwrap());
        }
        thread::sleep(Duration::from_millis(1));
    }
    for bystander in &bystanders {
        wait_for_offload(&gateway, bystander);
    }
    for (case, connection) in cases.iter().zip(&connections) {
        let server = case.sites(&network)[1].number;
        case.assert_effect(connection, &captured[usize::from(server)]);
    }
}

#[test]
fn nftables_limits_quotas_lengths_and_mangling_keep_their_effect() {
    assert_rules_keep_their_effect(Backend::Nftables);
}

#[test]
fn iptables_nft_limits_quotas_lengths_and_mangling_keep_their_effect() {
    assert_rules_keep_their_effect(Backend::Iptables("nft"));
}

#[test]
fn legacy_limits_quotas_lengths_and_mangling_keep_their_effect() {
    assert_rules_keep_their_effect(Backend::Iptables("legacy"));
}
