//! Skips the rules of a long chain that are for other addresses or ports.
//!
//! fail2ban and kube-proxy make chains of thousands of rules, each for one address.

use std::iter;

use rustc_hash::FxHashMap;

use crate::bits::Bits;
use crate::rule::{Action, Header, Rule, Test, Truth, Value};
use crate::set::Set;

/// A shorter chain is quicker to walk than to look up.
const MIN_RULES: usize = 16;

/// The numbers are positions of rules in their chain, in rising order.
#[derive(Debug, Default)]
pub(crate) struct Index {
    unguarded: Vec<usize>,
    /// For each header field, the rules that require each value of it.
    guarded: FxHashMap<Value, FxHashMap<u128, Vec<usize>>>,
}

impl Index {
    pub fn new(rules: &[Rule], sets: &[Set]) -> Self {
        let mut index = Self::default();
        for (position, rule) in rules.iter().enumerate() {
            let list = match guard(rule, sets).filter(|_| rules.len() >= MIN_RULES) {
                Some((field, number)) => {
                    let by_number = index.guarded.entry(field.clone()).or_default();
                    by_number.entry(number).or_default()
                }
                None => &mut index.unguarded,
            };
            list.push(position);
        }
        index
    }

    /// Returns the rules that can do anything to a packet whose fields `load` gives, in order, and
    /// what it has cost to find them, in lookups and hits.
    pub fn candidates(
        &self,
        load: &mut dyn FnMut(&Value) -> Bits,
    ) -> (impl Iterator<Item = usize> + use<'_>, usize) {
        let mut hits: Vec<usize> = Vec::new();
        for (field, by_number) in &self.guarded {
            match load(field).exact() {
                Some(number) => hits.extend(by_number.get(&number).into_iter().flatten()),
                None => hits.extend(by_number.values().flatten()),
            }
        }
        hits.sort_unstable();
        let cost = self.guarded.len() + hits.len();
        let mut hits = hits.into_iter().peekable();
        let mut others = self.unguarded.iter().copied().peekable();
        let merged = iter::from_fn(move || {
            let other = others.peek().copied().unwrap_or(usize::MAX);
            hits.next_if(|&hit| hit < other).or_else(|| others.next())
        });
        (merged, cost)
    }
}

/// Returns an address, or else a port, without which the rule does nothing.
fn guard<'a>(rule: &'a Rule, sets: &[Set]) -> Option<(&'a Value, u128)> {
    let tests = rule.steps.iter().map_while(|step| match &step.action {
        Action::Test(test) if !keeps_state(test, sets) => Some(test),
        _ => None,
    });
    let guards = tests.filter_map(|test| match test {
        Test::Range(field, low, high) if low == high => Some((rank(field)?, field, *low)),
        _ => None,
    });
    let (_, field, number) = guards.min_by_key(|it| it.0)?;
    Some((field, number))
}

fn keeps_state(test: &Test, sets: &[Set]) -> bool {
    match test {
        Test::Fixed(truth) => *truth == Truth::Stateful,
        Test::Member(lookup) => sets[lookup.set].result_for_any_key() == Some(Truth::Stateful),
        Test::Not(test) => keeps_state(test, sets),
        Test::Any(tests) => tests.iter().any(|it| keeps_state(it, sets)),
        Test::Range(..) | Test::HasEntry | Test::Counters | Test::InputBridgePort => false,
    }
}

/// A lower rank tells more rules apart.
fn rank(field: &Value) -> Option<u8> {
    match field {
        Value::Payload(Header::Network, 8.., 4..) => Some(0),
        Value::Payload(Header::Network, 12.., _) => Some(1),
        Value::Payload(Header::Transport, 0..4, _) => Some(2),
        Value::Masked(field, ..) => rank(field).map(|rank| rank.max(1)),
        _ => None,
    }
}
