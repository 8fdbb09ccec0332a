//! Follows a flow's packets through the hooks, along every way that they could take.
//!
//! Ways that meet again are joined, so a rule whose test is not decided costs no more than another.

use rustc_hash::FxHashMap;

use crate::bits::{Bits, host, ones};
use crate::packet::{Marks, Packet, Stage, Subject};
use crate::rule::{Action, ChainId, Test, Truth, Verdict};
use crate::rule_set::{Attachment, FamilyRules, Hook};
use crate::set::Data;
use crate::{Flow, RuleSet};

/// The most rules that one walk visits, which takes a few milliseconds.
const MAX_VISITS: usize = 100_000;
/// The most chains within each other. nftables allows 16, and legacy iptables any number.
const MAX_DEPTH: usize = 64;
/// The most base chains of one priority whose order matters. Every order is tried.
const MAX_TIED: usize = 8;
/// Only a walk that has visited this many rules remembers the results of chains.
const REMEMBER_AFTER: usize = 1000;

const NF_IP_PRI_CONNTRACK: i32 = -200;
const NF_IP_PRI_NAT_DST: i32 = -100;
const NF_IP_PRI_NAT_SRC: i32 = 100;

/// A chain, and in it a rule and that rule's step. The policy, or the whole chain, has neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    pub chain: ChainId,
    pub step: Option<(usize, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reason {
    Varying,
    Counters,
    Stateful,
    Effect,
    Mangle,
    Unknown,
    ChangingCtMark,
    NatWithoutTracking,
    TooComplex,
}

pub(crate) type Blame = (Site, Reason);

/// What is known about the packets that reach some point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct State {
    pub marks: Marks,
    /// A per-packet expression on the way here. A way that ends in a certain drop takes its blame
    /// with it: Linux has been seen to pass the flow, so the flow does not go that way.
    pub blame: Option<Blame>,
}

/// Why a walk did not reach its end.
#[derive(Clone, Copy)]
pub(crate) enum Halt {
    Dropped(Site),
    NoEntry,
    /// The packets cannot be followed further.
    Lost(Blame),
}

/// The packets that leave a chain other than by a drop.
#[derive(Clone, Copy, Default)]
struct Exits {
    accepted: Option<State>,
    returned: Option<State>,
}

/// What a walk has seen of the conntrack mark, also on the ways that end in a drop.
#[derive(Clone, Copy, Default)]
pub(crate) struct CtMarkUse {
    pub is_read: bool,
    /// The last step that sets the mark.
    pub set_at: Option<Site>,
    /// A step that changes the mark for some packets only.
    pub varies_at: Option<Site>,
}

pub(crate) struct Walk<'a> {
    rules: &'a RuleSet,
    family: &'a FamilyRules,
    flow: &'a Flow<'a>,
    subject: Subject,
    visits: usize,
    last_drop: Site,
    last_notrack: Option<Site>,
    /// Holds for one base chain at one stage.
    known: FxHashMap<(ChainId, State), Exits>,
    pub ct_mark: CtMarkUse,
    /// The first blame that a way has taken into a drop.
    pub blame_of_dropped: Option<Blame>,
}

impl State {
    fn join(self, other: Self) -> Self {
        let (a, b) = (self.marks, other.marks);
        let marks = Marks {
            packet: a.packet.join(b.packet),
            conntrack: a.conntrack.join(b.conntrack),
            is_untracked: a.is_untracked.filter(|_| a.is_untracked == b.is_untracked),
        };
        let blame = graver(self.blame, other.blame);
        Self { marks, blame }
    }
}

/// Prefers the first, unless only the second concerns both directions.
fn graver(first: Option<Blame>, second: Option<Blame>) -> Option<Blame> {
    let reads_counters = |blame| matches!(blame, Some((_, Reason::Counters)));
    match reads_counters(second) && !reads_counters(first) {
        true => second,
        false => first.or(second),
    }
}

fn join(into: &mut Option<State>, more: Option<State>) {
    if let Some(more) = more {
        *into = Some(into.map_or(more, |it| it.join(more)));
    }
}

impl<'a> Walk<'a> {
    pub fn new(rules: &'a RuleSet, flow: &'a Flow<'a>, subject: Subject) -> Self {
        Self {
            rules,
            family: rules.family(flow.before.source.is_ipv4()),
            flow,
            subject,
            visits: 0,
            last_drop: Site::policy(0),
            last_notrack: None,
            known: FxHashMap::default(),
            ct_mark: CtMarkUse::default(),
            blame_of_dropped: None,
        }
    }

    /// Returns the state of the packets that pass all hooks, if they start with these marks.
    pub fn run(&mut self, mark: Bits, ct_mark: Bits) -> Result<State, Halt> {
        let hooks: &[Hook] = match (self.flow.input, self.flow.output) {
            (None, _) => &[Hook::Output, Hook::Postrouting],
            (_, None) => &[Hook::Prerouting, Hook::Input],
            _ => &[Hook::Prerouting, Hook::Forward, Hook::Postrouting],
        };
        let marks = Marks {
            packet: mark,
            conntrack: ct_mark,
            is_untracked: Some(false),
        };
        let mut state = State { marks, blame: None };
        for &hook in hooks {
            for tied in self.family.hooks[hook as usize].chunk_by(|a, b| a.priority == b.priority) {
                state =
                    (self.in_any_order(hook, tied, state)?).ok_or(Halt::Dropped(self.last_drop))?;
            }
        }
        self.check_entry(&state)?;
        if state.marks.is_untracked == Some(true) && self.flow.before != self.flow.after {
            let blame = self.last_notrack.map(|it| (it, Reason::NatWithoutTracking));
            state.blame = graver(state.blame, blame);
        }
        Ok(state)
    }

    fn check_entry(&self, state: &State) -> Result<(), Halt> {
        let needs_entry = self.family.uses_conntrack && state.marks.is_untracked != Some(true);
        match needs_entry && self.flow.conntrack.is_none() {
            true => Err(Halt::NoEntry),
            false => Ok(()),
        }
    }

    /// Base chains of one priority run in an order that the kernel does not tell.
    fn in_any_order(
        &mut self,
        hook: Hook,
        tied: &[Attachment],
        start: State,
    ) -> Result<Option<State>, Halt> {
        if let [only] = tied {
            return self.base_chain(hook, only, start);
        }
        let (mut end, mut drop, mut changer) = (start, None, None);
        for base in tied {
            match self.base_chain(hook, base, start)? {
                Some(state) if state.marks == start.marks => end = end.join(state),
                Some(_) => changer = Some(base.chain),
                None => drop = Some(self.last_drop),
            }
        }
        let Some(changer) = changer else {
            self.last_drop = drop.unwrap_or(self.last_drop);
            return Ok(drop.is_none().then_some(end));
        };
        if tied.len() > MAX_TIED {
            return Err(Halt::Lost((Site::policy(changer), Reason::TooComplex)));
        }
        // The state after each subset of the chains, which has one bit for each.
        let mut after = vec![None; 1 << tied.len()];
        after[0] = Some(start);
        for done in 0..after.len() {
            let Some(state) = after[done] else { continue };
            for (bit, base) in tied.iter().enumerate().filter(|it| done & 1 << it.0 == 0) {
                let next = self.base_chain(hook, base, state)?;
                join(&mut after[done | 1 << bit], next);
            }
        }
        Ok(after.pop().flatten())
    }

    /// A chain with the very priority of conntrack or NAT may run before it or after it.
    fn base_chain(
        &mut self,
        hook: Hook,
        base: &Attachment,
        state: State,
    ) -> Result<Option<State>, Halt> {
        let is_first_hook = matches!(hook, Hook::Prerouting | Hook::Output);
        let is_last_hook = matches!(hook, Hook::Postrouting | Hook::Input);
        let is_redirected = self.flow.before.destination != self.flow.after.destination;
        let is_rerouted = is_redirected || self.family.sets_mark_in_output;
        let [early, late] = [0, 1].map(|bias| {
            let priority = base.priority.saturating_add(bias);
            Stage {
                hook,
                is_after_conntrack: !is_first_hook || priority > NF_IP_PRI_CONNTRACK,
                is_after_dnat: !is_first_hook || priority > NF_IP_PRI_NAT_DST,
                is_after_snat: is_last_hook && priority > NF_IP_PRI_NAT_SRC,
                is_output_known: !(hook == Hook::Output && is_rerouted),
                is_nat_unknown: self.family.has_nat && self.subject != Subject::Carried,
                is_first: self.subject == Subject::First,
                is_merged: self.subject == Subject::Merged,
            }
        });
        let mut passed = self.at_stage(early, base, state)?;
        if late != early {
            join(&mut passed, self.at_stage(late, base, state)?);
        }
        Ok(passed)
    }

    fn at_stage(
        &mut self,
        stage: Stage,
        base: &Attachment,
        mut state: State,
    ) -> Result<Option<State>, Halt> {
        if stage.is_after_conntrack {
            self.check_entry(&state)?;
            if state.marks.is_untracked.is_none() {
                let mut passed = None;
                for is_untracked in [false, true] {
                    state.marks.is_untracked = Some(is_untracked);
                    join(&mut passed, self.at_stage(stage, base, state)?);
                }
                return Ok(passed);
            }
        }
        let mut packet = Packet::new(self.flow, &self.rules.sets, stage);
        self.known.clear();
        let exits = self.chain(&mut packet, base.chain, state, 0);
        self.ct_mark.is_read |= packet.has_read_ct_mark;
        let mut exits = exits?;
        if !base.drops_by_policy {
            join(&mut exits.accepted, exits.returned);
        } else if let Some(returned) = exits.returned {
            self.note_drop(Site::policy(base.chain), returned);
        }
        Ok(exits.accepted)
    }

    fn note_drop(&mut self, site: Site, state: State) {
        self.last_drop = site;
        self.blame_of_dropped = self.blame_of_dropped.or(state.blame);
    }

    fn chain(
        &mut self,
        packet: &mut Packet,
        id: ChainId,
        start: State,
        depth: usize,
    ) -> Result<Exits, Halt> {
        let remembers = self.visits > REMEMBER_AFTER;
        if remembers && let Some(exits) = self.known.get(&(id, start)) {
            return Ok(*exits);
        }
        let index = &self.rules.chains[id].index;
        let (mut exits, mut state) = (Exits::default(), Some(start));
        let (candidates, cost) = index.candidates(&mut |field| packet.load(field, &start.marks));
        self.visit(Site::policy(id), cost)?;
        for position in candidates {
            let Some(reached) = state else { break };
            state = self.rule(packet, (id, position), reached, &mut exits, depth)?;
        }
        join(&mut exits.returned, state);
        if remembers {
            self.known.insert((id, start), exits);
        }
        Ok(exits)
    }

    fn visit(&mut self, site: Site, cost: usize) -> Result<(), Halt> {
        self.visits += cost;
        match self.visits <= MAX_VISITS {
            true => Ok(()),
            false => Err(Halt::Lost((site, Reason::TooComplex))),
        }
    }

    /// Returns the state of the packets that go on to the next rule.
    fn rule(
        &mut self,
        packet: &mut Packet,
        (chain, position): (ChainId, usize),
        mut state: State,
        exits: &mut Exits,
        depth: usize,
    ) -> Result<Option<State>, Halt> {
        let rules = self.rules;
        // The packets that have left the rule at a test.
        let mut next = None;
        // A test that differs between packets is to blame only if something depends on it.
        let mut suspect = None;
        let convict = |blame, state: &mut State, next: &mut Option<State>| {
            for state in next.iter_mut().chain([state]) {
                state.blame = graver(state.blame, blame);
            }
        };
        let site = |step| Site {
            chain,
            step: Some((position, step)),
        };
        let steps = &rules.chains[chain].rules[position].steps;
        self.visit(site(0), 1)?;
        for (number, step) in steps.iter().enumerate() {
            let site = site(number);
            if !matches!(step.action, Action::Test(_)) && suspect.is_some() {
                convict(suspect.take(), &mut state, &mut next);
            }
            let lost = |reason| Halt::Lost(state.blame.unwrap_or((site, reason)));
            match &step.action {
                Action::Test(test) => {
                    match packet.test(test, &state.marks) {
                        Truth::True => continue,
                        Truth::False => break,
                        Truth::Unknown => {}
                        Truth::Varying if matches!(test, Test::Counters) => {
                            suspect = Some((site, Reason::Counters));
                        }
                        Truth::Varying => suspect = suspect.or(Some((site, Reason::Varying))),
                        Truth::Stateful => {
                            let blame = graver(Some((site, Reason::Stateful)), suspect.take());
                            convict(blame, &mut state, &mut next);
                        }
                    }
                    join(&mut next, Some(state));
                }
                Action::SetMark(value) | Action::SetCtMark(value) => {
                    let mark = packet.load(value, &state.marks).masked(ones(4));
                    if mark.varying != 0 {
                        state.blame = state.blame.or(Some((site, Reason::Varying)));
                    }
                    if matches!(step.action, Action::SetMark(_)) {
                        state.marks.packet = mark;
                    } else if packet.test(&Test::HasEntry, &state.marks) == Truth::True {
                        self.set_ct_mark(mark, site, &mut state);
                    }
                }
                Action::NoTrack if packet.stage.is_after_conntrack => {}
                Action::NoTrack => {
                    (state.marks.is_untracked, self.last_notrack) = (Some(true), Some(site));
                }
                Action::Effect => state.blame = state.blame.or(Some((site, Reason::Effect))),
                Action::Mangle => return Err(lost(Reason::Mangle)),
                Action::Unknown => return Err(lost(Reason::Unknown)),
                Action::Verdict(verdict) => {
                    let returned = self.verdict(packet, *verdict, site, state, exits, depth)?;
                    join(&mut next, returned);
                    return Ok(next);
                }
                Action::VerdictMap(lookup) => {
                    let found = packet.find(lookup, &state.marks);
                    let verdicts = match &found {
                        Ok(Some(Data::Verdict(verdict))) => std::slice::from_ref(verdict),
                        _ => &rules.sets[lookup.set].verdicts,
                    };
                    if found == Err(Truth::Varying) {
                        convict(Some((site, Reason::Varying)), &mut state, &mut next);
                    }
                    self.visit(site, verdicts.len())?;
                    for &verdict in verdicts.iter().filter(|it| **it != Verdict::Continue) {
                        let returned = self.verdict(packet, verdict, site, state, exits, depth)?;
                        join(&mut next, returned);
                    }
                    if !verdicts.contains(&Verdict::Continue) {
                        return Ok(next);
                    }
                }
            }
        }
        join(&mut next, Some(state));
        Ok(next)
    }

    fn set_ct_mark(&mut self, mark: Bits, site: Site, state: &mut State) {
        let is_kept = mark.exact().is_some() && mark == state.marks.conntrack;
        if state.blame.is_some() && !is_kept {
            self.ct_mark.varies_at = Some(site);
        }
        (state.marks.conntrack, self.ct_mark.set_at) = (mark, Some(site));
    }

    /// Returns the state of the packets that go on to the next rule.
    fn verdict(
        &mut self,
        packet: &mut Packet,
        verdict: Verdict,
        site: Site,
        state: State,
        exits: &mut Exits,
        depth: usize,
    ) -> Result<Option<State>, Halt> {
        match verdict {
            Verdict::Continue => return Ok(Some(state)),
            Verdict::Accept => join(&mut exits.accepted, Some(state)),
            Verdict::Return => join(&mut exits.returned, Some(state)),
            Verdict::Drop => self.note_drop(site, state),
            Verdict::Unknown => return Err(Halt::Lost((site, Reason::Unknown))),
            _ if depth == MAX_DEPTH => return Err(Halt::Lost((site, Reason::TooComplex))),
            Verdict::Jump(chain) | Verdict::Goto(chain) => {
                let inner = self.chain(packet, chain, state, depth + 1)?;
                join(&mut exits.accepted, inner.accepted);
                if matches!(verdict, Verdict::Jump(_)) {
                    return Ok(inner.returned);
                }
                join(&mut exits.returned, inner.returned);
            }
        }
        Ok(None)
    }
}

impl Site {
    fn policy(chain: ChainId) -> Self {
        Self { chain, step: None }
    }
}

/// The register contents of a known mark.
pub(crate) fn mark(mark: u32) -> Bits {
    Bits::known(host(mark))
}

pub(crate) const UNKNOWN_MARK: Bits = Bits::new(0, u32::MAX as u128, 0);
