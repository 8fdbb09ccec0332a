//! Numbers the reasons for which flows are refused, and counts the packets that each has cost.

use std::cmp::Reverse;
use std::collections::HashMap;

use tightwire_dataplane::TunnelId;

use crate::{Refusal, SlowReason, TunnelSummary};

/// Beyond this many rules, a refusal no longer names its rule.
const MAX_REFUSALS: usize = 1024;
const MAX_REPORTED_RULES: usize = 16;

/// A [`Refusal`] in two bytes. One that names a rule is valid until [`Refusals::forget_rules`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RefusalId(u16);

impl From<SlowReason> for RefusalId {
    fn from(reason: SlowReason) -> Self {
        Self(reason as u16)
    }
}

pub(crate) struct Refusals {
    /// It begins with [`SlowReason::ALL`].
    all: Vec<Refusal>,
    ids: HashMap<Refusal, RefusalId>,
    /// By tunnel.
    by_reason: Vec<[u64; SlowReason::ALL.len()]>,
    by_rule: HashMap<(TunnelId, RefusalId), u64>,
}

impl Refusals {
    pub fn new() -> Self {
        Self {
            all: SlowReason::ALL.map(Refusal::from).into(),
            ids: HashMap::new(),
            by_reason: Vec::new(),
            by_rule: HashMap::new(),
        }
    }

    pub fn id(&mut self, refusal: Refusal) -> RefusalId {
        if let Some(&id) = self.ids.get(&refusal) {
            return id;
        }
        if refusal.objection.is_none() || self.all.len() == MAX_REFUSALS {
            return refusal.reason.into();
        }
        let id = RefusalId(self.all.len() as u16);
        self.all.push(refusal.clone());
        self.ids.insert(refusal, id);
        id
    }

    pub fn get(&self, id: RefusalId) -> &Refusal {
        &self.all[usize::from(id.0)]
    }

    pub fn count(&mut self, tunnel: TunnelId, id: RefusalId, packets: u32) {
        let (index, reason) = (usize::from(tunnel.0), self.get(id).reason);
        let len = self.by_reason.len().max(index + 1);
        self.by_reason.resize(len, Default::default());
        self.by_reason[index][reason as usize] += u64::from(packets);
        if self.get(id).objection.is_some() {
            *self.by_rule.entry((tunnel, id)).or_default() += u64::from(packets);
        }
    }

    pub fn forget_rules(&mut self) {
        self.all.truncate(SlowReason::ALL.len());
        self.ids.clear();
        self.by_rule.clear();
    }

    /// By tunnel, and without the counts of flows.
    pub fn summaries(&self) -> Vec<TunnelSummary> {
        let start = |&kernel_packets| TunnelSummary {
            kernel_packets,
            ..TunnelSummary::default()
        };
        let mut summaries: Vec<_> = self.by_reason.iter().map(start).collect();
        let mut rules = Vec::from_iter(&self.by_rule);
        rules.sort_unstable_by_key(|&((_, id), packets)| (Reverse(packets), id.0));
        for (&(tunnel, id), &packets) in rules {
            let listed = &mut summaries[usize::from(tunnel.0)].objections;
            if listed.len() < MAX_REPORTED_RULES {
                listed.extend(self.get(id).objection.clone().map(|it| (it, packets)));
            }
        }
        summaries
    }
}
