//! Puts a sampled flow into the lanes' table, and permits its directions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tightwire_dataplane::{Direction, FlowId, TunnelId};
use tightwire_packet::{PrefixTable, Transport, Tuple};
use tightwire_protocol::Instant;
use tightwire_ruleset::{self as ruleset, Objection, RuleSet};

use crate::candidates::{CandidateState, Candidates};
use crate::conntrack::Entry;
use crate::devices::Path;
use crate::flows::{Decision, EntryState, Flows, Record};
use crate::refusals::{RefusalId, Refusals};
use crate::upkeep::{self, Schedule};
use crate::{Connection, Devices, Kernel, Refusal, Sample, SlowReason};

/// A packet that met the old rules as they were replaced may leave a moment later.
const TRANSIT: Duration = Duration::from_millis(1);
/// No packet is expected to wait longer in a qdisc.
const MAX_QUEUE_DELAY: Duration = Duration::from_secs(2);
const BACKLOG_POLL: Duration = Duration::from_millis(2);
/// Packets that were in Linux before a permit may be sampled for this long after it.
const IN_FLIGHT_GRACE: Duration = Duration::from_millis(100);
/// A flow keeps its input device until that has been silent for this long.
const INPUT_HOLD: Duration = Duration::from_secs(5);
/// An entry with a shorter time-out could expire between two refreshes.
const MIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Why a sampled packet has taken the kernel path, and in which tunnel if the path does not tell.
pub(crate) struct SlowCause {
    pub refusal: RefusalId,
    pub tunnel: Option<TunnelId>,
}

impl From<SlowReason> for SlowCause {
    fn from(reason: SlowReason) -> Self {
        let (refusal, tunnel) = (reason.into(), None);
        Self { refusal, tunnel }
    }
}

/// What admission changes beside its own state.
pub(crate) struct Context<'a, K> {
    pub devices: &'a Devices,
    pub flows: &'a mut Flows,
    pub schedule: &'a mut Schedule,
    pub refusals: &'a mut Refusals,
    pub kernel: &'a mut K,
}

enum Queue {
    /// No packet from before the last change can leave after this time.
    Drained(Instant),
    AskAgainAt(Instant),
}

pub(crate) struct Admission {
    /// `None` from a change until the new rules have been read.
    rules: Option<Arc<RuleSet>>,
    /// An earlier sample says nothing of the present rules and routes.
    valid_from: Instant,
    rules_from: Instant,
    /// The addresses of the last changed routes, and the time from which their samples count.
    rerouted: (PrefixTable<()>, Instant),
    /// By output device.
    queues: HashMap<u32, Queue>,
    candidates: Candidates,
    bypass: Arc<PrefixTable<()>>,
}

impl Admission {
    pub fn new(bypass: Arc<PrefixTable<()>>) -> Self {
        Self {
            rules: None,
            valid_from: Instant::default(),
            rules_from: Instant::default(),
            rerouted: Default::default(),
            queues: HashMap::new(),
            candidates: Candidates::default(),
            bypass,
        }
    }

    pub fn set_rules(&mut self, rules: Option<Arc<RuleSet>>, now: Instant) {
        (self.rules, self.rules_from) = (rules, now);
        self.queues.clear();
        self.candidates.forget_refusals();
        self.distrust_samples_before(now);
    }

    pub fn distrust_samples_before(&mut self, now: Instant) {
        self.valid_from = now + TRANSIT;
    }

    /// On a BGP router the routes change all the time, so samples of other addresses must still count.
    pub fn distrust_samples_within(&mut self, changed: PrefixTable<()>, now: Instant) {
        let (_, earlier) = std::mem::replace(&mut self.rerouted, (changed, now + TRANSIT));
        self.valid_from = self.valid_from.max(earlier);
    }

    pub fn free_memory(&mut self) {
        self.candidates = Candidates::default();
    }

    /// Returns `Ok` if the sample has brought its flow a step further.
    pub fn handle(
        &mut self,
        sample: &Sample,
        context: &mut Context<impl Kernel>,
    ) -> Result<(), SlowCause> {
        let path = context.devices.path(sample)?;
        let tuple = sample.tuple.ok_or(SlowReason::Protocol)?;
        if !sample.is_mid_flow {
            return Err(SlowReason::NewFlow.into());
        }
        // A packet leaves with the inverse of the tuple with which its answers arrive.
        if let Some((id, answers)) = context.flows.find(tuple.inverse()) {
            let tunnel = Some(context.flows.get(id).tunnel.1);
            let outcome = self.permit((id, answers.opposite()), path, sample.at, context);
            return outcome.map_err(|refusal| SlowCause { refusal, tunnel });
        }
        match self.candidates.note(tuple, sample.weight, sample.at) {
            CandidateState::Ready if self.rules.is_some() => {
                let outcome = self.add(tuple, path, context);
                match &outcome {
                    Ok(()) => self.candidates.forget(tuple),
                    Err(it) => self
                        .candidates
                        .refuse(tuple, it.tunnel, it.refusal, sample.at),
                }
                outcome
            }
            CandidateState::Refused(tunnel, refusal) => Err(SlowCause { refusal, tunnel }),
            CandidateState::Ready | CandidateState::TooShort => Err(SlowReason::NewFlow.into()),
        }
    }

    /// Adds a flow without permits. `translated` is the tuple of a packet that took `path`.
    fn add(
        &self,
        translated: Tuple,
        path: Path,
        context: &mut Context<impl Kernel>,
    ) -> Result<(), SlowCause> {
        let answer = translated.inverse();
        let entry = context
            .kernel
            .entry(answer)
            .map_err(|_| SlowReason::Conntrack)?;
        let tuples = entry.map_or([translated, answer], |it| it.tuples);
        let direction = match tuples[1] == answer {
            true => Direction::Original,
            false => Direction::Reply,
        };
        let device = match (path.input, path.output) {
            (None, _) => context
                .devices
                .listener(tuples[direction as usize].source.port()),
            (_, None) => context.devices.listener(translated.destination.port()),
            (input, output) => context.devices.tunnel(input).and(input).or(output),
        };
        // If no tunnel listens on the UDP port, the message is another program's.
        let tunnel = device
            .zip(context.devices.tunnel(device))
            .ok_or(SlowReason::Device)?;
        let paths = match direction {
            Direction::Original => [path, path.reversed()],
            Direction::Reply => [path.reversed(), path],
        };
        let record = Record::new(
            tunnel,
            entry.as_ref().map(EntryState::of),
            paths,
            context.kernel.now(),
        );

        let can_be_kept = |entry: Entry| {
            entry.is_plain() && upkeep::timeout_of_new(translated, context.kernel) >= MIN_TIMEOUT
        };
        let refusal: Refusal = if !entry.is_none_or(can_be_kept) {
            SlowReason::Conntrack.into()
        } else if entry
            .and_then(|it| it.tcp)
            .is_some_and(|it| !it.state.is_open())
        {
            SlowReason::NewFlow.into()
        } else if !path.is_outer() && tuples.iter().any(|it| self.bypasses(it)) {
            // The stateless fast path carries this flow, or would if it could.
            SlowReason::Path.into()
        } else if !context.flows.has_room_for(tuples[0], &path) {
            SlowReason::TableFull.into()
        } else if let Err(objection) =
            self.judge(&record, tuples, (direction, path), context.devices)
        {
            objection.into()
        } else {
            let sides = entry.and_then(|it| it.tcp).map(|it| it.sides);
            match context.flows.add(tuples, sides, record, context.kernel) {
                Some(id) => {
                    context.flows.set_unauthenticated(id, path.output.is_none());
                    context
                        .schedule
                        .check_soon(id, context.flows, context.kernel.now());
                    return Ok(());
                }
                None => SlowReason::TableFull.into(),
            }
        };
        Err(SlowCause {
            refusal: context.refusals.id(refusal),
            tunnel: Some(tunnel.1),
        })
    }

    /// Permits a direction whose packet has taken `path` at `at`.
    fn permit(
        &mut self,
        (id, direction): (FlowId, Direction),
        path: Path,
        at: Instant,
        context: &mut Context<impl Kernel>,
    ) -> Result<(), RefusalId> {
        let too_early = Err(SlowReason::NewFlow.into());
        let record = context.flows.get(id);
        let known = record.direction(direction);
        match context.flows.decision(id, direction) {
            _ if path.is_outer() != known.path.is_outer() => return Err(SlowReason::Device.into()),
            Some(Decision::Refused(refusal)) if path == known.path => return Err(refusal),
            Some(_) if at < known.decided_at + IN_FLIGHT_GRACE => return too_early,
            Some(Decision::Permitted) if path == known.path => return Err(SlowReason::Path.into()),
            Some(Decision::Permitted)
                if path.input != known.path.input && at < known.active_at + INPUT_HOLD =>
            {
                return Err(SlowReason::Device.into());
            }
            _ => {}
        }
        let is_tracked_tcp =
            record.entry.is_some() && context.flows.tuples(id)[0].transport == Transport::Tcp;
        let progress = context.flows.table.tcp_progress(id);
        let is_evidence = (!is_tracked_tcp || progress.is_guarded && !progress.has_ended())
            && at >= record.known_since
            && (at >= self.rerouted.1 || !is_within(context.flows.tuples(id), &self.rerouted.0))
            && self.is_under_present_rules(at, path.output, context)
            // The entry matched the record before the sample was taken, and must still match it now.
            && upkeep::confirm_entry(id, context.flows, context.kernel);
        if !is_evidence {
            return too_early;
        }
        let (record, tuples) = (context.flows.get(id), context.flows.tuples(id));
        match self.judge(record, tuples, (direction, path), context.devices) {
            Ok(()) => {}
            // New rules have turned conntrack on. The flow will be added again, with its entry.
            Err(Objection::NoConntrackEntry) => {
                context.flows.retire(id, context.kernel);
                return too_early;
            }
            Err(objection) => {
                let refusal = context.refusals.id(objection.into());
                context
                    .flows
                    .refuse((id, direction), path, refusal, context.kernel);
                return Err(refusal);
            }
        }
        if is_tracked_tcp {
            upkeep::make_liberal(id, context.flows, context.kernel)
                .map_err(|_| SlowReason::Conntrack)?;
        }
        let gate = context.devices.gate(&path);
        (context
            .flows
            .permit((id, direction), path, gate, context.kernel))
        .map_err(|_| SlowReason::TableFull)?;
        context
            .schedule
            .check_soon(id, context.flows, context.kernel.now());
        Ok(())
    }

    /// Whether a packet that was sampled at `at` is sure to have met the rules that we have.
    fn is_under_present_rules(
        &mut self,
        at: Instant,
        output: Option<u32>,
        context: &mut Context<impl Kernel>,
    ) -> bool {
        // A tunnel's device never holds packets back.
        let port = output.filter(|_| context.devices.tunnel(output).is_none());
        self.rules.is_some()
            && at >= self.valid_from
            && port.is_none_or(|port| self.has_drained(port, at, context.kernel))
            && context.kernel.rules_held_at(at)
    }

    /// Samples are taken behind the qdisc, where a packet that the old rules allowed may have waited.
    fn has_drained(&mut self, device: u32, at: Instant, kernel: &mut impl Kernel) -> bool {
        if at >= self.rules_from + MAX_QUEUE_DELAY {
            return true;
        }
        match self.queues.get(&device) {
            Some(&Queue::Drained(since)) => return at >= since,
            Some(&Queue::AskAgainAt(due)) if kernel.now() < due => {}
            _ => {
                let queue = match kernel.has_backlog(device) {
                    true => Queue::AskAgainAt(kernel.now() + BACKLOG_POLL),
                    false => Queue::Drained(kernel.now()),
                };
                self.queues.insert(device, queue);
            }
        }
        false
    }

    fn judge(
        &self,
        record: &Record,
        tuples: [Tuple; 2],
        (direction, path): (Direction, Path),
        devices: &Devices,
    ) -> Result<(), Objection> {
        let rules = self.rules.as_ref().expect("the callers have checked");
        let mut paths = record.directions.each_ref().map(|it| it.path);
        paths[direction as usize] = path;
        let connection = Connection {
            tuples,
            devices: paths.map(|it| (it.input, it.output)),
            conntrack: record.entry.map(|entry| ruleset::Conntrack {
                is_reply: false,
                status: entry.status,
                mark: entry.mark,
            }),
            mark: devices.mark(record.tunnel.0),
        };
        connection.judge(|flow| rules.judge(flow), devices, direction)
    }

    fn bypasses(&self, tuple: &Tuple) -> bool {
        [tuple.source, tuple.destination].map(|it| self.bypass.lookup(it.ip()).is_some())
            == [true; 2]
    }
}

/// Whether a flow has an address among the prefixes, before or after NAT.
pub(crate) fn is_within(tuples: [Tuple; 2], prefixes: &PrefixTable<()>) -> bool {
    let ends = tuples.map(|it| [it.source, it.destination]);
    (ends.as_flattened().iter()).any(|it| prefixes.lookup(it.ip()).is_some())
}
