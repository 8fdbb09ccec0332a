//! Decodes the replies of nftables, and asks only for what a filter chain on an IP hook can reach.
//!
//! Every message here is without its netlink header.

mod attributes;
mod elements;
mod expressions;
#[cfg(test)]
mod fuzz;
mod messages;
mod registers;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::ControlFlow::{self, Break, Continue};

use rustc_hash::FxHashMap;

pub use self::attributes::Attributes;
pub use self::messages::{
    BaseChain, Table, comment, expression_name, expressions, set_expressions,
};
use crate::rule::{ChainId, Rule, SetId, Verdict};
use crate::rule_set::{Attachment, Hook, MAX_RULES, check_limit};
use crate::{ChainRef, Family, RuleSet, Tool};

/// The most sets that rules may use. Linux finds a set by going through all of its table's.
const MAX_SETS: usize = 1 << 14;
/// The most elements that are read, over all sets.
const MAX_ELEMENTS: usize = 1 << 20;
const IPTABLES_TABLES: [&str; 4] = ["filter", "mangle", "raw", "security"];

/// What is wanted of a table. Each has the name of a chain or of a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request<'a> {
    Rules(&'a str),
    Set(&'a str),
    Elements(&'a str),
}

/// Receives each message of a reply, until it breaks.
pub type Visitor<'a> = &'a mut dyn FnMut(&[u8]) -> ControlFlow<()>;
/// Answers a request about one table.
pub type Source<'a> = &'a mut dyn FnMut(Request, Visitor) -> io::Result<()>;

impl RuleSet {
    /// Adds a table, whose base chains are among `chains`. After a failure, the rule set must not
    /// be used.
    pub fn add_nftables(
        &mut self,
        table: &Table,
        chains: &[BaseChain],
        source: Source,
    ) -> io::Result<()> {
        let Some(family) = table.ip_family().filter(|_| !table.is_dormant) else {
            return Ok(());
        };
        let mut loader = Loader {
            first_chain: self.chains.len(),
            rule_set: self,
            source,
            family,
            chain_names: Vec::new(),
            chain_ids: FxHashMap::default(),
            set_ids: FxHashMap::default(),
            needs_conntrack: false,
            is_like_iptables: family != Family::Inet && IPTABLES_TABLES.contains(&&*table.name),
        };
        let mut bases = Vec::new();
        for chain in chains.iter().filter(|it| it.is_in(table)) {
            // The hook that remains is `inet`'s ingress, which keeps its device from offload.
            let Some(&(hook, iptables_name)) = Hook::ALL.get(chain.hook as usize) else {
                continue;
            };
            loader.is_like_iptables &= chain.name == iptables_name;
            if chain.is_nat {
                if loader.has_rule(&chain.name)? {
                    loader.rule_set.add_nat(family);
                }
                continue;
            }
            let base = Attachment {
                chain: loader.chain_id(&chain.name),
                priority: chain.priority,
                drops_by_policy: chain.drops_by_policy,
            };
            bases.push((hook, base));
        }
        loader.load(&table.name)?;
        for (hook, base) in bases {
            self.attach(family, hook, base);
        }
        Ok(())
    }
}

/// Reads one table's chains and sets as rules refer to them.
struct Loader<'a> {
    rule_set: &'a mut RuleSet,
    source: Source<'a>,
    family: Family,
    first_chain: ChainId,
    /// The chains that have been referred to, in the order of their ids.
    chain_names: Vec<String>,
    chain_ids: FxHashMap<String, ChainId>,
    set_ids: FxHashMap<String, SetId>,
    needs_conntrack: bool,
    /// The table and its base chains have iptables' names, and every rule has a counter.
    is_like_iptables: bool,
}

impl Loader<'_> {
    fn has_rule(&mut self, chain: &str) -> io::Result<bool> {
        let mut has_rule = false;
        (self.source)(Request::Rules(chain), &mut |_| {
            has_rule = true;
            Break(())
        })?;
        Ok(has_rule)
    }

    fn load(mut self, table: &str) -> io::Result<()> {
        let mut chains = Vec::new();
        while let Some(name) = self.chain_names.get(chains.len()).cloned() {
            check_limit(self.first_chain + chains.len(), MAX_RULES, "chains")?;
            chains.push(self.rules_of(&name)?);
        }
        for (name, rules) in self.chain_names.into_iter().zip(chains) {
            let name = ChainRef {
                tool: if self.is_like_iptables {
                    Tool::IptablesNft
                } else {
                    Tool::Nft
                },
                family: self.family,
                table: table.into(),
                name,
            };
            self.rule_set.add_chain(name, rules);
        }
        if self.needs_conntrack {
            self.rule_set.require_conntrack(self.family);
        }
        Ok(())
    }

    fn rules_of(&mut self, chain: &str) -> io::Result<Vec<Rule>> {
        // Decoding a rule can ask for a set, so the whole reply is read first.
        let (mut messages, count) = (Vec::new(), &mut self.rule_set.rule_count);
        (self.source)(Request::Rules(chain), &mut |message| {
            messages.push(message.to_vec());
            *count += 1;
            if *count > MAX_RULES {
                Break(())
            } else {
                Continue(())
            }
        })?;
        check_limit(*count, MAX_RULES, "rules")?;
        messages.iter().map(|it| self.rule(it)).collect()
    }

    fn chain_id(&mut self, name: &str) -> ChainId {
        *self.chain_ids.entry(name.into()).or_insert_with(|| {
            self.chain_names.push(name.into());
            self.first_chain + self.chain_names.len() - 1
        })
    }

    fn set_id(&mut self, name: &str) -> io::Result<SetId> {
        if let Some(&id) = self.set_ids.get(name) {
            return Ok(id);
        }
        let id = self.rule_set.sets.len();
        check_limit(id + 1, MAX_SETS, "sets")?;
        let set = self.set(name)?;
        self.rule_set.sets.push(set);
        self.set_ids.insert(name.into(), id);
        Ok(id)
    }

    /// Decodes an attribute that wraps `NFTA_DATA_VERDICT`.
    fn verdict(&mut self, data: Attributes) -> Option<Verdict> {
        const NFTA_DATA_VERDICT: u16 = 2;
        const NFTA_VERDICT_CODE: u16 = 1;
        const NFTA_VERDICT_CHAIN: u16 = 2;
        let verdict = data.get(NFTA_DATA_VERDICT)?;
        let mut chain = || Some(self.chain_id(&verdict.get(NFTA_VERDICT_CHAIN)?.as_text()));
        Some(match verdict.u32(NFTA_VERDICT_CODE)?.cast_signed() {
            libc::NF_DROP => Verdict::Drop,
            libc::NF_ACCEPT => Verdict::Accept,
            libc::NFT_CONTINUE => Verdict::Continue,
            libc::NFT_JUMP => Verdict::Jump(chain()?),
            libc::NFT_GOTO => Verdict::Goto(chain()?),
            libc::NFT_RETURN => Verdict::Return,
            _ => Verdict::Unknown,
        })
    }
}
