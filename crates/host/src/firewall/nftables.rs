//! Finds the nftables base chains that have rules or a drop policy. This covers iptables-nft.

#[cfg(test)]
mod fuzz;
mod rules;

use std::{io, mem};

use netlink_packet_core::{DefaultNla, Nla};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, GenAttribute, GenMessage, Hook, NfTablesMessage, TableAttribute,
    TableFlags, TableMessage,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner::NfTables,
    NetfilterProtoFamily as Family,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

pub(super) use self::rules::text_attribute;
use super::devices::DeviceNames;
use super::scan::Subsystem;
use super::{FilterHook, Place, hook};
use crate::netlink::{Channel, Module, NFNETLINK_MISSING, nla_value};

const NF_NETDEV_INGRESS: u32 = 0;
const NF_NETDEV_EGRESS: u32 = 1;
const NF_INET_INGRESS: u32 = 5;
const NFTA_DEVICE_PREFIX: u16 = 2;

pub(super) struct Nftables {
    channel: Channel,
    module: Module,
    generation: Option<u32>,
    /// Compared too, because a table that goes with its owner's socket starts no new generation.
    tables: Vec<Table>,
}

#[derive(PartialEq)]
struct Table {
    family: Family,
    name: String,
    is_dormant: bool,
}

struct BaseChain {
    family: Family,
    table: String,
    name: String,
    /// "filter", "nat" or "route".
    kind: String,
    hook: u32,
    devices: Vec<Device>,
    drops_by_policy: bool,
}

enum Device {
    Named(String),
    StartingWith(String),
}

impl Nftables {
    pub(super) fn new() -> Self {
        Self {
            channel: Channel::new(NETLINK_NETFILTER),
            module: Module::new("/sys/module/nf_tables"),
            generation: None,
            tables: Vec::new(),
        }
    }
}

impl Subsystem for Nftables {
    fn has_changed(&mut self) -> io::Result<bool> {
        let attributes = Vec::new();
        let message = NfTablesMessage::GetGen(GenMessage { attributes });
        let channel = &mut self.channel;
        let get = || channel.get(request(Family::Unspec, message), read_generation);
        let generation = self.module.request(&NFNETLINK_MISSING, get)?;
        let mut tables = Vec::new();
        if generation.is_some() {
            let all = NfTablesMessage::GetTable(TableMessage { attributes: vec![] });
            tables = channel.dump(request(Family::Unspec, all), Table::read)?;
        }
        let last_generation = mem::replace(&mut self.generation, generation);
        let last_tables = mem::replace(&mut self.tables, tables);
        Ok(last_generation != generation || last_tables != self.tables)
    }

    fn scan(&mut self, devices: &DeviceNames) -> io::Result<Vec<FilterHook>> {
        let mut found = Vec::new();
        if self.tables.is_empty() {
            return Ok(found);
        }
        let all = NfTablesMessage::GetChain(ChainMessage { attributes: vec![] });
        let all = request(Family::Unspec, all);
        for chain in self.channel.dump(all, BaseChain::read)? {
            let places = chain.places(devices);
            let is_its_table = |it: &&Table| it.family == chain.family && it.name == chain.table;
            let table = self.tables.iter().find(is_its_table);
            if !places.is_empty()
                && table.is_some_and(|it| !it.is_dormant)
                && (chain.drops_by_policy || rules::has_foreign_rule(&mut self.channel, &chain)?)
            {
                found.extend(places.into_iter().map(|place| chain.to_hook(place)));
            }
        }
        if !hook::any_everywhere(&found) {
            found.extend(rules::find_conntrack_user(&mut self.channel)?);
        }
        Ok(found)
    }
}

fn request(family: Family, message: NfTablesMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message)
}

fn read_generation(message: NetfilterMessage) -> Option<u32> {
    let NfTables(NfTablesMessage::NewGen(generation)) = message.inner else {
        return None;
    };
    generation.attributes.iter().find_map(|it| match it {
        GenAttribute::Id(id) => Some(*id),
        _ => None,
    })
}

/// The name that `nft` uses. The arp family has none here, since it sees no IP packets.
fn family_name(family: Family) -> Option<&'static str> {
    match family {
        Family::IPv4 => Some("ip"),
        Family::IPv6 => Some("ip6"),
        Family::Inet => Some("inet"),
        Family::NetDev => Some("netdev"),
        Family::Bridge => Some("bridge"),
        _ => None,
    }
}

impl Table {
    fn read(message: NetfilterMessage) -> Option<Self> {
        let NfTables(NfTablesMessage::NewTable(table)) = message.inner else {
            return None;
        };
        let (mut name, mut is_dormant) = (String::new(), false);
        for attribute in table.attributes {
            match attribute {
                TableAttribute::Name(text) => name = text,
                TableAttribute::Flags(flags) => is_dormant = flags.contains(TableFlags::Dormant),
                _ => {}
            }
        }
        Some(Self {
            family: message.header.family,
            name,
            is_dormant,
        })
    }
}

impl BaseChain {
    /// `None` for a chain without a hook.
    fn read(message: NetfilterMessage) -> Option<Self> {
        let NfTables(NfTablesMessage::NewChain(chain)) = message.inner else {
            return None;
        };
        let (mut table, mut name, mut kind) = Default::default();
        let (mut hook, mut devices, mut drops_by_policy) = (None, Vec::new(), false);
        for attribute in chain.attributes {
            match attribute {
                ChainAttribute::Table(text) => table = text,
                ChainAttribute::Name(text) => name = text,
                ChainAttribute::Type(text) => kind = text,
                ChainAttribute::Policy(verdict) => {
                    drops_by_policy = verdict != libc::NF_ACCEPT as u32
                }
                ChainAttribute::Hook(parts) => {
                    for part in parts {
                        match part {
                            Hook::Number(number) => hook = Some(number.into()),
                            Hook::NetDeviceName(name) => devices.push(Device::Named(name)),
                            Hook::NetDevices(list) => devices.extend(list.iter().map(Device::read)),
                            _ => {}
                        }
                    }
                }
                _ => {}
            }
        }
        Some(Self {
            family: message.header.family,
            table,
            name,
            kind,
            hook: hook?,
            devices,
            drops_by_policy,
        })
    }

    fn places(&self, devices: &DeviceNames) -> Vec<Place> {
        let on_device = match (self.family, self.hook) {
            (Family::NetDev, NF_NETDEV_INGRESS) | (Family::Inet, NF_INET_INGRESS) => Place::Ingress,
            (Family::NetDev, NF_NETDEV_EGRESS) => Place::Egress,
            (Family::IPv4 | Family::IPv6 | Family::Inet, _) => return vec![Place::Everywhere],
            // The frames of an accelerated port never cross a bridge.
            _ => return Vec::new(),
        };
        devices
            .iter()
            .filter(|(_, name)| self.devices.iter().any(|device| device.matches(name)))
            .map(|(&index, _)| on_device(index))
            .collect()
    }

    fn to_hook(&self, place: Place) -> FilterHook {
        let family = family_name(self.family).unwrap_or_default();
        let (table, chain) = (&self.table, &self.name);
        let what = format_args!("the nftables chain `{family} {table} {chain}`");
        FilterHook::new(place, what)
            .nat_if(self.kind == "nat")
            .allowing_offload_if(place == Place::Everywhere)
    }
}

impl Device {
    fn read(attribute: &DefaultNla) -> Self {
        let name = rules::text(&nla_value(attribute));
        match attribute.kind() {
            NFTA_DEVICE_PREFIX => Self::StartingWith(name),
            _ => Self::Named(name),
        }
    }

    fn matches(&self, device: &str) -> bool {
        match self {
            Self::Named(name) => device == name,
            Self::StartingWith(prefix) => device.starts_with(prefix),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Debian's `nft` cannot write a wildcard yet.
    #[test]
    fn only_a_wildcard_matches_longer_names() {
        let device = |kind| Device::read(&DefaultNla::new(kind, b"wan\0".into()));
        assert!(device(NFTA_DEVICE_PREFIX).matches("wan0"));
        assert!(!device(NFTA_DEVICE_PREFIX).matches("lan0"));
        assert!(device(1).matches("wan") && !device(1).matches("wan0"));
    }
}
