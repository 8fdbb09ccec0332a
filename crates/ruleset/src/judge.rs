//! Turns the walks of a flow into a judgement.

use crate::bits::Bits;
use crate::packet::{IPS_SEEN_REPLY, Subject};
use crate::rule::Step;
use crate::walk::{Blame, CtMarkUse, Halt, Reason, Site, UNKNOWN_MARK, Walk, mark};
use crate::{Conntrack, Flow, Objection, RuleRef, RuleSet};

/// If more bits of a new conntrack mark are unknown, its values are not tried one by one.
const MAX_UNKNOWN_MARK_BITS: u32 = 4;

impl RuleSet {
    /// Tells whether the rules treat all further packets of this direction of a flow alike. That
    /// they accept the packets is for the caller to observe.
    pub fn judge(&self, flow: &Flow) -> Result<(), Objection> {
        let start = mark(flow.conntrack.map_or(0, |it| it.mark));
        let (end, usage) = self.pass(flow, start)?;
        match usage.is_read || usage.set_at.is_some() {
            true if self.sets_ct_mark => self.check_ct_mark(flow, start, end, usage),
            _ => Ok(()),
        }
    }

    /// As [`Self::judge`], for a connection that does not exist yet. Its conntrack mark and the NAT
    /// bits of its status are constant but unknown, if any rule could set them.
    pub fn judge_assumed(&self, flow: &Flow) -> Result<(), Objection> {
        let may_be_marked = self.sets_ct_mark || self.family(flow.before.source.is_ipv4()).has_nat;
        let ct_mark = if may_be_marked { UNKNOWN_MARK } else { mark(0) };
        self.pass_as(Subject::Assumed, flow, ct_mark)?;
        // Only a known mark shows whether it comes to rest.
        match self.judge(flow) {
            Err(objection @ Objection::PerPacket { .. }) => Err(objection),
            _ => Ok(()),
        }
    }

    /// Returns the rule or policy that certainly drops the packet that would begin the connection:
    /// its state is NEW, and with TCP it is a SYN. `flow.conntrack` is ignored.
    pub fn refuses_first(&self, flow: &Flow) -> Option<RuleRef> {
        let conntrack = Some(Conntrack {
            is_reply: false,
            status: 0,
            mark: 0,
        });
        let flow = Flow { conntrack, ..*flow };
        // This packet also meets the NAT chains, which may set marks.
        let (packet_mark, ct_mark) = match self.family(flow.before.source.is_ipv4()).has_nat {
            true => (UNKNOWN_MARK, UNKNOWN_MARK),
            false => (mark(flow.mark), mark(0)),
        };
        match Walk::new(self, &flow, Subject::First).run(packet_mark, ct_mark) {
            Err(Halt::Dropped(site)) => Some(self.rule_at(site)),
            _ => None,
        }
    }

    fn pass(&self, flow: &Flow, ct_mark: Bits) -> Result<(Bits, CtMarkUse), Objection> {
        self.pass_as(Subject::Carried, flow, ct_mark)
    }

    /// Walks the flow from this conntrack mark, and returns the mark that its packets leave.
    fn pass_as(
        &self,
        subject: Subject,
        flow: &Flow,
        ct_mark: Bits,
    ) -> Result<(Bits, CtMarkUse), Objection> {
        let mut walk = Walk::new(self, flow, subject);
        match walk.run(mark(flow.mark), ct_mark) {
            Ok(state) => match state.blame {
                Some(blame) => Err(self.per_packet(flow, blame, false)),
                None => Ok((state.marks.conntrack, walk.ct_mark)),
            },
            Err(Halt::Lost(blame)) => Err(self.per_packet(flow, blame, self.reads_ct_counters)),
            Err(Halt::NoEntry) => Err(Objection::NoConntrackEntry),
            Err(Halt::Dropped(site)) => Err(Objection::Dropped {
                rule: self.rule_at(site),
            }),
        }
    }

    /// The conntrack mark outlives a packet, so it must come to rest, under both directions' rules.
    fn check_ct_mark(
        &self,
        flow: &Flow,
        start: Bits,
        end: Bits,
        usage: CtMarkUse,
    ) -> Result<(), Objection> {
        let changing = |site| self.per_packet(flow, (site, Reason::ChangingCtMark), true);
        // Rules that do not read the mark leave the same one after every packet.
        if let Some(site) = usage.set_at.filter(|_| usage.is_read && end != start) {
            if end.open().count_ones() > MAX_UNKNOWN_MARK_BITS {
                return Err(changing(site));
            }
            for next in values_of(end).filter(|&it| it != start) {
                match self.pass(flow, next) {
                    Ok((after, _)) if after != next => return Err(changing(site)),
                    Err(Objection::Dropped { .. }) if next != end => {}
                    result => drop(result?),
                }
            }
        }
        let Some(reverse) = reverse(flow) else {
            return Ok(());
        };
        // Only a flow that our socket sends comes with the socket's mark.
        let packet_mark = match reverse.input {
            Some(_) => mark(0),
            None => UNKNOWN_MARK,
        };
        let mut walk = Walk::new(self, &reverse, Subject::Carried);
        let outcome = walk.run(packet_mark, end);
        match (outcome, walk.ct_mark.varies_at, walk.ct_mark.set_at) {
            (_, Some(site), _) => Err(changing(site)),
            (Err(Halt::Lost(blame)), ..) => Err(self.per_packet(flow, blame, true)),
            (Ok(state), _, Some(site)) => {
                let theirs = state.marks.conntrack;
                let is_new = theirs.exact().is_some() && theirs != end;
                match is_new && self.pass(flow, theirs)?.0 != theirs {
                    true => Err(changing(site)),
                    false => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }

    fn rule_at(&self, site: Site) -> RuleRef {
        let chain = &self.chains[site.chain];
        let rule = site.step.map(|(position, _)| &chain.rules[position]);
        RuleRef {
            chain: chain.name.clone(),
            position: site.step.map(|(position, _)| position as u32 + 1),
            handle: rule.and_then(|it| it.handle),
            comment: rule.and_then(|it| it.comment.clone()),
        }
    }

    pub(crate) fn per_packet(
        &self,
        flow: &Flow,
        (site, reason): Blame,
        concerns_both: bool,
    ) -> Objection {
        let chain = &self.chains[site.chain];
        let step = (site.step).and_then(|(position, step)| chain.rules[position].steps.get(step));
        let render = |it: &Step| it.label.render(chain.name.tool, &flow.before);
        Objection::PerPacket {
            rule: self.rule_at(site),
            expression: step.map_or_else(|| "…".into(), render),
            reason: match reason {
                Reason::Varying => "can give another result for each packet",
                Reason::Counters => "reads conntrack's counters, which must count every packet",
                Reason::Stateful => "keeps state, so it must see every packet",
                Reason::Effect => "acts on every packet",
                Reason::Mangle => "changes or takes every packet",
                Reason::Unknown => "is not known to treat all packets alike",
                Reason::ChangingCtMark => "can change the conntrack mark with every packet",
                Reason::NatWithoutTracking => "keeps the packets from their entry's NAT",
                Reason::TooComplex => "is among more chains and rules than can be judged",
            },
            reads_both_directions: concerns_both || reason == Reason::Counters,
        }
    }
}

/// The flow's other direction, if that has been seen, on the assumption of symmetric routes.
fn reverse<'a>(flow: &Flow<'a>) -> Option<Flow<'a>> {
    let entry = (flow.conntrack).filter(|it| it.is_reply || it.status & IPS_SEEN_REPLY != 0)?;
    Some(Flow {
        input: flow.output,
        output: flow.input,
        before: flow.after.inverse(),
        after: flow.before.inverse(),
        conntrack: Some(Conntrack {
            is_reply: !entry.is_reply,
            status: entry.status | IPS_SEEN_REPLY,
            mark: entry.mark,
        }),
        mark: 0,
    })
}

/// Every number that agrees with the known bits.
fn values_of(bits: Bits) -> impl Iterator<Item = Bits> {
    let fewer = move |&set: &u128| Some(set.checked_sub(1)? & bits.open());
    std::iter::successors(Some(bits.open()), fewer).map(move |set| Bits::known(bits.value | set))
}
