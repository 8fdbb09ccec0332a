//! Models the routing rules for an unmarked packet that comes out of a tunnel.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::netlink::{Rule, Selector};

/// A rule's rank is its position in the order in which the rules apply.
#[derive(Default)]
pub struct Policy {
    /// The rules that look up each table.
    lookups: HashMap<u32, Vec<Lookup>>,
    /// The ranks and destinations of the rules that we do not model.
    pub unmodelled: Vec<(u32, IpNet)>,
    /// The source prefixes of rules that select by source, which we do not model either.
    pub sources: Vec<IpNet>,
    /// Some IPv4 rule selects another input device, and so can affect the reverse-path filter.
    pub depends_on_device: bool,
    /// The IPv6 rules in their order, if any of them has `suppress_prefixlength`.
    pub suppressing_ipv6: Vec<Rule>,
}

struct Lookup {
    rank: u32,
    destinations: IpNet,
    suppress_prefix_len: Option<u8>,
}

impl Policy {
    /// `tunnels` has the names of the tunnels' devices.
    pub fn new(rules: &[Rule], tunnels: &[String]) -> Self {
        let mut policy = Self::default();
        let ipv6 = rules.iter().filter(|it| !it.ipv4);
        if ipv6.clone().any(|it| it.suppress_prefix_len.is_some()) {
            policy.suppressing_ipv6 = ipv6.copied().collect();
        }
        for (rule, rank) in rules.iter().zip(0..) {
            let destinations = match rule.selector {
                Selector::All | Selector::NotMark(_) => default_prefix(rule.ipv4),
                Selector::To(prefix) => prefix.trunc(),
                Selector::NotForwarded => continue,
                Selector::From(prefix) => {
                    policy.sources.push(prefix);
                    continue;
                }
                Selector::Arriving(device, _) if !tunnels.iter().any(|name| **name == *device) => {
                    policy.depends_on_device |= rule.ipv4;
                    continue;
                }
                Selector::Arriving(_, prefix) | Selector::Within(prefix) => {
                    policy.unmodelled.push((rank, prefix));
                    continue;
                }
            };
            let Some(table) = rule.table else {
                policy.unmodelled.push((rank, destinations));
                continue;
            };
            policy.lookups.entry(table).or_default().push(Lookup {
                rank,
                destinations,
                suppress_prefix_len: rule.suppress_prefix_len,
            });
        }
        policy
    }

    /// Returns the rank of each rule that can find this route, and the part of `prefix` that the
    /// rule selects. `suppress_prefixlength` does not apply to a route such as `unreachable`.
    pub fn uses(
        &self,
        table: u32,
        prefix: IpNet,
        is_suppressible: bool,
    ) -> impl Iterator<Item = (u32, IpNet)> {
        let lookups = self.lookups.get(&table).into_iter().flatten();
        lookups.filter_map(move |lookup| {
            let is_short = Some(prefix.prefix_len()) <= lookup.suppress_prefix_len;
            let part = overlap(lookup.destinations, prefix)?;
            (!(is_suppressible && is_short)).then_some((lookup.rank, part))
        })
    }
}

/// The addresses that are in both prefixes.
pub fn overlap(a: IpNet, b: IpNet) -> Option<IpNet> {
    match a.contains(&b) {
        true => Some(b),
        false => b.contains(&a).then_some(a),
    }
}

pub fn all_addresses() -> Vec<IpNet> {
    [true, false].map(default_prefix).into()
}

pub fn default_prefix(ipv4: bool) -> IpNet {
    let any: IpAddr = if ipv4 {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    IpNet::new_assert(any, 0)
}
