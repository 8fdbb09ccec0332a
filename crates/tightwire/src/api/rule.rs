//! Where a firewall rule is, so that a command can have the rule's own program print it.

use serde::{Deserialize, Serialize};
use tightwire_ruleset::RuleRef;

/// The field names are JSON keys that users rely on. The names are the user's, unescaped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleLocation {
    /// The program that lists the chain, such as `nft` or `ip6tables-legacy`.
    pub program: String,
    pub family: String,
    pub table: String,
    pub chain: String,
    /// The rule's place in its chain, counted from 1. `None` stands for the chain's policy.
    pub position: Option<u32>,
    /// `None` for a policy, and for legacy iptables.
    pub handle: Option<u64>,
}

impl From<&RuleRef> for RuleLocation {
    fn from(rule: &RuleRef) -> Self {
        Self {
            program: rule.chain.program().into(),
            family: rule.chain.family.name().into(),
            table: rule.chain.table.clone(),
            chain: rule.chain.name.clone(),
            position: rule.position,
            handle: rule.handle,
        }
    }
}
