//! What the routing rules mean for a packet without a mark that comes out of a tunnel.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::netlink::{Rule, Selector};

/// Each rule has a rank: its place in the order in which they apply.
#[derive(Default)]
pub struct Policy {
    /// By table.
    lookups: HashMap<u32, Vec<Lookup>>,
    /// Destinations for which a rule does what we do not model.
    pub doubts: Vec<(u32, IpNet)>,
    /// Sources for which a rule does.
    pub sources: Vec<IpNet>,
    /// Some rule is for IPv4 packets from another device, as the reverse-path filter's are.
    pub depends_on_device: bool,
}

struct Lookup {
    rank: u32,
    destinations: IpNet,
    suppress_prefix_len: Option<u8>,
}

impl Policy {
    /// `tunnels` has the names of their devices.
    pub fn new(rules: &[Rule], tunnels: &[String]) -> Self {
        let mut policy = Self::default();
        for (rule, rank) in rules.iter().zip(0..) {
            let destinations = match rule.selector {
                Selector::All | Selector::NotMark(_) => everything(rule.ipv4),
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
                    policy.doubts.push((rank, prefix));
                    continue;
                }
            };
            let Some(table) = rule.table else {
                policy.doubts.push((rank, destinations));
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

    /// For each rule that can find a route: its rank, and the part of `prefix` that it asks for.
    /// A rule cannot suppress a route that is an error.
    pub fn uses(
        &self,
        table: u32,
        prefix: IpNet,
        is_suppressible: bool,
    ) -> impl Iterator<Item = (u32, IpNet)> {
        let lookups = self.lookups.get(&table).into_iter().flatten();
        lookups.filter_map(move |lookup| {
            let is_short = Some(prefix.prefix_len()) <= lookup.suppress_prefix_len;
            let part = match lookup.destinations {
                _ if is_suppressible && is_short => return None,
                asked if asked.contains(&prefix) => prefix,
                asked if prefix.contains(&asked) => asked,
                _ => return None,
            };
            Some((lookup.rank, part))
        })
    }
}

pub fn all_addresses() -> Vec<IpNet> {
    [true, false].map(everything).into()
}

pub fn everything(ipv4: bool) -> IpNet {
    let any: IpAddr = if ipv4 {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    IpNet::new_assert(any, 0)
}
