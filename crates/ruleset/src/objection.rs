//! Why a flow must stay on the kernel path, and which rule says so.

use std::fmt::{self, Display, Formatter};
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Objection {
    /// The flow's packets can reach a rule that need not treat them all alike.
    PerPacket {
        rule: RuleRef,
        /// The part of the rule, in its owner's syntax, such as `-m limit`. It is safe to print.
        expression: Arc<str>,
        /// What that part does, as the rest of a sentence, such as "keeps state for each packet".
        reason: &'static str,
        /// The rule reads conntrack's counters, so Linux must see the other direction too.
        reads_both_directions: bool,
    },
    /// The flow's packets are certainly dropped or rejected, by a rule or a policy.
    Dropped { rule: RuleRef },
    /// The flow has no conntrack entry, although its family uses conntrack and its packets are not
    /// certain to meet `notrack`.
    NoConntrackEntry,
}

/// The program that lists a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tool {
    Nft,
    IptablesNft,
    IptablesLegacy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    Ip,
    Ip6,
    Inet,
}

/// Names a chain. The names are the user's, so they need [`printable`] before they are shown.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ChainRef {
    pub tool: Tool,
    pub family: Family,
    pub table: String,
    pub name: String,
}

/// Names a rule, or a base chain's policy. It is cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RuleRef {
    pub chain: Arc<ChainRef>,
    /// The rule's place in its chain, counted from 1. `None` stands for the chain's policy, or
    /// in [`Objection::PerPacket`] for the chain as a whole.
    pub position: Option<u32>,
    /// `None` for a policy, and for legacy iptables.
    pub handle: Option<u64>,
    /// The user's text, which needs [`printable`] before it is shown.
    pub comment: Option<Arc<str>>,
}

impl Objection {
    pub fn rule(&self) -> Option<&RuleRef> {
        match self {
            Self::PerPacket { rule, .. } | Self::Dropped { rule } => Some(rule),
            Self::NoConntrackEntry => None,
        }
    }
}

impl Family {
    /// The name that `nft` uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ip => "ip",
            Self::Ip6 => "ip6",
            Self::Inet => "inet",
        }
    }
}

impl ChainRef {
    /// The command that lists the chain, such as `ip6tables-legacy`.
    pub fn program(&self) -> &'static str {
        match (self.tool, self.family) {
            (Tool::Nft, _) => "nft",
            (Tool::IptablesNft, Family::Ip6) => "ip6tables-nft",
            (Tool::IptablesNft, _) => "iptables-nft",
            (Tool::IptablesLegacy, Family::Ip6) => "ip6tables-legacy",
            (Tool::IptablesLegacy, _) => "iptables-legacy",
        }
    }
}

impl RuleRef {
    fn write(&self, f: &mut Formatter, expression: Option<&str>) -> fmt::Result {
        let ChainRef { tool, family, .. } = *self.chain;
        let (table, chain) = (printable(&self.chain.table), printable(&self.chain.name));
        if tool == Tool::Nft {
            match (expression, self.position) {
                (Some(_), None) => {}
                (None, None) => write!(f, "the policy of ")?,
                (Some(expression), _) => write!(f, "`{expression}` in ")?,
                (None, _) => write!(f, "a rule in ")?,
            }
            write!(f, "`nft` chain `{} {table} {chain}`", family.name())?;
            if let Some(handle) = self.handle {
                write!(f, ", handle {handle}")?;
            }
        } else {
            write!(f, "`{} -t {table} ", self.chain.program())?;
            match (expression, self.position) {
                (Some(_), None) => write!(f, "-S {chain}`")?,
                (None, None) => write!(f, "-P {chain} DROP`")?,
                (Some(part), Some(at)) => write!(f, "-A {chain} … {part} …` (rule {at})")?,
                (None, Some(at)) => write!(f, "-A {chain} …` (rule {at})")?,
            }
        }
        match &self.comment {
            Some(comment) => write!(f, " (comment \"{}\")", printable(comment)),
            None => Ok(()),
        }
    }
}

impl Display for RuleRef {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.write(f, None)
    }
}

impl Display for Objection {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::PerPacket {
                rule,
                expression,
                reason,
                ..
            } => {
                rule.write(f, Some(expression))?;
                write!(f, " {reason}")
            }
            Self::Dropped { rule } => write!(f, "{rule} refuses the flow's packets"),
            Self::NoConntrackEntry => write!(f, "conntrack has no entry for the flow"),
        }
    }
}

/// Escapes a user's text, so that it is one line without control characters.
pub fn printable(text: &str) -> String {
    let mut printable = String::new();
    for character in text.chars() {
        match character {
            '"' | '\'' => printable.push(character),
            _ => printable.extend(character.escape_debug()),
        }
    }
    printable
}
