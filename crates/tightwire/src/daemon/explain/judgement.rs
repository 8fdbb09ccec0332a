//! Judges the flows that a traced packet needs offloaded, as the offload thread would.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use tightwire_dataplane::Direction;
use tightwire_offload::conntrack::{Entry, IPS_ASSURED, IPS_SEEN_REPLY};
use tightwire_offload::{Connection, Devices};
use tightwire_packet::{Transport, Tuple};
use tightwire_ruleset::{Conntrack, Flow, Objection, RuleRef, RuleSet};

use super::{DeadEnd, FastOrWhyNot};
use crate::api::explanation::{self, Explanation, Question, Step};
use crate::daemon::control::Router;
use crate::daemon::offload::Offload;

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    /// The traced packet's own flow.
    Inner,
    /// A peer's outer flow, in one of its directions.
    FromPeer,
    ToPeer,
}

/// One direction of a flow that the traced packet is part of.
#[derive(Clone, Copy)]
pub struct Leg {
    subject: Subject,
    connection: Connection,
    direction: Direction,
    entry: Option<Entry>,
}

impl Leg {
    /// `tuple` goes between the input and output `devices`. For an outer flow in either direction,
    /// these describe the packets that our socket sends.
    pub fn new(
        subject: Subject,
        tuple: Tuple,
        entry: Option<Entry>,
        (input, output): (Option<u32>, Option<u32>),
        mark: u32,
    ) -> Self {
        let tuples = entry.map_or([tuple, tuple.inverse()], |it| it.tuples);
        let (direction, devices) = match tuples[0] == tuple {
            true => (Direction::Original, [(input, output), (output, input)]),
            false => (Direction::Reply, [(output, input), (input, output)]),
        };
        let conntrack = entry.map(|it| Conntrack {
            is_reply: false,
            status: it.status,
            mark: it.mark,
        });
        Self {
            subject,
            connection: Connection {
                tuples,
                devices,
                conntrack,
                mark,
            },
            direction: match subject {
                Subject::FromPeer => direction.opposite(),
                Subject::Inner | Subject::ToPeer => direction,
            },
            entry,
        }
    }

    /// Gives a flow without an entry the one that conntrack would make for it.
    fn assume_entry(&mut self, has_nat: bool) {
        self.connection.conntrack = Some(Conntrack {
            is_reply: false,
            status: 0,
            mark: 0,
        });
        if has_nat {
            // Source NAT decides where the replies go. The rules take these zeros as unknown.
            let unknown = match self.connection.tuples[0].source.ip() {
                IpAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
                IpAddr::V6(_) => IpAddr::from(Ipv6Addr::UNSPECIFIED),
            };
            self.connection.tuples[1].destination = (unknown, 0).into();
        }
    }

    /// The same flow once it has been answered.
    fn answered(mut self) -> Self {
        (self.connection.conntrack.iter_mut())
            .for_each(|it| it.status |= IPS_SEEN_REPLY | IPS_ASSURED);
        self
    }

    fn reversed(mut self) -> Self {
        self.direction = self.direction.opposite();
        self
    }

    fn judge(&self, rules: &RuleSet, devices: &Devices) -> Result<(), Objection> {
        let judge = |flow: &Flow| match self.entry {
            Some(_) => rules.judge(flow),
            None => rules.judge_assumed(flow),
        };
        self.connection.judge(judge, devices, self.direction)
    }
}

/// A trace whose flows have yet to be judged.
pub struct Judgement {
    steps: Explanation,
    legs: Vec<Leg>,
    traced: Result<FastOrWhyNot, DeadEnd>,
    offload: Option<Offload>,
    devices: Devices,
    has_nat: bool,
    client_can_list_rules: bool,
    /// What a fast path depends on, beyond what can be known in advance.
    conditions: Vec<&'static str>,
}

impl Judgement {
    pub fn new(
        router: &Router,
        question: &Question,
        steps: Explanation,
        legs: Vec<Leg>,
        traced: Result<FastOrWhyNot, DeadEnd>,
    ) -> Self {
        let is_ours = |namespace| explanation::network_namespace() == Some(namespace);
        Self {
            steps,
            legs,
            traced,
            offload: router.offload().cloned(),
            devices: router.offload_devices().clone(),
            has_nat: router.fast_path().filters.hooks.iter().any(|it| it.is_nat),
            client_can_list_rules: question.namespace.is_some_and(is_ours),
            conditions: Vec::new(),
        }
    }

    /// Waits for the offload thread.
    pub fn finish(mut self) -> Explanation {
        let traced = self.traced.clone();
        match traced.and_then(|fast| Ok(fast.and(self.judge_legs()?))) {
            Ok(Ok(())) if self.conditions.is_empty() => self.note("path", "fast", None),
            Ok(Ok(())) => {
                let conditions = self.conditions.join(" and ");
                self.note(
                    "path",
                    format_args!("fast once offloaded, if {conditions}"),
                    None,
                );
            }
            Ok(Err(reason)) => self.note("path", format_args!("kernel, because {reason}"), None),
            Err(dead_end) => self.note("result", dead_end, None),
        }
        self.steps
    }

    fn judge_legs(&mut self) -> Result<FastOrWhyNot, DeadEnd> {
        let legs = std::mem::take(&mut self.legs);
        let Some(offload) = self.offload.as_ref().filter(|_| !legs.is_empty()) else {
            let is_fast = legs.is_empty().then_some(());
            return Ok(is_fast.ok_or("the gateway cannot offload flows".into()));
        };
        let summary = offload.summary();
        let rules = match summary.unavailable.map_or_else(|| offload.rules(), Err) {
            Ok(rules) => rules,
            Err(cause) => return Ok(Err(format!("no flow can be offloaded: {cause}"))),
        };
        self.conditions.push("the firewall accepts the flow");
        if summary.flows >= summary.limit {
            self.conditions.push("the full table gets a place for it");
        }
        let mut fast = Ok(());
        for leg in legs {
            fast = fast.and(self.judge(leg, &rules)?);
        }
        Ok(fast)
    }

    fn judge(&mut self, mut leg: Leg, rules: &RuleSet) -> Result<FastOrWhyNot, DeadEnd> {
        let (heading, packets, flow) = match leg.subject {
            Subject::Inner => ("flow", "its packets", "its flow"),
            Subject::FromPeer => (
                "outer",
                "the packets from the peer",
                "the peer's outer flow",
            ),
            Subject::ToPeer => ("outer", "the packets to the peer", "the peer's outer flow"),
        };
        if leg.entry.is_some_and(|it| !it.is_plain()) {
            return Ok(Err(format!(
                "the conntrack entry of {flow} has a helper, a zone or another extension"
            )));
        }
        if leg.judge(rules, &self.devices) == Err(Objection::NoConntrackEntry) {
            leg.assume_entry(self.has_nat);
        }
        if leg.subject == Subject::Inner && leg.entry.is_none() {
            self.check_first_packet(&leg, rules)?;
        }
        match leg.answered().judge(rules, &self.devices) {
            Ok(()) => self.note(heading, format_args!("{packets} can be offloaded"), None),
            Err(objection) => {
                self.note_objection(heading, &objection);
                return match objection {
                    Objection::Dropped { .. } => {
                        Err(format!("dropped, since the firewall refuses {packets}"))
                    }
                    _ => Ok(Err(format!("the firewall must see each packet of {flow}"))),
                };
            }
        }
        match leg.subject {
            Subject::Inner => Ok(self.judge_answers(&leg, rules)),
            Subject::FromPeer | Subject::ToPeer => Ok(Ok(())),
        }
    }

    /// Most rule sets accept whatever is established, so only a first packet shows what they refuse.
    fn check_first_packet(&mut self, leg: &Leg, rules: &RuleSet) -> Result<(), DeadEnd> {
        if self.has_nat {
            self.conditions.push("NAT keeps its destination");
        }
        let Some(rule) = rules.refuses_first(&leg.connection.flow(&self.devices, leg.direction))
        else {
            return Ok(());
        };
        self.note(
            "flow",
            format_args!("{rule} refuses its first packet"),
            Some(&rule),
        );
        let destination = leg.connection.tuples[0].destination.ip();
        let or_nat = match self.has_nat {
            true => ", or NAT changes its destination",
            false => "",
        };
        Err(format!(
            "dropped by the firewall, unless it answers a connection from {destination}{or_nat}"
        ))
    }

    /// Looks at what the other direction means for a direction that the rules allow to offload.
    fn judge_answers(&mut self, leg: &Leg, rules: &RuleSet) -> FastOrWhyNot {
        let is_udp = leg.connection.tuples[0].transport == Transport::Udp;
        if is_udp && let Err(objection) = leg.judge(rules, &self.devices) {
            self.note_objection("one way", &objection);
            self.conditions.push("it is answered");
        }
        let Err(objection) = leg.answered().reversed().judge(rules, &self.devices) else {
            return Ok(());
        };
        self.note_objection("replies", &objection);
        match objection {
            Objection::Dropped { .. } if !is_udp => Err("the firewall refuses its replies".into()),
            _ => Ok(()),
        }
    }

    fn note_objection(&mut self, heading: &str, objection: &Objection) {
        self.note(heading, objection, objection.rule());
    }

    fn note(&mut self, heading: &str, text: impl Display, rule: Option<&RuleRef>) {
        let location = rule.filter(|_| self.client_can_list_rules).map(Into::into);
        self.steps
            .push(Step(heading.into(), text.to_string(), location));
    }
}
