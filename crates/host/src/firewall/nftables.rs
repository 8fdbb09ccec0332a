//! Sends the requests of nftables, and finds the base chains that have rules or a drop policy.
//! This covers iptables-nft.

#[cfg(test)]
mod fuzz;
mod rules;

use std::collections::BTreeSet;
use std::ops::ControlFlow::Continue;
use std::{io, mem};

use netlink_packet_core::{DefaultNla, NLM_F_ACK, NLM_F_DUMP};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily as Family,
    NetfilterSubsystem,
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use tightwire_ruleset::RuleSet;
use tightwire_ruleset::nftables::{Attributes, BaseChain, Request, Table, Visitor};

use super::devices::DeviceNames;
use super::scan::Subsystem;
use super::{FilterHook, Place, hook};
use crate::netlink::{Channel, Module, NFNETLINK_MISSING};

const NF_NETDEV_INGRESS: u32 = 0;
const NF_NETDEV_EGRESS: u32 = 1;
const NF_INET_INGRESS: u32 = 5;
const NFTA_GEN_ID: u16 = 1;
const NFNL_BATCH_GENID: u16 = 1;

pub(super) struct Nftables {
    channel: Channel,
    module: Module,
    generation: Option<u32>,
    /// Compared too, because a table that goes with its owner's socket starts no new generation.
    tables: Vec<Table>,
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

    /// Returns once Linux has applied all of the generation that [`Subsystem::has_changed`] last
    /// found. This also waits for a transaction that another program has begun since.
    ///
    /// A commit starts its generation first. Until it ends, policies and table flags are the old
    /// ones, and a request by name finds a replaced table, whose chains look empty.
    pub(super) fn wait_for_commit(&mut self) -> io::Result<()> {
        let Some(generation) = self.generation else {
            return Ok(());
        };
        match self.channel.change(outdated_batch(generation)) {
            Err(error) if error.raw_os_error() == Some(libc::ERESTART) => Ok(()),
            outcome => outcome,
        }
    }

    fn hooks(&mut self, devices: &DeviceNames) -> io::Result<Vec<FilterHook>> {
        let mut found = Vec::new();
        if self.tables.is_empty() {
            return Ok(found);
        }
        for chain in self.base_chains()? {
            let places = places(&chain, devices);
            if !places.is_empty()
                && (self.tables.iter()).any(|table| chain.is_in(table) && !table.is_dormant)
                && (chain.drops_by_policy || rules::has_foreign_rule(&mut self.channel, &chain)?)
            {
                found.extend(places.into_iter().map(|place| to_hook(&chain, place)));
            }
        }
        if !hook::any_everywhere(&found) {
            found.extend(rules::find_conntrack_user(&mut self.channel)?);
        }
        Ok(found)
    }

    fn base_chains(&mut self) -> io::Result<Vec<BaseChain>> {
        let mut chains = Vec::new();
        if !self.tables.is_empty() {
            let read = |chain: &[u8]| chains.extend(BaseChain::parse(chain));
            (self.channel).for_each(request_all(libc::NFT_MSG_GETCHAIN), read)?;
        }
        Ok(chains)
    }

    /// Adds the tables that [`Subsystem::has_changed`] last found.
    pub(super) fn read_into(&mut self, rules: &mut RuleSet) -> io::Result<()> {
        let chains = self.base_chains()?;
        for table in &self.tables {
            let mut source = |wanted: Request, visit: Visitor| {
                let (kind, name, flags) = match wanted {
                    Request::Rules(chain) => (libc::NFT_MSG_GETRULE, chain, NLM_F_DUMP),
                    Request::Set(set) => (libc::NFT_MSG_GETSET, set, NLM_F_ACK),
                    Request::Elements(set) => (libc::NFT_MSG_GETSETELEM, set, NLM_F_DUMP),
                };
                if [&*table.name, name].into_iter().any(is_not_utf8) {
                    return Err(io::Error::other(
                        "a table, chain or set has a name that is not UTF-8",
                    ));
                }
                // A dump is empty if its first rule does not fit, and Linux gives a socket large
                // buffers only after its first read.
                if !self.channel.is_open() {
                    generation(&mut self.channel)?;
                }
                let request = request(kind, table.family, &[&table.name, name]);
                self.channel.visit(request, flags, visit).map(drop)
            };
            rules.add_nftables(table, &chains, &mut source)?;
        }
        Ok(())
    }
}

impl Subsystem for Nftables {
    fn has_changed(&mut self) -> io::Result<bool> {
        let channel = &mut self.channel;
        let generation = (self.module).request(&NFNETLINK_MISSING, || generation(channel))?;
        let mut tables = Vec::new();
        if generation.is_some() {
            let read = |table: &[u8]| tables.extend(Table::parse(table));
            channel.for_each(request_all(libc::NFT_MSG_GETTABLE), read)?;
        }
        let last_generation = mem::replace(&mut self.generation, generation);
        let last_tables = mem::replace(&mut self.tables, tables);
        Ok(last_generation != generation || last_tables != self.tables)
    }

    /// Waits for the commit only if the result could open the fast path somewhere, because a wait
    /// behind another program's long transaction would delay new hooks.
    fn scan(
        &mut self,
        devices: &DeviceNames,
        last: Option<&[FilterHook]>,
    ) -> io::Result<Vec<FilterHook>> {
        let places = |hooks: &[FilterHook]| BTreeSet::from_iter(hooks.iter().map(|it| it.place));
        if let Some(last) = last {
            let found = self.hooks(devices)?;
            if places(last).is_subset(&places(&found)) {
                return Ok(found);
            }
        }
        self.wait_for_commit()?;
        self.hooks(devices)
    }
}

/// The start of a transaction for another generation than `current`. Linux takes the commit mutex
/// to compare the two, and then refuses the transaction.
fn outdated_batch(current: u32) -> NetfilterMessage {
    // Zero stands for any generation.
    let outdated = if current > 1 { current - 1 } else { u32::MAX };
    let id = DefaultNla::new(NFNL_BATCH_GENID, outdated.to_be_bytes().into());
    let message = NetfilterMessageInner::Other {
        subsys: NetfilterSubsystem::None,
        message_type: libc::NFNL_MSG_BATCH_BEGIN as u8,
        attributes: vec![id],
    };
    let subsystem = u8::from(NetfilterSubsystem::NfTables).into();
    NetfilterMessage::new(NetfilterHeader::new(Family::Unspec, 0, subsystem), message)
}

/// In each of our requests, the first attribute names a table and the second a chain or a set.
fn request(kind: i32, family: u8, names: &[&str]) -> NetfilterMessage {
    let attribute =
        |(name, kind): (&&str, u16)| DefaultNla::new(kind, [name.as_bytes(), &[0]].concat());
    let message = NetfilterMessageInner::Other {
        subsys: NetfilterSubsystem::NfTables,
        message_type: kind as u8,
        attributes: names.iter().zip(1..).map(attribute).collect(),
    };
    NetfilterMessage::new(NetfilterHeader::new(family.into(), 0, 0), message)
}

/// Such a name cannot be sent back, and Linux dumps a chain that it does not know as an empty one.
fn is_not_utf8(name: &str) -> bool {
    name.contains(char::REPLACEMENT_CHARACTER)
}

fn request_all(kind: i32) -> NetfilterMessage {
    request(kind, Family::Unspec.into(), &[])
}

fn generation(channel: &mut Channel) -> io::Result<u32> {
    let mut generation = None;
    let read = |reply: &[u8]| {
        generation = Attributes::of_message(reply).u32(NFTA_GEN_ID);
        Continue::<()>(())
    };
    channel.visit(request_all(libc::NFT_MSG_GETGEN), NLM_F_ACK, read)?;
    generation.ok_or_else(|| io::Error::other("the kernel's reply is incomplete"))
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

fn places(chain: &BaseChain, devices: &DeviceNames) -> Vec<Place> {
    let on_device = match (chain.family.into(), chain.hook) {
        (Family::NetDev, NF_NETDEV_INGRESS) | (Family::Inet, NF_INET_INGRESS) => Place::Ingress,
        (Family::NetDev, NF_NETDEV_EGRESS) => Place::Egress,
        (Family::IPv4 | Family::IPv6 | Family::Inet, _) => return vec![Place::Everywhere],
        (Family::Bridge, hook) => return vec![Place::of_bridge_hook(hook)],
        _ => return Vec::new(),
    };
    let devices = devices.iter().filter(|(_, name)| chain.is_on_device(name));
    devices.map(|(&index, _)| on_device(index)).collect()
}

fn to_hook(chain: &BaseChain, place: Place) -> FilterHook {
    let family = family_name(chain.family.into()).unwrap_or_default();
    let what = format_args!(
        "the nftables chain `{family} {} {}`",
        chain.table, chain.name
    );
    (FilterHook::new(place, what).nat_if(chain.is_nat))
        .allowing_offload_if(place == Place::Everywhere)
}
