//! Decodes the tables of iptables-legacy and ip6tables-legacy, as `getsockopt` returns them.
//!
//! The layouts are from `linux/netfilter_ipv4/ip_tables.h` and `linux/netfilter_ipv6/ip6_tables.h`.

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;

use std::{array, io, iter};

use rustc_hash::FxHashMap;

use crate::rule::{Action, ChainId, End, Field, Rule, Test, Truth, Value, Verdict};
use crate::rule_set::{Attachment, Hook, MAX_RULES, check_limit, invalid};
use crate::xt::{Extension, Fields, text};
use crate::{ChainRef, Family, RuleSet, Tool};

const NF_INET_NUMHOOKS: usize = Hook::ALL.len();
/// The size of `ipt_getinfo` after the name: the valid hooks, two offsets for each, and two sizes.
pub const INFO_BYTES: usize = 4 * (1 + 2 * NF_INET_NUMHOOKS + 2);
/// The size of `xt_entry_match` and `xt_entry_target`: a length, a name and a revision.
const EXTENSION_HEADER: usize = 32;
const IFNAMSIZ: usize = 16;
/// The size of `xt_counters`, which ends an entry's fixed part.
const COUNTERS: usize = 16;

// The verdicts of the standard target. Any other that is not negative is an offset to jump to.
const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;

/// What `IPT_SO_GET_INFO` tells about a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Info {
    /// For each hook with a chain, the offsets of the chain's first entry and of its policy.
    chains: [Option<(usize, usize)>; NF_INET_NUMHOOKS],
    /// The size of all entries, in bytes.
    pub size: usize,
}

/// A copy of a table. Two copies are equal if only their counters differ.
#[derive(PartialEq, Eq)]
pub struct Table {
    is_ipv4: bool,
    name: String,
    info: Info,
    entries: Vec<u8>,
}

/// `ipt_entry` or `ip6t_entry`.
#[derive(Clone, Copy)]
struct Entry<'a> {
    offset: usize,
    end: usize,
    fixed: Fields<'a>,
    matches: &'a [u8],
    target: &'a [u8],
}

impl Info {
    pub fn parse(bytes: &[u8; INFO_BYTES]) -> Self {
        let word = |index: usize| Fields(bytes).u32(4 * index).unwrap_or(0) as usize;
        let chain = |hook| (word(1 + hook), word(1 + NF_INET_NUMHOOKS + hook));
        Self {
            chains: array::from_fn(|hook| (word(0) & 1 << hook != 0).then(|| chain(hook))),
            size: word(INFO_BYTES / 4 - 1),
        }
    }

    pub fn has_rule_in_built_in_chain(&self) -> bool {
        (self.chains.iter().flatten()).any(|(start, policy)| start != policy)
    }
}

/// The offset of an entry's field `target_offset`, and the size of the entry's fixed part.
fn layout(is_ipv4: bool) -> (usize, usize) {
    if is_ipv4 { (88, 112) } else { (140, 168) }
}

impl<'a> Entry<'a> {
    fn at(entries: &'a [u8], offset: usize, is_ipv4: bool) -> Option<Self> {
        let (rest, (offsets, fixed)) = (Fields(entries.get(offset..)?), layout(is_ipv4));
        let (target, len) = (rest.u16(offsets)?.into(), rest.u16(offsets + 2)?.into());
        Some(Self {
            offset,
            end: offset + len,
            fixed: Fields(rest.0.get(..fixed)?),
            matches: rest.0.get(fixed..target)?,
            target: rest.0.get(target..len)?,
        })
    }

    /// The name and the data of the target.
    fn target(&self) -> Option<(&'a [u8], &'a [u8])> {
        let (header, data) = self.target.split_at_checked(EXTENSION_HEADER)?;
        Some((&header[2..], data))
    }

    /// The entry that heads a user's chain has the chain's name. Such an entry ends the table too.
    fn chain_name(&self) -> Option<String> {
        let (name, data) = self.target()?;
        name.starts_with(b"ERROR\0").then(|| text(data))
    }

    fn standard_verdict(&self) -> Option<i32> {
        let (_, data) = self.target().filter(|(name, _)| name[0] == 0)?;
        Fields(data).u32(0).map(u32::cast_signed)
    }
}

impl Table {
    /// `entries` is what `IPT_SO_GET_ENTRIES` returns after its header.
    pub fn new(is_ipv4: bool, name: &str, info: Info, mut entries: Vec<u8>) -> Self {
        let (mut offset, (_, fixed)) = (0, layout(is_ipv4));
        while let Some(Entry { end, .. }) = Entry::at(&entries, offset, is_ipv4) {
            entries[offset + fixed - COUNTERS..][..COUNTERS].fill(0);
            offset = end;
        }
        Self {
            is_ipv4,
            name: name.into(),
            info,
            entries,
        }
    }

    fn family(&self) -> Family {
        if self.is_ipv4 {
            Family::Ip
        } else {
            Family::Ip6
        }
    }

    fn entry(&self, offset: usize) -> Option<Entry<'_>> {
        Entry::at(&self.entries, offset, self.is_ipv4)
    }

    fn entries_from(&self, offset: usize) -> impl Iterator<Item = Entry<'_>> {
        iter::successors(self.entry(offset), |it| self.entry(it.end))
    }

    /// Whether every policy accepts, and no chain has a rule. Such a table has a policy for each
    /// built-in chain, a head and a tail for each other chain, and an end.
    pub fn is_empty(&self) -> bool {
        let policies = self.info.chains.iter().flatten().map(|it| it.1);
        let verdict = |offset| self.entry(offset)?.standard_verdict();
        let heads = self
            .entries_from(0)
            .filter_map(|it| it.chain_name())
            .count();
        policies.clone().all(|it| verdict(it) == Some(ACCEPT))
            && self.entries_from(0).count() + 1 == policies.count() + 2 * heads
    }
}

impl RuleSet {
    /// Adds a table other than `nat`. After a failure, the rule set must not be used.
    pub fn add_legacy(&mut self, table: &Table) -> io::Result<()> {
        let priority = match table.name.as_str() {
            "raw" => -300,
            "mangle" => -150,
            "filter" => 0,
            "security" => 50,
            _ if table.is_empty() => return Ok(()),
            name => return Err(invalid(format!("the table {name:?} is unknown"))),
        };
        let mut decoder = Decoder {
            table,
            user_chains: FxHashMap::default(),
            needs_conntrack: false,
        };
        // Each chain's name, first entry and policy. The end of the table heads no chain.
        let heads = table
            .entries_from(0)
            .filter(|it| it.end < table.entries.len());
        let mut chains =
            Vec::from_iter(heads.filter_map(|it| Some((it.chain_name()?, it.end, None))));
        let ids = self.chains.len()..;
        (decoder.user_chains).extend(chains.iter().map(|it| it.1).zip(ids));
        let damaged = || invalid(format!("the table {:?} is damaged", table.name));
        let mut bases = Vec::new();
        for ((hook, name), offsets) in Hook::ALL.into_iter().zip(table.info.chains) {
            let Some((start, policy)) = offsets else {
                continue;
            };
            let verdict = table.entry(policy).and_then(|it| it.standard_verdict());
            let verdict = verdict.filter(|it| [ACCEPT, DROP].contains(it));
            let base = Attachment {
                chain: self.chains.len() + chains.len(),
                priority,
                drops_by_policy: verdict.ok_or_else(damaged)? == DROP,
            };
            bases.push((hook, base));
            chains.push((name.into(), start, Some(policy)));
        }
        for (name, start, policy) in chains {
            let rules = decoder.chain(start, policy).ok_or_else(damaged)?;
            self.rule_count += rules.len();
            check_limit(self.rule_count, MAX_RULES, "rules")?;
            let name = ChainRef {
                tool: Tool::IptablesLegacy,
                family: table.family(),
                table: table.name.clone(),
                name,
            };
            self.add_chain(name, rules);
        }
        for (hook, base) in bases {
            self.attach(table.family(), hook, base);
        }
        if decoder.needs_conntrack {
            self.require_conntrack(table.family());
        }
        Ok(())
    }
}

struct Decoder<'a> {
    table: &'a Table,
    /// By the offset of their first rule.
    user_chains: FxHashMap<usize, ChainId>,
    needs_conntrack: bool,
}

impl Decoder<'_> {
    /// A built-in chain ends before its policy, and a user's with its first plain `RETURN`.
    fn chain(&mut self, start: usize, policy: Option<usize>) -> Option<Vec<Rule>> {
        let mut rules = Vec::new();
        for entry in self.table.entries_from(start) {
            if Some(entry.offset) == policy {
                return Some(rules);
            }
            entry.chain_name().is_none().then_some(())?;
            let rule = self.rule(entry)?;
            let is_tail = entry.standard_verdict() == Some(RETURN) && rule.steps.len() == 1;
            if policy.is_none() && is_tail {
                return Some(rules);
            }
            rules.push(rule);
        }
        None
    }

    fn rule(&mut self, entry: Entry) -> Option<Rule> {
        let mut rule = Rule::default();
        let is_goto = self.add_header_tests(entry.fixed, &mut rule)?;
        let mut matches = entry.matches;
        while !matches.is_empty() {
            let extension = matches.split_off(..usize::from(Fields(matches).u16(0)?))?;
            self.add_extension(extension, |it| it.add_match(&mut rule))?;
        }
        let verdict = match entry.standard_verdict() {
            None => {
                self.add_extension(entry.target, |it| it.add_target(&mut rule))?;
                return Some(rule);
            }
            Some(ACCEPT) => Verdict::Accept,
            Some(DROP) => Verdict::Drop,
            Some(RETURN) => Verdict::Return,
            // A rule without a target jumps to the next rule.
            Some(offset) if offset as usize == entry.end => return Some(rule),
            Some(offset) => match self.user_chains.get(&(offset as usize)) {
                Some(&chain) if is_goto => Verdict::Goto(chain),
                Some(&chain) => Verdict::Jump(chain),
                None => Verdict::Unknown,
            },
        };
        rule.push(Action::Verdict(verdict), "-j");
        Some(rule)
    }

    fn add_extension(&mut self, bytes: &[u8], add: impl FnOnce(&Extension)) -> Option<()> {
        let (&[_, _, ref name @ .., revision], info) =
            bytes.split_first_chunk::<EXTENSION_HEADER>()?;
        let extension = Extension {
            name: &text(name),
            revision: revision.into(),
            info: Fields(info),
            family: self.table.family(),
        };
        self.needs_conntrack |= extension.needs_conntrack();
        add(&extension);
        Some(())
    }

    /// Decodes `ipt_ip` or `ip6t_ip6`, and returns whether the rule has `--goto`.
    fn add_header_tests(&self, fixed: Fields, rule: &mut Rule) -> Option<bool> {
        const IPT_F_FRAG: u8 = 0x01;
        const IP6T_F_PROTO: u8 = 0x01;
        const IPT_INV_FRAG: u8 = 0x20;
        const XT_INV_PROTO: u8 = 0x40;
        let is_ipv4 = self.table.is_ipv4;
        let (len, flags_at, goto) = if is_ipv4 {
            (4, 82, 0x02)
        } else {
            (16, 131, 0x04)
        };
        let (flags, inverted) = (fixed.u8(flags_at)?, fixed.u8(flags_at + 1)?);
        let devices = 4 * len;
        for (value, offset, len, invert, label) in [
            (Value::address(End::Source, is_ipv4), 0, len, 0x08, "-s"),
            (
                Value::address(End::Destination, is_ipv4),
                len,
                len,
                0x10,
                "-d",
            ),
            (Field::InputName.into(), devices, IFNAMSIZ, 0x01, "-i"),
            (
                Field::OutputName.into(),
                devices + IFNAMSIZ,
                IFNAMSIZ,
                0x02,
                "-o",
            ),
        ] {
            // Each pair of fields is followed by its pair of masks.
            let (expected, mask) = (fixed.raw(offset, len)?, fixed.raw(offset + 2 * len, len)?);
            if mask != 0 || inverted & invert != 0 {
                let test = value.masked(mask, 0).equals(expected & mask);
                rule.test(test.inverted_if(inverted & invert != 0), label);
            }
        }
        let protocol = fixed.u16(devices + 4 * IFNAMSIZ)?;
        if protocol != 0 && (is_ipv4 || flags & IP6T_F_PROTO != 0) {
            let test = Value::from(Field::L4Proto).equals(protocol.into());
            rule.test(test.inverted_if(inverted & XT_INV_PROTO != 0), "-p");
        }
        if is_ipv4 && (flags & IPT_F_FRAG != 0) != (inverted & IPT_INV_FRAG != 0) {
            rule.test(Test::Fixed(Truth::False), "-f");
        }
        Some(flags & goto != 0)
    }
}
