//! Reads, adds and deletes policy routing rules.

use std::io;

use arrayvec::ArrayString;
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{DelRule, GetRule, NewRule};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage};

use super::{Netlink, PROTOCOL, family, unspecified};

/// A rule with `iif lo` matches the packets that the host itself sends.
const LOOPBACK: &str = "lo";

/// Our rules have the protocol `kernel`, as an operator's rules may. They are recognised by a
/// `suppress_ifgroup` with this group, which has no effect since no device is in the group.
const OUR_IFGROUP: u32 = 116_116_116;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    pub ipv4: bool,
    /// Without a priority, a new rule goes before all rules except the local table's.
    pub priority: Option<u32>,
    pub selector: Selector,
    /// `None` if the rule's action is not a table lookup.
    pub table: Option<u32>,
    /// The rule ignores a route whose prefix is no longer than this.
    pub suppress_prefix_len: Option<u8>,
    pub protocol: u8,
    /// The rule has [`OUR_IFGROUP`].
    pub has_our_mark: bool,
}

/// The packets that a rule applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selector {
    All,
    /// All packets except those with this mark, which is not zero.
    NotMark(u32),
    /// No unmarked packet that is forwarded outside a VRF.
    NotForwarded,
    /// All packets to this prefix.
    To(IpNet),
    /// Some or all packets to this prefix.
    Within(IpNet),
    /// Some or all packets from this prefix.
    From(IpNet),
    /// Some or all packets to this prefix that arrive on the named device.
    Arriving(ArrayString<{ libc::IFNAMSIZ }>, IpNet),
}

impl Rule {
    pub(crate) fn is_ours(&self) -> bool {
        self.has_our_mark || self.protocol == PROTOCOL
    }

    pub fn read(message: RuleMessage) -> Option<Self> {
        let header = message.header;
        let any = unspecified(header.family)?;
        let mut rule = Self {
            ipv4: any.is_ipv4(),
            // Linux omits the attribute for priority 0.
            priority: Some(0),
            selector: Selector::All,
            table: Some(header.table.into()),
            suppress_prefix_len: None,
            protocol: 0,
            has_our_mark: false,
        };
        let (mut source, mut destination, mut mark, mut mask) = (any, any, 0, u32::MAX);
        let mut device = None;
        let (mut is_not_forwarded, mut is_narrower) = (false, header.tos != 0);
        for attribute in message.attributes {
            match attribute {
                RuleAttribute::Table(table) => rule.table = Some(table),
                RuleAttribute::SuppressPrefixLen(len) => {
                    rule.suppress_prefix_len = len.try_into().ok()
                }
                RuleAttribute::Protocol(protocol) => rule.protocol = protocol.into(),
                RuleAttribute::SuppressIfGroup(OUR_IFGROUP) => rule.has_our_mark = true,
                RuleAttribute::Priority(priority) => rule.priority = Some(priority),
                RuleAttribute::FwMark(value) => mark = value,
                RuleAttribute::FwMask(value) => mask = value,
                RuleAttribute::Oifname(_) | RuleAttribute::L3MDev(true) => is_not_forwarded = true,
                RuleAttribute::Iifname(name) => device = Some(ArrayString::from(&name).ok()?),
                RuleAttribute::Source(address) => source = address,
                RuleAttribute::Destination(address) => destination = address,
                _ => is_narrower = true,
            }
        }
        let source = IpNet::new(source, header.src_len).ok()?;
        let destination = IpNet::new(destination, header.dst_len).ok()?;
        let is_inverted = header.flags.contains(RuleFlags::Invert);
        let needs_mark = mark & mask != 0;
        rule.selector = match device {
            _ if is_inverted && needs_mark => Selector::NotMark(mark),
            _ if is_inverted => Selector::Within(IpNet::new(any, 0).ok()?),
            _ if needs_mark || is_not_forwarded => Selector::NotForwarded,
            Some(device) if &device == LOOPBACK => Selector::NotForwarded,
            _ if header.src_len > 0 => Selector::From(source),
            Some(device) => Selector::Arriving(device, destination),
            _ if is_narrower => Selector::Within(destination),
            _ if header.dst_len > 0 => Selector::To(destination),
            _ => Selector::All,
        };
        rule.table = rule.table.filter(|_| header.action == RuleAction::ToTable);
        Some(rule)
    }

    /// Encodes only the two kinds of rule that a full tunnel has.
    fn message(&self) -> RuleMessage {
        let mut message = RuleMessage::default();
        (message.header.family, message.header.action) = (family(self.ipv4), RuleAction::ToTable);
        let attributes = &mut message.attributes;
        attributes.push(RuleAttribute::Protocol(self.protocol.into()));
        if self.has_our_mark {
            attributes.push(RuleAttribute::SuppressIfGroup(OUR_IFGROUP));
        }
        attributes.extend(self.priority.map(RuleAttribute::Priority));
        attributes.extend(self.table.map(RuleAttribute::Table));
        let suppress = self.suppress_prefix_len.map(u32::from);
        attributes.extend(suppress.map(RuleAttribute::SuppressPrefixLen));
        if let Selector::NotMark(mark) = self.selector {
            attributes.push(RuleAttribute::FwMark(mark));
            message.header.flags = RuleFlags::Invert;
        }
        message
    }
}

impl Netlink {
    /// Returns the rules of each family in the order in which they apply.
    pub fn rules(&mut self) -> io::Result<Vec<Rule>> {
        self.dump(GetRule(RuleMessage::default()), |reply| match reply {
            NewRule(rule) => Rule::read(rule),
            _ => None,
        })
    }

    /// Linux refuses a duplicate only if the rule has a priority.
    pub(crate) fn add_rule(&mut self, rule: &Rule) -> io::Result<()> {
        let once = rule.priority.map_or(0, |_| NLM_F_EXCL);
        self.change(NewRule(rule.message()), NLM_F_CREATE | once)
    }

    pub(crate) fn delete_rule(&mut self, rule: &Rule) -> io::Result<()> {
        self.delete(DelRule(rule.message()))
    }
}
