//! The offloader's inputs: samples, changes on the host, and the time.

use std::sync::Arc;
use std::time::Duration;

use tightwire_dataplane::{Direction, FlowId, FlowWriter, MAX_FLOWS};
use tightwire_packet::{PrefixTable, Tuple};
use tightwire_protocol::Instant;
use tightwire_ruleset::RuleSet;

use crate::admission::{Admission, Context, SlowCause, is_within};
use crate::flows::{Decision, Flows};
use crate::refusals::Refusals;
use crate::upkeep::{self, Schedule};
use crate::{Devices, DirectionReport, FlowReport, FlowState, Kernel, Sample, SlowReason, Summary};

/// The bounds for the samples in each 4 ms. The first takes every packet of a few slow flows.
const SAMPLES_PER_TICK: std::ops::RangeInclusive<u32> = 4..=256;
const RATE_PERIOD: Duration = Duration::from_millis(100);
/// More samples are asked for while one in this many brings a flow further.
const USEFUL_SHARE: u32 = 16;

pub struct Offloader {
    devices: Devices,
    admission: Admission,
    flows: Flows,
    schedule: Schedule,
    refusals: Refusals,
    rate: SampleRate,
    /// The flows of an earlier process, until there are devices for them.
    inherited: Vec<FlowState>,
}

impl Offloader {
    /// A packet between two prefixes of `bypass` needs no offload.
    pub fn new(table: FlowWriter, bypass: Arc<PrefixTable<()>>) -> Self {
        Self {
            devices: Devices::default(),
            admission: Admission::new(bypass),
            flows: Flows::new(table),
            schedule: Schedule::default(),
            refusals: Refusals::new(),
            rate: SampleRate::default(),
            inherited: Vec::new(),
        }
    }

    /// Ends all permits, and the flows of tunnels that have stopped or changed their port.
    pub fn set_devices(&mut self, devices: Devices, kernel: &mut impl Kernel) {
        self.devices = devices;
        self.revoke_all(kernel);
        let has_left = |&id: &FlowId| {
            let record = self.flows.get(id);
            let mut sent = Direction::BOTH
                .into_iter()
                .filter(|&it| record.direction(it).path.input.is_none());
            let device = match sent.next() {
                // Another tunnel may have taken over the outer flow's listen port.
                Some(direction) => {
                    (self.devices).listener(self.flows.tuples(id)[direction as usize].source.port())
                }
                None => Some(record.tunnel.0),
            };
            self.devices.tunnel(device) != Some(record.tunnel.1)
        };
        for id in Vec::from_iter(self.flows.ids().filter(has_left)) {
            // The last check tells conntrack of the last packets.
            if upkeep::check(id, &mut self.flows, kernel).is_some() {
                self.flows.retire(id, kernel);
            }
        }
        if self.devices.0.is_empty() {
            return self.admission.free_memory();
        }
        for flow in std::mem::take(&mut self.inherited) {
            flow.add(&self.devices, &mut self.flows, &mut self.schedule, kernel);
        }
    }

    /// The flows for the next process.
    pub fn export(&self) -> Vec<FlowState> {
        let ids = self.flows.ids();
        let authentic = ids.filter(|&id| !self.flows.get(id).is_unauthenticated);
        authentic.map(|id| FlowState::of(id, &self.flows)).collect()
    }

    /// The flows are added when the offloader next gets devices.
    pub fn import(&mut self, flows: Vec<FlowState>) {
        self.inherited = flows;
    }

    /// Ends all permits. With `None`, none is given until the new rules are known.
    pub fn set_rules(&mut self, rules: Option<Arc<RuleSet>>, kernel: &mut impl Kernel) {
        self.flows.revoke_all(kernel);
        self.refusals.forget_rules();
        self.admission.set_rules(rules, kernel.now());
    }

    /// For a change that may concern any flow. New samples restore the permits that still hold.
    pub fn revoke_all(&mut self, kernel: &mut impl Kernel) {
        self.flows.revoke_all(kernel);
        self.admission.distrust_samples_before(kernel.now());
    }

    /// For a change of the routes to these addresses. It takes a look at every flow.
    pub fn revoke_within(&mut self, changed: PrefixTable<()>, kernel: &mut impl Kernel) {
        let is_concerned = |&id: &FlowId| is_within(self.flows.tuples(id), &changed);
        for id in Vec::from_iter(self.flows.ids().filter(is_concerned)) {
            self.flows.revoke_both(id, kernel);
        }
        self.admission
            .distrust_samples_within(changed, kernel.now());
    }

    pub fn handle_sample(&mut self, sample: &Sample, kernel: &mut impl Kernel) {
        let mut context = Context {
            devices: &self.devices,
            flows: &mut self.flows,
            schedule: &mut self.schedule,
            refusals: &mut self.refusals,
            kernel,
        };
        let outcome = self.admission.handle(sample, &mut context);
        self.rate.note(sample.at, outcome.is_ok());
        let SlowCause { refusal, tunnel } = outcome.err().unwrap_or(SlowReason::NewFlow.into());
        let inner = (self.devices.tunnel(sample.input)).or(self.devices.tunnel(sample.output));
        // An outer sample counts only if it is refused, because the inner packet is sampled too.
        let is_refused = !matches!(
            self.refusals.get(refusal).reason,
            SlowReason::NewFlow | SlowReason::Path
        );
        if let Some(tunnel) = inner.or(tunnel.filter(|_| is_refused)) {
            self.refusals.count(tunnel, refusal, sample.weight);
        }
    }

    /// For a conntrack entry that has been deleted.
    pub fn handle_deleted(&mut self, original: Tuple, kernel: &mut impl Kernel) {
        if let Some((id, _)) = self.flows.find(original) {
            upkeep::check(id, &mut self.flows, kernel);
        }
    }

    /// Does one piece of work that is due, in a few microseconds. Returns whether there was one.
    pub fn work(&mut self, kernel: &mut impl Kernel) -> bool {
        if let Some(id) = self.flows.table.poll_notice() {
            if self.flows.is_live(id) {
                upkeep::check(id, &mut self.flows, kernel);
            }
            return true;
        }
        self.schedule.run_one(&mut self.flows, kernel) || self.flows.free_one(kernel.now())
    }

    /// When [`Self::work`] has to be called again, unless a lane wakes the caller before.
    pub fn next_work(&self) -> Option<Instant> {
        let times = [self.schedule.next_due(), self.flows.next_free()];
        times.into_iter().flatten().min()
    }

    pub fn has_flows(&self) -> bool {
        self.flows.len() > 0
    }

    /// How many packets of each 4 ms a CPU should sample.
    pub fn samples_per_tick(&self) -> u32 {
        self.rate.per_tick
    }

    pub fn summary(&self) -> Summary {
        let (mut tunnels, counts) = (self.refusals.summaries(), self.flows.counts_by_tunnel());
        tunnels.resize_with(tunnels.len().max(counts.len()), Default::default);
        (tunnels.iter_mut().zip(counts)).for_each(|(tunnel, &count)| tunnel.flows = count);
        Summary {
            is_active: !self.devices.0.is_empty(),
            unavailable: None,
            flows: self.flows.len(),
            limit: MAX_FLOWS,
            tunnels,
        }
    }

    /// The flows whose places in the table are in this range.
    pub fn reports(&self, places: std::ops::Range<u32>) -> impl Iterator<Item = FlowReport> {
        let ids = places.map(FlowId).filter(|&id| self.flows.is_live(id));
        ids.map(|id| self.report(id))
    }

    fn report(&self, id: FlowId) -> FlowReport {
        let (record, tuples) = (self.flows.get(id), self.flows.tuples(id));
        let direction = |direction: Direction| DirectionReport {
            tuple: tuples[direction as usize],
            translated: tuples[direction.opposite() as usize].inverse(),
            input: record.direction(direction).path.input,
            output: record.direction(direction).path.output,
            refusal: match self.flows.decision(id, direction) {
                Some(Decision::Permitted) => None,
                Some(Decision::Refused(refusal)) => Some(self.refusals.get(refusal).clone()),
                None => Some(SlowReason::NewFlow.into()),
            },
            traffic: self.flows.table.traffic(id, direction),
        };
        let (tunnel, path) = (record.tunnel.1, record.directions[0].path);
        let mut tunnels = [path.input, path.output]
            .into_iter()
            .filter_map(|it| self.devices.tunnel(it));
        FlowReport {
            tunnel,
            other_tunnel: tunnels.find(|&it| it != tunnel),
            is_outer: path.is_outer(),
            directions: Direction::BOTH.map(direction),
        }
    }
}

/// Samples more while many flows wait, and less while the samples are of short or refused flows.
struct SampleRate {
    per_tick: u32,
    period_end: Instant,
    samples: u32,
    useful: u32,
}

impl Default for SampleRate {
    fn default() -> Self {
        Self {
            per_tick: *SAMPLES_PER_TICK.start(),
            period_end: Instant::default(),
            samples: 0,
            useful: 0,
        }
    }
}

impl SampleRate {
    fn note(&mut self, at: Instant, is_useful: bool) {
        if at >= self.period_end {
            let wanted = match self.useful * USEFUL_SHARE > self.samples {
                true => self.per_tick * 2,
                false => self.per_tick / 2,
            };
            *self = Self {
                per_tick: wanted.clamp(*SAMPLES_PER_TICK.start(), *SAMPLES_PER_TICK.end()),
                period_end: at + RATE_PERIOD,
                ..Self::default()
            };
        }
        self.samples += 1;
        self.useful += u32::from(is_useful);
    }
}
