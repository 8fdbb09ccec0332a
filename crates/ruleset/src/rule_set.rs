//! Holds the decoded chains, and knows which of them each hook runs.

use std::io;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::index::Index;
use crate::rule::{Action, ChainId, Rule, Test, Verdict};
use crate::set::Set;
use crate::{ChainRef, Family};

/// The most rules, and the most chains, that base chains may reach.
pub(crate) const MAX_RULES: usize = 1 << 18;

/// `enum nf_inet_hooks`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

impl Hook {
    /// In the order of the kernel's numbers, each with the name of iptables' chain.
    pub const ALL: [(Self, &str); 5] = [
        (Self::Prerouting, "PREROUTING"),
        (Self::Input, "INPUT"),
        (Self::Forward, "FORWARD"),
        (Self::Output, "OUTPUT"),
        (Self::Postrouting, "POSTROUTING"),
    ];
}

/// A snapshot of a host's rules. The default has none.
#[derive(Debug, Default)]
pub struct RuleSet {
    pub(crate) chains: Vec<Chain>,
    pub(crate) sets: Vec<Set>,
    /// IPv6, and then IPv4.
    families: [FamilyRules; 2],
    pub(crate) rule_count: usize,
    pub(crate) element_count: usize,
    pub(crate) reads_ct_counters: bool,
    pub(crate) sets_ct_mark: bool,
}

#[derive(Debug)]
pub(crate) struct Chain {
    pub name: Arc<ChainRef>,
    pub rules: Vec<Rule>,
    pub index: Index,
}

#[derive(Debug, Default)]
pub(crate) struct FamilyRules {
    /// For each hook, sorted by priority.
    pub hooks: [Vec<Attachment>; Hook::ALL.len()],
    pub uses_conntrack: bool,
    pub has_nat: bool,
    /// A new mark makes Linux route a local packet again, but the output hook's chains go on
    /// seeing the first route's device.
    pub sets_mark_in_output: bool,
}

/// A base chain on its hook.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attachment {
    pub chain: ChainId,
    pub priority: i32,
    pub drops_by_policy: bool,
}

pub(crate) fn invalid(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

pub(crate) fn check_limit(count: usize, limit: usize, things: &str) -> io::Result<()> {
    match count <= limit {
        true => Ok(()),
        false => Err(invalid(format!("there are more than {limit} {things}"))),
    }
}

impl RuleSet {
    /// Whether a NAT rule, or a rule that a base chain can reach, needs conntrack for this family.
    pub fn uses_conntrack(&self, is_ipv4: bool) -> bool {
        self.family(is_ipv4).uses_conntrack
    }

    pub(crate) fn family(&self, is_ipv4: bool) -> &FamilyRules {
        &self.families[usize::from(is_ipv4)]
    }

    fn families_mut(&mut self, family: Family) -> &mut [FamilyRules] {
        match family {
            Family::Ip6 => &mut self.families[..1],
            Family::Ip => &mut self.families[1..],
            Family::Inet => &mut self.families,
        }
    }

    /// Notes that the family has NAT rules. They need no judging, since only a connection's first
    /// packet meets them.
    pub fn add_nat(&mut self, family: Family) {
        (self.families_mut(family).iter_mut()).for_each(|it| it.has_nat = true);
        self.require_conntrack(family);
    }

    pub(crate) fn require_conntrack(&mut self, family: Family) {
        (self.families_mut(family).iter_mut()).for_each(|it| it.uses_conntrack = true);
    }

    /// Gives the chain the next [`ChainId`].
    pub(crate) fn add_chain(&mut self, name: ChainRef, rules: Vec<Rule>) {
        for step in rules.iter().flat_map(|rule| &rule.steps) {
            self.reads_ct_counters |= matches!(step.action, Action::Test(Test::Counters));
            self.sets_ct_mark |= matches!(step.action, Action::SetCtMark(_));
        }
        self.chains.push(Chain {
            name: name.into(),
            index: Index::new(&rules, &self.sets),
            rules,
        });
    }

    /// All chains that the base chain can reach must have been added.
    pub(crate) fn attach(&mut self, family: Family, hook: Hook, base: Attachment) {
        let sets_mark = hook == Hook::Output && self.may_set_mark(base.chain);
        for rules in self.families_mut(family) {
            let chains = &mut rules.hooks[hook as usize];
            let position = chains.partition_point(|it| it.priority <= base.priority);
            chains.insert(position, base);
            rules.sets_mark_in_output |= sets_mark;
        }
    }

    fn may_set_mark(&self, start: ChainId) -> bool {
        let (mut seen, mut waiting) = (FxHashSet::default(), vec![start]);
        while let Some(chain) = waiting.pop() {
            for step in self.chains[chain].rules.iter().flat_map(|it| &it.steps) {
                let verdicts = match &step.action {
                    Action::SetMark(_) => return true,
                    Action::Verdict(verdict) => std::slice::from_ref(verdict),
                    Action::VerdictMap(lookup) => &self.sets[lookup.set].verdicts,
                    _ => continue,
                };
                waiting.extend(verdicts.iter().filter_map(|verdict| match *verdict {
                    Verdict::Jump(to) | Verdict::Goto(to) => seen.insert(to).then_some(to),
                    _ => None,
                }));
            }
        }
        false
    }
}
