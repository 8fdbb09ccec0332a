//! Decodes tables and base chains, and the parts that rules and sets have in common.

use super::Attributes;
use crate::Family;
use crate::packet::{NFPROTO_IPV4, NFPROTO_IPV6};
use crate::xt::text;

const NFPROTO_INET: u8 = 1;
const NFTA_TABLE_NAME: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFT_TABLE_F_DORMANT: u32 = 1;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
const NFTA_HOOK_DEV: u16 = 3;
const NFTA_HOOK_DEVS: u16 = 4;
const NFTA_DEVICE_PREFIX: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_RULE_USERDATA: u16 = 7;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_SET_EXPR: u16 = 17;
const NFTA_SET_EXPRESSIONS: u16 = 18;
const NF_ACCEPT: u32 = 1;

#[derive(Debug, PartialEq, Eq)]
pub struct Table {
    /// An `NFPROTO_*` number.
    pub family: u8,
    pub name: String,
    pub is_dormant: bool,
}

pub struct BaseChain {
    /// An `NFPROTO_*` number.
    pub family: u8,
    pub table: String,
    pub name: String,
    pub is_nat: bool,
    pub hook: u32,
    pub priority: i32,
    pub drops_by_policy: bool,
    /// The names of the devices that the hook is on. With `true`, a name is only a prefix.
    devices: Vec<(String, bool)>,
}

impl Table {
    pub fn parse(message: &[u8]) -> Option<Self> {
        let table = Attributes::of_message(message);
        Some(Self {
            family: *message.first()?,
            name: table.get(NFTA_TABLE_NAME)?.as_text(),
            is_dormant: table.u32(NFTA_TABLE_FLAGS).unwrap_or(0) & NFT_TABLE_F_DORMANT != 0,
        })
    }

    /// `None` unless the table's chains can be on IP hooks.
    pub(super) fn ip_family(&self) -> Option<Family> {
        match self.family {
            NFPROTO_INET => Some(Family::Inet),
            NFPROTO_IPV4 => Some(Family::Ip),
            NFPROTO_IPV6 => Some(Family::Ip6),
            _ => None,
        }
    }
}

impl BaseChain {
    /// `None` for a chain without a hook.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let chain = Attributes::of_message(message);
        let hook = chain.get(NFTA_CHAIN_HOOK)?;
        let listed = hook.get(NFTA_HOOK_DEVS).unwrap_or_default().iter();
        let listed = listed.map(|(kind, name)| (name.as_text(), kind == NFTA_DEVICE_PREFIX));
        let single = hook.get(NFTA_HOOK_DEV).map(|name| (name.as_text(), false));
        Some(Self {
            family: *message.first()?,
            table: chain.text(NFTA_CHAIN_TABLE),
            name: chain.text(NFTA_CHAIN_NAME),
            is_nat: chain.text(NFTA_CHAIN_TYPE) == "nat",
            hook: hook.u32(NFTA_HOOK_HOOKNUM)?,
            priority: hook.u32(NFTA_HOOK_PRIORITY).unwrap_or(0).cast_signed(),
            drops_by_policy: chain.u32(NFTA_CHAIN_POLICY).unwrap_or(NF_ACCEPT) != NF_ACCEPT,
            devices: listed.chain(single).collect(),
        })
    }

    pub fn is_in(&self, table: &Table) -> bool {
        self.family == table.family && self.table == table.name
    }

    pub fn is_on_device(&self, device: &str) -> bool {
        (self.devices.iter()).any(|(name, is_prefix)| match is_prefix {
            true => device.starts_with(name),
            false => device == name,
        })
    }
}

/// A rule's expressions.
pub fn expressions(rule: &[u8]) -> impl Iterator<Item = Attributes<'_>> {
    let list = Attributes::of_message(rule).get(NFTA_RULE_EXPRESSIONS);
    list.unwrap_or_default().iter().map(|it| it.1)
}

/// The expressions that a set gives each of its elements.
pub fn set_expressions(set: &[u8]) -> impl Iterator<Item = Attributes<'_>> {
    one_or_many(
        Attributes::of_message(set),
        NFTA_SET_EXPR,
        NFTA_SET_EXPRESSIONS,
    )
}

pub(super) fn one_or_many(
    owner: Attributes<'_>,
    one: u16,
    many: u16,
) -> impl Iterator<Item = Attributes<'_>> {
    let list = owner.get(many).unwrap_or_default().iter().map(|it| it.1);
    list.chain(owner.get(one))
}

pub fn expression_name(expression: Attributes) -> String {
    expression.text(NFTA_EXPR_NAME)
}

/// A rule's user data is a list of entries, each with a byte for its type and one for its length.
pub fn comment(rule: &[u8]) -> Option<String> {
    const NFTNL_UDATA_RULE_COMMENT: u8 = 0;
    let mut rest = Attributes::of_message(rule)
        .get(NFTA_RULE_USERDATA)?
        .bytes();
    loop {
        let (&[kind, len], after) = rest.split_first_chunk()?;
        let (value, after) = after.split_at_checked(len.into())?;
        if kind == NFTNL_UDATA_RULE_COMMENT {
            return Some(text(value));
        }
        rest = after;
    }
}
