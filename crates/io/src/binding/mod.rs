//! Keeps AF_XDP sockets on the ports' NICs, as those NICs come, go and change.
//!
//! NICs share UMEMs, so all NICs are bound again together. A thread of its own does that, while the
//! kernel path carries the traffic. Each NIC gets zero-copy, or else copy mode, or else no sockets.

mod binder;
pub(crate) mod groups;
mod handover;
mod link_drops;
mod nic;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::Waker;
use std::time::{Duration, Instant};

use tightwire_dataplane::{Lanes, Pools, QueueCounters};
use tightwire_host::netlink::Link;
use tightwire_host::topology::Interrupts;
use tightwire_sandbox::threads::watchdog::{HangLimit, Heartbeat};
use tightwire_sandbox::threads::{self, Role};

use crate::lane_ports::{Handover, LaneNics, NicSet};
use crate::ports::nics_beneath;
use crate::xdp::Program;
pub(crate) use binder::Binder;
pub use handover::{AttachedNic, NicsState};
pub(crate) use nic::{BoundNic, NicPlan};

/// A NIC that is down for this long is released. While it is bound, Linux refuses to remove its
/// queues or to give it an MTU that XDP cannot have.
const RELEASE_AFTER: Duration = Duration::from_secs(2);
/// After this many bindings in a row, each further binding waits for the pause.
const IMMEDIATE_BINDINGS: u32 = 4;
const SLOW_BINDING_PAUSE: Duration = Duration::from_secs(10);
/// The wait for the lanes' final counters. A lane answers between two batches.
const LANE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a stop waits for a binding in progress.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Nics {
    binder: Binder,
    /// Sorted by interface index. Empty while the NICs are being bound.
    pub bound: Vec<BoundNic>,
    binding: Option<Receiver<Binding>>,
    /// The channel to each lane.
    handovers: Vec<Sender<Handover>>,
    /// When each NIC that is down was first seen so.
    down_since: HashMap<u32, Instant>,
    /// Devices that have left the namespace since the last check.
    left: BTreeSet<u32>,
    /// The number of bindings since all NICs last matched their plans.
    streak: u32,
    bound_at: Instant,
    /// The counters of closed sockets, by the NIC's name.
    earlier: HashMap<String, Vec<QueueCounters>>,
    /// `None` leaves the interrupts alone.
    pub interrupts: Option<Interrupts>,
    /// The bound NICs when the interrupts were last pinned, and whether each had a carrier.
    placed_for: Option<Vec<(u32, bool)>>,
    waker: Waker,
}

/// The result of the thread that binds NICs.
struct Binding {
    bound: Vec<BoundNic>,
    sets: Vec<NicSet>,
    /// For each NIC, the frames that were lost in the transmit rings of its closed sockets.
    abandoned: Vec<(String, u64)>,
}

/// Waits for the thread that binds the NICs, since that thread may still have to restore an MTU.
impl Drop for Nics {
    fn drop(&mut self) {
        if let Some(binding) = &self.binding {
            let _ = binding.recv_timeout(STOP_TIMEOUT);
        }
    }
}

impl Nics {
    pub fn new(binder: Binder, interrupts: Option<Interrupts>, waker: Waker) -> Self {
        Self {
            binder,
            bound: Vec::new(),
            binding: None,
            handovers: Vec::new(),
            down_since: HashMap::new(),
            left: BTreeSet::new(),
            streak: 0,
            bound_at: Instant::now(),
            earlier: HashMap::new(),
            interrupts,
            placed_for: None,
            waker,
        }
    }

    /// Returns a plan for each NIC beneath the ports, unless the NIC has been down for a while.
    pub fn plans(&mut self, links: &BTreeMap<u32, Link>, ports: &[String]) -> Vec<NicPlan> {
        let nics = nics_beneath(links, ports);
        (self.down_since).retain(|device, _| nics.get(device).is_some_and(|nic| !nic.is_up));
        let is_wanted = |nic: &&Link| {
            nic.is_up || {
                let since = self.down_since.entry(nic.index);
                since.or_insert_with(Instant::now).elapsed() < RELEASE_AFTER
            }
        };
        let wanted = nics.into_values().filter(is_wanted);
        wanted.map(|nic| self.binder.plan(nic)).collect()
    }

    /// Binds the NICs for the first time, on the calling thread.
    pub fn bind(
        &mut self,
        plans: Vec<NicPlan>,
        program: Option<&mut Program>,
        inherited: NicsState<OwnedFd>,
    ) -> Vec<LaneNics> {
        let earlier = self.import(inherited, &plans);
        let (bound, sets) = self.binder.bind(plans, earlier);
        self.adopt(bound, &sets, program);
        let for_lane = |first| {
            let (sender, handovers) = mpsc::channel();
            self.handovers.push(sender);
            LaneNics {
                first,
                handovers,
                busy_poll: self.binder.busy_poll,
            }
        };
        sets.into_iter().map(for_lane).collect()
    }

    pub fn note_removed(&mut self, devices: BTreeSet<u32>) {
        self.left.extend(devices);
    }

    /// Checks each NIC for stalls. The caller does this after each link change, and once a second.
    pub(crate) fn check(&mut self, links: &BTreeMap<u32, Link>) {
        let now = Instant::now();
        for nic in &mut self.bound {
            let link = links.get(&nic.plan.device);
            nic.check(now, link.is_some_and(|it| it.has_carrier));
        }
    }

    /// Returns whether the NICs must be bound again, and removes the plans of deleted devices.
    pub(crate) fn need_binding(&mut self, plans: &mut Vec<NicPlan>) -> bool {
        if self.binding.is_some() {
            return false;
        }
        let left = mem::take(&mut self.left);
        for nic in &mut self.bound {
            nic.is_detached |= left.contains(&nic.plan.device);
        }
        self.follow_unattached(plans);
        // A deleted veth answers no query, so it would pass for a new NIC until its event is read.
        let is_bound = |plan: &NicPlan| self.bound.iter().any(|it| it.plan.device == plan.device);
        plans.retain(|plan| is_bound(plan) || !Link::is_gone(plan.device));
        let matches = |(nic, plan): (&BoundNic, &NicPlan)| nic.matches(plan);
        if self.bound.len() == plans.len() && self.bound.iter().zip(&*plans).all(matches) {
            self.streak = 0;
            return false;
        }
        // If some NIC never matches its plan, the pause keeps the others bound most of the time.
        self.streak < IMMEDIATE_BINDINGS || self.bound_at.elapsed() > SLOW_BINDING_PAUSE
    }

    /// Adds and removes the veths that get no program. A bridge's containers come and go all the
    /// time, and must not cost the other NICs their sockets.
    fn follow_unattached(&mut self, plans: &[NicPlan]) {
        let is_current = |nic: &BoundNic| !nic.is_detached && plans.contains(&nic.plan);
        (self.bound).retain(|nic| !nic.stays_unattached() || is_current(nic));
        for plan in plans.iter().filter(|it| it.avoids_copy_mode) {
            let place = (self.bound).binary_search_by_key(&plan.device, |nic| nic.plan.device);
            let Err(place) = place else { continue };
            let mut nic = BoundNic::new(plan.clone(), None, self.binder.required_mode);
            if nic.stays_unattached() {
                nic.attach(&self.binder.code, self.binder.required_mode);
                self.bound.insert(place, nic);
            }
        }
    }

    /// Starts the thread that binds the NICs. The XDP program must have stopped taking frames.
    pub(crate) fn start_binding(&mut self, plans: Vec<NicPlan>, lanes: &Lanes) {
        let last = lanes.status(LANE_TIMEOUT).map(|status| status.queues);
        for BoundNic { plan, .. } in &self.bound {
            let counts = self.counters(&plan.name, last.as_deref().unwrap_or_default());
            if !counts.is_empty() {
                self.earlier.insert(plan.name.clone(), counts);
            }
        }
        let count = self.handovers.len();
        let closing = self.hand_over(NicSet::sharing(Pools::for_lanes(count), count), lanes);
        let (done, binding) = mpsc::channel();
        let (binder, waker) = (self.binder.clone(), self.waker.clone());
        let earlier = mem::take(&mut self.bound);
        let bind = move || {
            let heartbeat = Heartbeat::start(HangLimit::LongJobs, Waker::noop().clone());
            closing
                .into_iter()
                .map(drop)
                .for_each(|()| heartbeat.beat());
            let lost = |nic: &BoundNic| (nic.plan.name.clone(), nic.untaken_frames());
            let abandoned = earlier.iter().map(lost).collect();
            let (bound, sets) = binder.bind(plans, earlier);
            let _ = done.send(Binding {
                bound,
                sets,
                abandoned,
            });
            waker.wake();
        };
        // Without a thread no NIC is bound, so the next check tries again.
        let thread = threads::spawn("bind", Role::of_ports(), bind);
        let thread = thread.inspect_err(|error| tracing::warn!("{}", error.to_line()));
        self.binding = thread.is_ok().then_some(binding);
    }

    /// Gives the lanes their new NICs if the binding has finished, and returns whether it has.
    pub(crate) fn finish_binding(&mut self, program: Option<&mut Program>, lanes: &Lanes) -> bool {
        let Some(binding) = self.binding.as_ref().and_then(|it| it.try_recv().ok()) else {
            return false;
        };
        self.binding = None;
        for (nic, frames) in binding.abandoned {
            if let Some(first) = self.earlier.get_mut(&nic).and_then(|it| it.first_mut()) {
                first.dropped += frames;
            }
        }
        self.adopt(binding.bound, &binding.sets, program);
        self.hand_over(binding.sets, lanes);
        true
    }

    /// Pins the interrupts after a binding and whenever a carrier changes, since a driver that
    /// resets its NIC may spread the interrupts again.
    pub(crate) fn place_interrupts(&mut self, links: &BTreeMap<u32, Link>) {
        let Some(interrupts) = self.interrupts.as_mut().filter(|_| self.binding.is_none()) else {
            return;
        };
        // A NIC that is down may have freed its interrupts.
        let is_up = |nic: &&BoundNic| links.get(&nic.plan.device).is_some_and(|it| it.is_up);
        let ours = (self.bound.iter().filter(is_up)).filter(|nic| nic.sockets.is_some());
        let has_carrier = |device| (device, links.get(&device).is_some_and(|it| it.has_carrier));
        let carriers = ours.clone().map(|nic| has_carrier(nic.plan.device));
        let now = Some(carriers.collect());
        if now != self.placed_for {
            self.placed_for = now;
            let locations: Vec<_> = ours.map(|nic| nic.plan.location()).collect();
            for warning in interrupts.place(&locations) {
                tracing::warn!("{warning}");
            }
        }
    }

    /// Returns the totals of each queue. `lanes` has the counters of the open sockets.
    pub fn counters(&self, nic: &str, lanes: &[QueueCounters]) -> Vec<QueueCounters> {
        let bound = self.bound.iter().find(|it| it.plan.name == nic);
        let id = bound.and_then(|it| it.sockets).map(|it| it.id);
        let mut counts = self.earlier.get(nic).cloned().unwrap_or_default();
        let mut open = Vec::from_iter(lanes.iter().copied().filter(|it| Some(it.port) == id));
        // The device's count includes most of the drops that the sockets have counted.
        let counted = open.iter().map(|it| it.dropped).sum();
        let link = bound.and_then(|it| it.link_drops.as_ref());
        if let Some((first, link)) = open.first_mut().zip(link) {
            first.dropped += link.count().saturating_sub(counted);
        }
        for (number, now) in open.into_iter().enumerate() {
            match counts.get_mut(number) {
                Some(sum) => sum.add(&now),
                None => counts.push(now),
            }
        }
        counts
    }

    fn adopt(&mut self, bound: Vec<BoundNic>, sets: &[NicSet], program: Option<&mut Program>) {
        (self.bound, self.bound_at) = (bound, Instant::now());
        self.placed_for = None;
        self.streak = self.streak.saturating_add(1);
        let Some(program) = program else { return };
        for nic in &mut self.bound {
            let Some(nic_index) = nic.sockets.map(|it| it.id.0) else {
                continue;
            };
            let shares = sets
                .iter()
                .flat_map(|set| &set.nics[usize::from(nic_index)]);
            let mut sockets = shares.flat_map(|share| share.sockets());
            if let Err(error) =
                sockets.try_for_each(|(queue, fd)| program.set_socket(nic_index, queue, fd))
            {
                nic.use_kernel_path(error.to_string());
            }
        }
    }

    /// Sends each lane its new sockets, and returns the channel on which the old sockets come back.
    fn hand_over(&self, sets: Vec<NicSet>, lanes: &Lanes) -> Receiver<NicSet> {
        let (back, returned) = mpsc::channel();
        for (handovers, set) in self.handovers.iter().zip(sets) {
            // Fails only once the lane has stopped.
            let _ = handovers.send((set, back.clone()));
        }
        lanes.exchange_nics();
        returned
    }
}
