//! Rule sets for both gateways, as `nft` reads them. Each lets the markers through.
//!
//! NAT draws a port at random when two flows would clash, so each NAT rule takes one address.

use std::net::{IpAddr, SocketAddr};

use tightwire_tests::network::{Family, LAN, WAN};

use super::addresses::{HOSTS, LISTEN_PORT, Net, family_of};
use super::packets::PORTS;
use super::random_rules::{Generator, Tool};

/// The peers' endpoint port under [`redirect`].
pub const REDIRECTED_PORT: u16 = 4500;

/// One port forward leads from the tunnel to the LAN, and one into the tunnel.
pub const FORWARDS: [(Net, Net); 2] = [(Net::Lan, Net::BehindLan), (Net::SiteB, Net::SiteA)];

/// Makes the text, given the tunnel's device.
pub type Rules = fn(&str) -> String;

/// The changes that a random firewall goes through, with the first rule set.
const RANDOM_CHANGES: usize = 8;

/// The rules of a set-up. Each rule set is in force for an equal share of the inputs.
#[derive(Clone, Copy)]
pub enum Firewall {
    None,
    Fixed(&'static [&'static [Rules]]),
    Random { tool: Tool, is_stateful: bool },
}

/// A change of both gateways' rules.
pub struct Change {
    pub script: String,
    pub leaves_rules: bool,
}

impl Firewall {
    pub fn changes(self, seed: u64, device: &str) -> Vec<Change> {
        match self {
            Self::None => Vec::new(),
            Self::Fixed(sets) => sets.iter().map(|set| Change::to(set, device)).collect(),
            Self::Random { tool, is_stateful } => {
                let mut generator = Generator::new(seed, tool, is_stateful, device);
                let change = |number: usize| Change {
                    script: match number % 2 {
                        0 => generator.replacement(),
                        _ => generator.addition(),
                    },
                    leaves_rules: true,
                };
                (0..RANDOM_CHANGES).map(change).collect()
            }
        }
    }
}

impl Change {
    /// Replaces all rules with this set.
    pub fn to(set: &[Rules], device: &str) -> Self {
        let tables = String::from_iter(set.iter().map(|rules| rules(device)));
        Self {
            script: format!("nft -f - <<END\nflush ruleset\n{tables}END\n"),
            leaves_rules: !set.is_empty(),
        }
    }
}

fn chain(name: &str, hook: &str, rules: &str) -> String {
    format!("table inet {name} {{\nchain c {{\ntype {hook}\n{rules}\n}}\n}}\n")
}

fn for_both(rule: impl Fn(Family, &str) -> String) -> String {
    [rule(Family::V4, "ip"), rule(Family::V6, "ip6")].join("\n")
}

pub fn stateful_firewall(device: &str) -> String {
    let [dns, https, iperf, _] = PORTS;
    let known = "policy drop\nct state established,related accept\nct state invalid drop";
    let input = format!(
        "{known}
         udp dport {{ {LISTEN_PORT}, {dns} }} accept
         icmp type echo-request accept"
    );
    let forward = format!(
        "{known}
         iifname {LAN} accept
         ct status dnat accept
         iifname \"{device}\" tcp dport {https} accept
         iifname \"{device}\" udp dport {{ {dns}, {iperf} }} accept
         iifname {WAN} udp dport {https} reject"
    );
    chain("input", "filter hook input priority 0", &input)
        + &chain("forward", "filter hook forward priority 0", &forward)
}

pub fn masquerade(device: &str) -> String {
    let rules = for_both(|family, ip| {
        let [lan, site] = [Net::Lan, Net::SiteA].map(|net| net.host(family, HOSTS[0]));
        format!(
            "oifname \"{device}\" {ip} saddr {lan} masquerade
             oifname {LAN} {ip} saddr {site} masquerade"
        )
    });
    chain("masq", "nat hook postrouting priority 100", &rules)
}

/// Whether a port forward takes packets for this address and port.
pub fn is_forwarded(address: IpAddr, port: u16) -> bool {
    let is_it = |&(from, _): &(Net, Net)| from.host(family_of(address), HOSTS[1]) == address;
    port == PORTS[3] && FORWARDS.iter().any(is_it)
}

pub fn port_forwards(_: &str) -> String {
    let rules = for_both(|family, ip| {
        let forward = |(from, to): (Net, Net)| {
            let to = SocketAddr::from((to.host(family, HOSTS[2]), 8080));
            let (from, port) = (from.host(family, HOSTS[1]), PORTS[3]);
            format!("{ip} daddr {from} meta l4proto {{ 6, 17 }} th dport {port} dnat {ip} to {to}")
        };
        FORWARDS.map(forward).join("\n")
    });
    chain("forwards", "nat hook prerouting priority -100", &rules)
}

/// Stateless drops of some of the peers' outer packets, each way.
pub fn bans(_: &str) -> String {
    let marked = for_both(|_, ip| format!("udp dport {LISTEN_PORT} {ip} dscp ef drop"));
    let long = format!("udp sport {LISTEN_PORT} udp length > 1000 drop");
    chain("ban_in", "filter hook input priority -1", &marked)
        + &chain("ban_out", "filter hook output priority 0", &long)
}

pub fn redirect(_: &str) -> String {
    let rule = format!(
        "iifname {WAN} fib daddr type local udp dport {REDIRECTED_PORT} redirect to {LISTEN_PORT}"
    );
    chain("listen", "nat hook prerouting priority -101", &rule)
}
