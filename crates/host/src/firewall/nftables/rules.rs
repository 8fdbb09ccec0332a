//! Reads the comments and expression names of nftables rules, sets and objects.
//!
//! The attributes are read in place, since netlink-packet-netfilter panics on some rules and sets.

use std::io;

use netlink_packet_core::NlasIterator;
use netlink_packet_netfilter::NetfilterProtoFamily as Family;
use netlink_packet_netfilter::nftables::{NfTablesMessage, RuleAttribute, RuleMessage, SetMessage};

use super::{BaseChain, family_name, request};
use crate::firewall::FilterHook;
use crate::netlink::{Channel, find_nla};
use crate::provision::RULE_COMMENT;

/// The size of `struct nfgenmsg`, which begins with the family.
const NFGENMSG: usize = 4;
/// `NFTA_RULE_TABLE`, `NFTA_SET_TABLE` and `NFTA_OBJ_TABLE` all have this number.
const NFTA_TABLE: u16 = 1;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_RULE_USERDATA: u16 = 7;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_SET_EXPR: u16 = 17;
const NFTA_SET_EXPRESSIONS: u16 = 18;
const NFTA_OBJ_TYPE: u16 = 3;

/// Expressions that do not turn on connection tracking. Any other expression may.
const STATELESS_EXPRESSIONS: [&str; 15] = [
    "bitwise",
    "byteorder",
    "cmp",
    "counter",
    "exthdr",
    "fib",
    "immediate",
    "limit",
    "log",
    "lookup",
    "meta",
    "payload",
    "quota",
    "range",
    "reject",
];
/// Objects that do not: `NFT_OBJECT_COUNTER`, `NFT_OBJECT_QUOTA` and `NFT_OBJECT_LIMIT`.
const STATELESS_OBJECTS: [u32; 3] = [1, 2, 4];

/// Whether the chain has a rule that is not ours. `NFTA_CHAIN_USE` cannot tell, since it also
/// counts rules that are not yet committed.
pub(super) fn has_foreign_rule(channel: &mut Channel, chain: &BaseChain) -> io::Result<bool> {
    let attributes = vec![
        RuleAttribute::Table(chain.table.clone()),
        RuleAttribute::Chain(chain.name.clone()),
    ];
    let rules = NfTablesMessage::GetRule(RuleMessage { attributes });
    let foreign = |rule: &[u8]| (!is_ours(rule)).then_some(());
    let found = channel.find(request(chain.family, rules), foreign)?;
    Ok(found.is_some())
}

/// A rule, set or object turns on connection tracking as soon as it exists, even in a chain that
/// nothing jumps to, in a dormant table or in the bridge family.
pub(super) fn find_conntrack_user(channel: &mut Channel) -> io::Result<Option<FilterHook>> {
    let rules = NfTablesMessage::GetRule(RuleMessage { attributes: vec![] });
    let sets = NfTablesMessage::GetSet(SetMessage { attributes: vec![] });
    let objects = NfTablesMessage::GetObject(Vec::new());
    for (all, may_track) in [rules, sets, objects].into_iter().zip(MAY_TRACK) {
        let read = |entry: &[u8]| may_track(entry).then(|| name_table(entry))?;
        if let Some(hook) = channel.find(request(Family::Unspec, all), read)? {
            return Ok(Some(hook));
        }
    }
    Ok(None)
}

/// Whether a rule, a set and an object may turn on connection tracking, in that order.
pub(super) const MAY_TRACK: [fn(&[u8]) -> bool; 3] = [
    |rule| attribute(rule, NFTA_RULE_EXPRESSIONS).is_some_and(any_may_track),
    |set| {
        attribute(set, NFTA_SET_EXPR).is_some_and(may_track)
            || attribute(set, NFTA_SET_EXPRESSIONS).is_some_and(any_may_track)
    },
    |object| {
        let kind = attribute(object, NFTA_OBJ_TYPE).and_then(<[u8]>::first_chunk);
        !kind.is_some_and(|&kind| STATELESS_OBJECTS.contains(&u32::from_be_bytes(kind)))
    },
];

fn any_may_track(expressions: &[u8]) -> bool {
    NlasIterator::new(expressions).any(|it| it.map_or(true, |it| may_track(it.value())))
}

fn may_track(expression: &[u8]) -> bool {
    let name = text(find_nla(expression, NFTA_EXPR_NAME).unwrap_or_default());
    !STATELESS_EXPRESSIONS.contains(&name.as_str())
}

/// Blames the entry's table for connection tracking, unless its family cannot track connections.
pub(super) fn name_table(entry: &[u8]) -> Option<FilterHook> {
    let family = Family::from(*entry.first()?);
    let family = family_name(family).filter(|_| family != Family::NetDev)?;
    let table = text_attribute(entry, NFTA_TABLE);
    Some(FilterHook::offloadable(format_args!(
        "connection tracking for the nftables table `{family} {table}`"
    )))
}

/// `nft` stores a comment after a byte for its type and one for its length.
pub(super) fn is_ours(rule: &[u8]) -> bool {
    let comment = attribute(rule, NFTA_RULE_USERDATA).and_then(|data| data.get(2..));
    comment.is_some_and(|comment| text(comment) == RULE_COMMENT)
}

/// Returns a string attribute of an nfnetlink message, which is empty if the message lacks it.
pub(in crate::firewall) fn text_attribute(message: &[u8], kind: u16) -> String {
    text(attribute(message, kind).unwrap_or_default())
}

fn attribute(message: &[u8], kind: u16) -> Option<&[u8]> {
    find_nla(message.get(NFGENMSG..)?, kind)
}

pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}
