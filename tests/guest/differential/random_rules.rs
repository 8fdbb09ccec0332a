//! Seeded random firewalls, for nftables and for both kinds of iptables.
//!
//! No rule depends on time or chance, so both gateways must decide alike. Every rule set lets the
//! markers and their outer packets through.

use std::net::SocketAddr;

use tightwire_tests::network::{Family, LAN, WAN};

use super::addresses::{GATEWAY, HOSTS, LISTEN_PORT, Net, SECOND_ADDRESS};
use super::flows::{EXPEDITED, FIRST_PORT, LOW_TTL};
use super::packets::PORTS;
use super::random::Random;
use super::rules::FORWARDS;

/// The networks of the flows' hosts.
const NETS: [Net; 5] = [
    Net::SiteA,
    Net::SiteB,
    Net::Lan,
    Net::BehindLan,
    Net::Internet,
];
/// A chain may jump only to those after it, so there is no loop.
const USER_CHAINS: [&str; 2] = ["first", "second"];

#[derive(Clone, Copy, PartialEq)]
pub enum Tool {
    Nftables,
    IptablesNft,
    IptablesLegacy,
}

/// iptables' tables, whose names and priorities the tables for nftables have too.
#[derive(Clone, Copy, PartialEq)]
enum Table {
    Raw,
    Mangle,
    Nat,
    Filter,
}

struct Chain {
    table: Table,
    /// A base chain has its hook's name, in capitals.
    name: &'static str,
    drops_by_default: bool,
    rules: Vec<String>,
}

pub struct Generator<'a> {
    random: Random,
    tool: Tool,
    is_stateful: bool,
    device: &'a str,
    /// The family for the addresses of the rule that is being made.
    family: Family,
}

/// Formats the first text for nftables, or the second for iptables.
macro_rules! either {
    ($generator:expr, $nftables:literal, $iptables:literal) => {
        match $generator.tool {
            Tool::Nftables => format!($nftables),
            _ => format!($iptables),
        }
    };
}

impl<'a> Generator<'a> {
    /// Unless `is_stateful`, no rule needs connection tracking. `device` is the tunnel's.
    pub fn new(seed: u64, tool: Tool, is_stateful: bool, device: &'a str) -> Self {
        Self {
            random: Random::new(seed),
            tool,
            is_stateful,
            device,
            family: Family::V4,
        }
    }

    /// A shell script that replaces all rules.
    pub fn replacement(&mut self) -> String {
        let chains = self.chains();
        let tables = [Table::Raw, Table::Mangle, Table::Nat, Table::Filter].map(|table| {
            let chains = Vec::from_iter(chains.iter().filter(|chain| chain.table == table));
            match self.tool {
                _ if chains.is_empty() => String::new(),
                Tool::Nftables => nftables_table(table, &chains),
                _ => iptables_table(table, &chains),
            }
        });
        let tables = tables.concat();
        self.script(&either!(self, "flush ruleset\n{tables}", "{tables}"), "")
    }

    /// A shell script that adds a rule at the top of the forward chain, or addresses to the sets.
    pub fn addition(&mut self) -> String {
        let rule = self.rule(Table::Filter, "FORWARD");
        let mut text = either!(
            self,
            "insert rule inet filter FORWARD {rule}\n",
            "*filter\n-I FORWARD {rule}\nCOMMIT\n"
        );
        if self.tool == Tool::Nftables && self.random.percent(50) {
            let (net, host) = (self.random.pick(&NETS[..3]), self.random.pick(&HOSTS));
            let [v4, v6] = Family::BOTH.map(|family| net.host(family, host));
            text = format!(
                "add element inet filter ip_hosts {{ {v4} }}\n\
                 add element inet filter ip6_hosts {{ {v6} }}\n"
            );
        }
        self.script(&text, "--noflush")
    }

    /// A line for iptables that has `-4` or `-6` goes only to that family's program.
    fn script(&self, text: &str, restore_option: &str) -> String {
        let kind = match self.tool {
            Tool::Nftables => return format!("nft -f - <<END\n{text}END\n"),
            Tool::IptablesNft => "nft",
            Tool::IptablesLegacy => "legacy",
        };
        let restore = |(program, other_family)| {
            let lines = text.split_inclusive('\n');
            let text = String::from_iter(lines.filter(|line| !line.contains(other_family)));
            format!("{program}-{kind}-restore {restore_option} <<END\n{text}END\n")
        };
        [("iptables", " -6 "), ("ip6tables", " -4 ")]
            .map(restore)
            .concat()
    }

    fn chains(&mut self) -> Vec<Chain> {
        let mut chains = vec![
            self.forward_chain(),
            self.input_chain(),
            self.output_chain(),
        ];
        for (table, name, most_rules) in [
            (Table::Raw, "PREROUTING", 1),
            (Table::Mangle, "PREROUTING", 2),
            (Table::Mangle, "FORWARD", 1),
            (Table::Mangle, "POSTROUTING", 1),
            (Table::Filter, USER_CHAINS[0], 3),
            (Table::Filter, USER_CHAINS[1], 3),
        ] {
            let mut rules = match name {
                "PREROUTING" | "POSTROUTING" => self.accept_markers(),
                _ => Vec::new(),
            };
            rules.extend(self.rules(table, name, most_rules));
            chains.push(Chain::new(table, name, rules));
        }
        if self.is_stateful {
            chains.push(Chain::new(Table::Nat, "PREROUTING", self.port_forwards()));
            chains.push(Chain::new(Table::Nat, "POSTROUTING", self.source_nat()));
        }
        chains
    }

    fn accept_markers(&self) -> Vec<String> {
        vec![
            either!(self, "meta l4proto icmp accept", "-4 -p icmp -j ACCEPT"),
            either!(
                self,
                "udp dport {LISTEN_PORT} accept",
                "-p udp --dport {LISTEN_PORT} -j ACCEPT"
            ),
            either!(
                self,
                "udp sport {LISTEN_PORT} accept",
                "-p udp --sport {LISTEN_PORT} -j ACCEPT"
            ),
        ]
    }

    /// Most stateful firewalls start with these rules.
    fn by_state(&mut self) -> Vec<String> {
        let mut rules = vec![
            either!(
                self,
                "ct state established,related accept",
                "-m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT"
            ),
            either!(
                self,
                "ct state invalid drop",
                "-m state --state INVALID -j DROP"
            ),
        ];
        rules.retain(|_| self.is_stateful && self.random.percent(75));
        rules
    }

    fn forward_chain(&mut self) -> Chain {
        let mut rules = self.rules(Table::Filter, "FORWARD", 2);
        if self.tool == Tool::Nftables {
            rules.push("ip saddr @ip_hosts drop\nip6 daddr @ip6_hosts jump first".into());
        }
        rules.extend(self.by_state());
        rules.extend(self.rules(Table::Filter, "FORWARD", 4));
        for device in [self.device, LAN, WAN] {
            if self.random.percent(85) {
                rules.push(either!(
                    self,
                    "iifname \"{device}\" accept",
                    "-i {device} -j ACCEPT"
                ));
            }
        }
        Chain {
            drops_by_default: self.random.percent(60),
            ..Chain::new(Table::Filter, "FORWARD", rules)
        }
    }

    /// The peers' markers have no DSCP.
    fn input_chain(&mut self) -> Chain {
        let mut rules = self.by_state();
        if self.random.percent(25) {
            self.family = self.random.pick(&Family::BOTH);
            let (ip, only) = self.family_words();
            let rule = either!(
                self,
                "{ip} dscp {EXPEDITED} drop",
                "{only} -m dscp --dscp {EXPEDITED} -j DROP"
            );
            rules.insert(self.random.below(rules.len() + 1), rule);
        }
        rules.extend(self.accept_markers());
        Chain {
            drops_by_default: self.random.percent(60),
            ..Chain::new(Table::Filter, "INPUT", rules)
        }
    }

    /// The answers to markers are short.
    fn output_chain(&mut self) -> Chain {
        let mut rules = self.by_state();
        if self.random.percent(25) {
            let rule = either!(
                self,
                "meta l4proto udp meta length 1000-1200 drop",
                "-p udp -m length --length 1000:1200 -j DROP"
            );
            rules.insert(self.random.below(rules.len() + 1), rule);
        }
        Chain::new(Table::Filter, "OUTPUT", rules)
    }

    fn port_forwards(&mut self) -> Vec<String> {
        let forwards = FORWARDS.map(|(from, to)| (from, HOSTS[1], to));
        let mut rules = Vec::new();
        for (from, host, to) in [&forwards[..], &[(Net::Wan, GATEWAY, Net::SiteA)]].concat() {
            for (family, protocol) in Family::BOTH
                .into_iter()
                .flat_map(|it| [(it, "tcp"), (it, "udp")])
            {
                self.family = family;
                let ((ip, only), from, port) =
                    (self.family_words(), from.host(family, host), PORTS[3]);
                let to = to.host(family, self.random.pick(&HOSTS));
                let to = SocketAddr::from((to, self.random.pick(&[port, 8080])));
                rules.push(either!(
                    self,
                    "{ip} daddr {from} {protocol} dport {port} dnat {ip} to {to}",
                    "{only} -d {from} -p {protocol} --dport {port} -j DNAT --to-destination {to}"
                ));
            }
        }
        rules.retain(|_| self.random.percent(75));
        rules
    }

    /// NAT draws a port from a range at random, so a rule that changes the port takes one flow.
    fn source_nat(&mut self) -> Vec<String> {
        let mut rules = Vec::new();
        for (device, net, host) in [
            (WAN, Net::Wan, SECOND_ADDRESS),
            (LAN, Net::Lan, GATEWAY),
            (self.device, Net::Tunnel, GATEWAY),
        ] {
            for _ in 0..6 {
                let (protocol, from) = (self.random.pick(&["tcp", "udp"]), self.random.below(40));
                let (from, to) = (FIRST_PORT + from as u16, FIRST_PORT / 2 + from as u16);
                rules.push(either!(
                    self,
                    "oifname \"{device}\" {protocol} sport {from} masquerade to :{to}",
                    "-o {device} -p {protocol} --sport {from} -j MASQUERADE --to-ports {to}"
                ));
            }
            for family in Family::BOTH {
                self.family = family;
                let ((ip, only), to) = (self.family_words(), net.host(family, host));
                let target = match self.random.below(3) {
                    0 => continue,
                    1 => either!(self, "masquerade", "MASQUERADE"),
                    _ => either!(self, "snat {ip} to {to}", "SNAT --to-source {to}"),
                };
                let outer = Net::Endpoints.prefix(family);
                rules.push(either!(
                    self,
                    "oifname \"{device}\" {ip} daddr != {outer} {target}",
                    "{only} -o {device} ! -d {outer} -j {target}"
                ));
            }
        }
        rules
    }

    fn rules(&mut self, table: Table, chain: &str, most: usize) -> Vec<String> {
        let count = self.random.below(most + 1);
        (0..count).map(|_| self.rule(table, chain)).collect()
    }

    fn rule(&mut self, table: Table, chain: &str) -> String {
        self.family = self.random.pick(&Family::BOTH);
        let protocol = self.random.pick(&["tcp", "udp"]);
        let mut words = vec![either!(self, "meta l4proto {protocol}", "-p {protocol}")];
        // iptables takes each kind of match only once.
        let mut kinds = vec![0, 1, 2, 3, 4];
        for _ in 0..=self.random.below(2) {
            words.push(match kinds.swap_remove(self.random.below(kinds.len())) {
                0 => self.address_match("saddr", "-s"),
                1 => self.address_match("daddr", "-d"),
                2 => self.port_match(protocol),
                3 => self.device_match(chain),
                _ => self.state_match(table),
            });
        }
        if self.random.percent(35) {
            words.push(self.per_packet_match(protocol));
        }
        words.push(match table {
            // A connection that returned to conntrack would find the window of its old entry.
            Table::Raw if self.is_stateful && protocol == "udp" => {
                either!(self, "notrack", "-j CT --notrack")
            }
            Table::Mangle => self.mangling(protocol),
            Table::Filter => self.verdict(chain),
            _ => either!(self, "drop", "-j DROP"),
        });
        words.join(" ")
    }

    /// The rule's family, as nftables and iptables name it.
    fn family_words(&self) -> (&'static str, &'static str) {
        [("ip", "-4"), ("ip6", "-6")][self.family as usize]
    }

    fn address_match(&mut self, field: &str, option: &str) -> String {
        let (net, family, (ip, only)) = (self.random.pick(&NETS), self.family, self.family_words());
        let (prefix, [first, second, third]) =
            (net.prefix(family), HOSTS.map(|it| net.host(family, it)));
        match self.random.below(4) {
            0 => either!(
                self,
                "{ip} {field} != {prefix}",
                "{only} ! {option} {prefix}"
            ),
            1 => either!(
                self,
                "{ip} {field} {{ {first}, {third} }}",
                "{only} {option} {first}"
            ),
            2 => either!(
                self,
                "{ip} {field} {second}-{third}",
                "{only} {option} {second}"
            ),
            _ => either!(self, "{ip} {field} {prefix}", "{only} {option} {prefix}"),
        }
    }

    fn port_match(&mut self, protocol: &str) -> String {
        let (port, side) = (
            self.random.pick(&PORTS),
            self.random.pick(&["sport", "dport"]),
        );
        let first = FIRST_PORT + self.random.below(30) as u16;
        let last = first + 10;
        match self.random.below(3) {
            0 => either!(
                self,
                "{protocol} {side} {port}",
                "-m {protocol} --{side} {port}"
            ),
            1 => either!(
                self,
                "th {side} {first}-{last}",
                "-m {protocol} --{side} {first}:{last}"
            ),
            _ => either!(
                self,
                "{protocol} {side} {{ {port}, 8080 }}",
                "-m multiport --{side}s {port},8080"
            ),
        }
    }

    fn device_match(&mut self, chain: &str) -> String {
        let device = self.random.pick(&[self.device, self.device, LAN, WAN]);
        let side = match chain {
            "PREROUTING" => "i",
            "POSTROUTING" => "o",
            _ => self.random.pick(&["i", "o"]),
        };
        match self.random.below(3) {
            0 => either!(self, "{side}if \"{device}\"", "-{side} {device}+"),
            1 => either!(self, "{side}ifname != \"{device}\"", "! -{side} {device}"),
            _ => either!(self, "{side}ifname \"{device}\"", "-{side} {device}"),
        }
    }

    fn state_match(&mut self, table: Table) -> String {
        let mark = 1 + self.random.below(2);
        let has_state = self.is_stateful && table != Table::Raw;
        match self.random.below(if has_state { 7 } else { 2 }) {
            0 => either!(self, "meta mark {mark}", "-m mark --mark {mark}"),
            1 => either!(self, "fib daddr type local", "-m addrtype --dst-type LOCAL"),
            2 => either!(self, "ct mark {mark}", "-m connmark --mark {mark}"),
            3 => either!(self, "ct state new", "-m conntrack --ctstate NEW"),
            4 => either!(self, "ct state established", "-m state --state ESTABLISHED"),
            5 => either!(self, "ct direction reply", "-m conntrack --ctdir REPLY"),
            _ => either!(self, "ct status dnat", "-m conntrack --ctstate DNAT"),
        }
    }

    fn per_packet_match(&mut self, protocol: &str) -> String {
        let (ip, only) = self.family_words();
        let (ttl, module) = [("ttl", "ttl"), ("hoplimit", "hl")][self.family as usize];
        match self.random.below(if protocol == "tcp" { 7 } else { 6 }) {
            0 => either!(self, "meta length > 600", "-m length --length 601:"),
            1 => either!(
                self,
                "{ip} {ttl} <= {LOW_TTL}",
                "{only} -m {module} ! --{module}-eq 63"
            ),
            2 => either!(
                self,
                "{ip} dscp {EXPEDITED}",
                "{only} -m dscp --dscp {EXPEDITED}"
            ),
            3 => either!(self, "@nh,608,8 & 7 == 0", "-m u32 --u32 76&7=0"),
            4 => either!(
                self,
                "numgen inc mod 5 0",
                "-m statistic --mode nth --every 5 --packet 0"
            ),
            5 => either!(self, "quota over 9000 bytes", "-m quota ! --quota 9000"),
            _ => either!(self, "tcp flags & psh == psh", "-m tcp --tcp-flags PSH PSH"),
        }
    }

    fn mangling(&mut self, protocol: &str) -> String {
        let ((ip, only), mark) = (self.family_words(), 1 + self.random.below(2));
        let (ttl, target, option) =
            [("ttl", "TTL", "ttl"), ("hoplimit", "HL", "hl")][self.family as usize];
        match self.random.below(7) {
            0 => either!(self, "{ip} dscp set 10", "{only} -j DSCP --set-dscp 10"),
            1 => either!(
                self,
                "{ip} {ttl} set 33",
                "{only} -j {target} --{option}-set 33"
            ),
            2 if protocol == "tcp" => either!(
                self,
                "tcp flags & (syn | rst) == syn tcp option maxseg size set 1200",
                "-m tcp --tcp-flags SYN,RST SYN -j TCPMSS --set-mss 1200"
            ),
            3 if self.is_stateful => {
                either!(self, "ct mark set {mark}", "-j CONNMARK --set-mark {mark}")
            }
            4 if self.is_stateful => {
                either!(self, "meta mark set ct mark", "-j CONNMARK --restore-mark")
            }
            _ => either!(self, "meta mark set {mark}", "-j MARK --set-mark {mark}"),
        }
    }

    fn verdict(&mut self, chain: &str) -> String {
        let mut later = USER_CHAINS.iter().rev().take_while(|&&it| it != chain);
        match (self.random.below(10), later.nth(self.random.below(2))) {
            (0..3, Some(chain)) => either!(self, "jump {chain}", "-j {chain}"),
            (3, Some(chain)) => either!(self, "goto {chain}", "-g {chain}"),
            (4, _) => either!(self, "return", "-j RETURN"),
            (5, _) => either!(
                self,
                "counter comment \"seen\"",
                "-m comment --comment seen"
            ),
            (6, _) => either!(self, "accept", "-j ACCEPT"),
            (7, _) => either!(self, "reject", "-j REJECT"),
            _ => either!(self, "drop", "-j DROP"),
        }
    }
}

impl Table {
    fn name(self) -> &'static str {
        ["raw", "mangle", "nat", "filter"][self as usize]
    }
}

impl Chain {
    fn new(table: Table, name: &'static str, rules: Vec<String>) -> Self {
        Self {
            table,
            name,
            drops_by_default: false,
            rules,
        }
    }

    /// A user's chain has none.
    fn policy(&self) -> Option<&'static str> {
        let policy = if self.drops_by_default {
            "drop"
        } else {
            "accept"
        };
        (!USER_CHAINS.contains(&self.name)).then_some(policy)
    }
}

fn nftables_table(table: Table, chains: &[&Chain]) -> String {
    let mut text = format!("table inet {} {{\n", table.name());
    if table == Table::Filter {
        text += "set ip_hosts { type ipv4_addr; }\nset ip6_hosts { type ipv6_addr; }\n";
    }
    for chain in chains {
        text += &format!("chain {} {{\n", chain.name);
        if let Some(policy) = chain.policy() {
            let (kind, priority) = match (table, chain.name) {
                (Table::Nat, "PREROUTING") => ("nat", "-100"),
                (Table::Nat, _) => ("nat", "100"),
                _ => ("filter", table.name()),
            };
            let hook = chain.name.to_lowercase();
            text += &format!("type {kind} hook {hook} priority {priority}; policy {policy}\n");
        }
        text += &(chain.rules.join("\n") + "\n}\n");
    }
    text + "}\n"
}

fn iptables_table(table: Table, chains: &[&Chain]) -> String {
    let mut text = format!("*{}\n", table.name());
    for chain in chains {
        let policy = chain.policy().unwrap_or("-").to_uppercase();
        text += &format!(":{} {policy} [0:0]\n", chain.name);
    }
    for Chain { name, rules, .. } in chains {
        text.extend(rules.iter().map(|rule| format!("-A {name} {rule}\n")));
    }
    text + "COMMIT\n"
}
