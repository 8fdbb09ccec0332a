//! Reads the comments and expression names of nftables rules, sets and objects.

use std::io;

use netlink_packet_netfilter::NetfilterProtoFamily as Family;
use tightwire_ruleset::nftables::{
    Attributes, BaseChain, comment, expression_name, expressions, set_expressions,
};

use super::{family_name, request, request_all};
use crate::firewall::FilterHook;
use crate::netlink::Channel;
use crate::provision::RULE_COMMENT;

/// `NFTA_RULE_TABLE`, `NFTA_SET_TABLE` and `NFTA_OBJ_TABLE` all have this number.
const NFTA_TABLE: u16 = 1;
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
    if super::is_not_utf8(&chain.table) || super::is_not_utf8(&chain.name) {
        return Ok(true);
    }
    let rules = request(
        libc::NFT_MSG_GETRULE,
        chain.family,
        &[&chain.table, &chain.name],
    );
    let foreign = |rule: &[u8]| (!is_ours(rule)).then_some(());
    let found = channel.find(rules, foreign)?;
    Ok(found.is_some())
}

/// A rule, set or object turns on connection tracking as soon as it exists, even in a chain that
/// nothing jumps to, in a dormant table or in the bridge family.
pub(super) fn find_conntrack_user(channel: &mut Channel) -> io::Result<Option<FilterHook>> {
    let kinds = [
        libc::NFT_MSG_GETRULE,
        libc::NFT_MSG_GETSET,
        libc::NFT_MSG_GETOBJ,
    ];
    for (kind, may_track) in kinds.into_iter().zip(MAY_TRACK) {
        let read = |entry: &[u8]| may_track(entry).then(|| name_table(entry))?;
        if let Some(hook) = channel.find(request_all(kind), read)? {
            return Ok(Some(hook));
        }
    }
    Ok(None)
}

/// Whether a rule, a set and an object may turn on connection tracking, in that order.
pub(super) const MAY_TRACK: [fn(&[u8]) -> bool; 3] = [
    |rule| expressions(rule).any(may_track),
    |set| set_expressions(set).any(may_track),
    |object| {
        let kind = Attributes::of_message(object).u32(NFTA_OBJ_TYPE);
        !kind.is_some_and(|kind| STATELESS_OBJECTS.contains(&kind))
    },
];

fn may_track(expression: Attributes) -> bool {
    !STATELESS_EXPRESSIONS.contains(&expression_name(expression).as_str())
}

/// Blames the entry's table for connection tracking, unless its family cannot track connections.
pub(super) fn name_table(entry: &[u8]) -> Option<FilterHook> {
    let family = Family::from(*entry.first()?);
    let family = family_name(family).filter(|_| family != Family::NetDev)?;
    let table = Attributes::of_message(entry).text(NFTA_TABLE);
    Some(FilterHook::offloadable(format_args!(
        "connection tracking for the nftables table `{family} {table}`"
    )))
}

pub(super) fn is_ours(rule: &[u8]) -> bool {
    comment(rule).is_some_and(|comment| comment == RULE_COMMENT)
}
