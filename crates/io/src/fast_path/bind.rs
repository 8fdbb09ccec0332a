//! Finds each NIC's best path: zero-copy, then copy mode, then the kernel's.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tightwire_dataplane::{Pools, PortId, Threads, TxQueue};
use tightwire_host::ethtool;
use tightwire_host::ethtool::Queues;
use tightwire_host::machine::NicSite;
use tightwire_host::netlink::Link;
use tightwire_sys::{Context, Error};

use super::groups::{self, GroupPlan, Member};
use super::link_drops::LinkDrops;
use crate::driver::{Driver, OFFLOADS_BEAT_COPY_MODE};
use crate::lane_ports::Trains;
use crate::xdp::{Attachment, Code, Features, MAX_PORTS, MAX_QUEUES};
use crate::xsk::{
    BindError, Class, Group, Home, MultiBuffer, Queue, QueuePlan, ReuseGuard, Room, Shape,
    StallWatch, fill_level,
};
use crate::{FramePool, Mode, Nic, NicSet};

/// For a mode that a NIC has just had. Linux frees the old frames' locked memory in the background.
const RETRIES: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// For huge pages, likewise. Where another program has them, each binding takes this much longer.
const HUGE_PAGE_PATIENCE: Duration = Duration::from_millis(500);

/// What binding a NIC depends on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub device: u32,
    pub name: String,
    pub mtu: u32,
    pub queues: Queues,
    /// Why the driver must not get the program.
    pub refusal: Option<String>,
    /// It is to have zero-copy or the kernel path.
    pub shuns_copy_mode: bool,
}

/// A NIC on its way down from the best path to one that works, and then on that path.
pub struct Bound {
    pub plan: Plan,
    pub driver: Driver,
    pub sockets: Option<Sockets>,
    /// Those whose first queue is one of its own.
    pub frame_pools: Vec<FramePool>,
    /// Why it has no better path.
    pub reason: Option<String>,
    /// It has the kernel path since that is the faster one.
    pub is_left_to_linux: bool,
    pub sends_trains: bool,
    /// Present if it has sockets.
    pub link_drops: Option<LinkDrops>,
    /// One for each lane that has a queue on it.
    stall_watches: Vec<StallWatch>,
    reuse_guard: Option<Arc<ReuseGuard>>,
    /// Another XDP program is in the way.
    is_occupied: bool,
    /// It has left the namespace, or its driver has dropped the program. Either ends the attachment.
    pub is_detached: bool,
    attachment: Option<Attached>,
    /// The queues, counted from the first, on which a socket can send.
    sending_queues: u32,
    /// The descriptors of each of the NIC's own receive rings.
    ring: usize,
    mode: Option<Mode>,
}

struct Attached {
    _attachment: Attachment,
    /// The receive queues that the NIC had without the program.
    own_queues: u32,
    /// The count just after attaching, for a driver that forgets the program in a reset.
    carrier_changes: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct Sockets {
    pub id: PortId,
    pub shape: Shape,
}

/// All that any thread needs to bind NICs.
#[derive(Clone)]
pub struct Binder {
    /// Or why there is none.
    pub code: Result<Code, String>,
    /// A NIC has this mode, or takes the kernel path.
    pub insist: Option<Mode>,
    pub threads: Threads,
    pub busy_poll: bool,
    /// Trains and the kernel path meet qdiscs and netfilter, so no packet may be meant to skip those.
    pub skips_no_filter: bool,
}

impl Binder {
    pub fn plan(&self, link: &Link) -> Plan {
        let driver = Driver::of(&link.name);
        Plan {
            refusal: driver.refusal(&link.name),
            shuns_copy_mode: self.may_choose_linux() && driver.carries_super_packets(&link.name),
            ..Plan::of(link)
        }
    }

    fn may_choose_linux(&self) -> bool {
        self.skips_no_filter && self.insist.is_none()
    }

    /// Attaches to the NICs and binds their queues. The sockets of `earlier` must be closed; its
    /// attachments are kept, since making one costs some NICs their carrier.
    pub fn bind(&self, plans: Vec<Plan>, mut earlier: Vec<Bound>) -> (Vec<Bound>, Vec<NicSet>) {
        let mut retries = RETRIES;
        // Some drivers run the program only on the queues that they had when it was attached.
        let is_same = |old: &Plan, new: &Plan| (old.device, old.queues) == (new.device, new.queues);
        earlier.retain(|old| !old.is_detached && plans.iter().any(|plan| is_same(&old.plan, plan)));
        let mut nics = Vec::new();
        for plan in plans {
            let old = earlier
                .iter_mut()
                .find(|old| old.plan.device == plan.device);
            let mut nic = Bound::new(plan, old.and_then(|old| old.attachment.take()), self.insist);
            if nics.len() < MAX_PORTS as usize {
                nic.attach(&self.code, self.insist);
            } else {
                nic.give_up(format!("a process accelerates at most {MAX_PORTS} NICs"));
            }
            nics.push(nic);
        }
        loop {
            match self.try_bind(&mut nics) {
                Ok(sets) => return (nics, sets),
                Err((place, _)) if retries > 0 && had_its_mode(&earlier, &nics[place]) => {
                    retries -= 1;
                    thread::sleep(RETRY_PAUSE);
                }
                Err((place, error)) => nics[place].step_down(error.to_line(), self.insist),
            }
        }
    }

    /// Names the place of a NIC that cannot have its mode.
    fn try_bind(&self, nics: &mut [Bound]) -> Result<Vec<NicSet>, (usize, Error)> {
        let mut pools = Pools::for_lanes(self.threads.lanes);
        let queues = self.bind_groups(nics, &mut pools)?;
        let mut sets = NicSet::sharing(pools, self.threads.lanes);
        for (place, queues) in queues.into_iter().enumerate() {
            nics[place].sockets = nics[place].class().map(|class| Sockets {
                id: PortId(sets[0].nics.len() as u8),
                shape: shape(nics, class),
            });
            if let Some(mode) = nics[place].mode {
                self.deal(queues, mode, &mut nics[place], &mut sets)
                    .map_err(|error| (place, error))?;
                let mut trains = self.trains(&nics[place]);
                nics[place].sends_trains = trains.is_some();
                nics[place].link_drops = Some(LinkDrops::from_now(&nics[place].plan.name));
                for set in &mut sets {
                    let has_queue = matches!(set.nics.last(), Some(Some(_)));
                    set.trains.push(trains.take_if(|_| has_queue));
                }
            }
        }
        Ok(sets)
    }

    /// With more queues, or with a qdisc, a train and single frames could overtake each other.
    fn trains(&self, nic: &Bound) -> Option<Trains> {
        let name = &nic.plan.name;
        let gains = self.may_choose_linux() && nic.driver.is_veth();
        let has_no_qdisc = || Link::named(name).is_some_and(|link| !link.has_qdisc);
        (gains && ethtool::has_one_queue(name) && has_no_qdisc())
            .then(|| Trains::open(nic.plan.device).ok())?
    }

    /// Returns each NIC's queues.
    fn bind_groups(
        &self,
        nics: &mut [Bound],
        pools: &mut Pools,
    ) -> Result<Vec<Vec<Queue>>, (usize, Error)> {
        nics.iter_mut().for_each(|nic| nic.frame_pools.clear());
        let members: Vec<_> = nics.iter().map(Bound::member).collect();
        let patience = Instant::now() + HUGE_PAGE_PATIENCE;
        let mut bound: Vec<Vec<Queue>> = nics.iter().map(|_| Vec::new()).collect();
        for GroupPlan {
            class,
            node,
            queues,
        } in groups::plan(&members)
        {
            let plan = |&(number, place): &(u32, usize)| nics[place].queue(number, self.busy_poll);
            let plans: Vec<_> = queues.iter().map(plan).collect();
            let group = Group::bind(
                &plans,
                shape(nics, class),
                self.threads,
                Home { node, patience },
            )
            .map_err(|BindError { queue, error }| (queues[queue].1, error))?;
            nics[queues[0].1].frame_pools.push(group.frames);
            for ((_, place), queue) in queues.into_iter().zip(group.into_queues(pools)) {
                bound[place].push(queue);
            }
        }
        Ok(bound)
    }

    /// Gives each lane its queues of one NIC.
    fn deal(
        &self,
        mut queues: Vec<Queue>,
        mode: Mode,
        bound: &mut Bound,
        sets: &mut [NicSet],
    ) -> Result<(), Error> {
        let needs_guard = mode == Mode::Copy && bound.driver.sends_copy_mode_in_place();
        let guard = needs_guard.then(|| ReuseGuard::open(bound.plan.device).map(Arc::new));
        bound.reuse_guard = guard.transpose().to("watch its link")?;
        bound.confirm_reuse();
        bound.stall_watches.clear();
        let umems: Vec<_> = queues.iter().map(|queue| queue.umem).collect();
        for (lane, set) in sets.iter_mut().enumerate() {
            let sender = Threads::sending_queue(lane, bound.sending_queues as usize);
            set.tx_queues.push(TxQueue {
                lane: self.threads.lane_of(sender),
                umem: umems[sender],
            });
            let is_ours = |queue: &mut Queue| self.threads.lane_of(queue.number as usize) == lane;
            let ours: Vec<_> = queues.extract_if(.., is_ours).collect();
            let (is_virtual, guard) = (bound.driver.is_virtual(), bound.reuse_guard.clone());
            let nic = (!ours.is_empty()).then(|| Nic::new(ours, mode, is_virtual, guard));
            let nic = nic.transpose().to("watch its sockets")?;
            (bound.stall_watches).extend(nic.as_ref().map(Nic::stall_watch));
            set.nics.push(nic);
        }
        Ok(())
    }
}

impl Plan {
    pub fn of(link: &Link) -> Self {
        Self {
            device: link.index,
            name: link.name.clone(),
            mtu: link.mtu,
            queues: queues_of(&link.name),
            refusal: None,
            shuns_copy_mode: false,
        }
    }

    pub fn site(&self) -> NicSite {
        NicSite::of(&self.name, self.device, self.queues.receive)
    }
}

impl Bound {
    fn new(plan: Plan, attachment: Option<Attached>, insist: Option<Mode>) -> Self {
        Self {
            driver: Driver::of(&plan.name),
            plan,
            sockets: None,
            frame_pools: Vec::new(),
            reason: None,
            is_left_to_linux: false,
            sends_trains: false,
            link_drops: None,
            stall_watches: Vec::new(),
            reuse_guard: None,
            is_occupied: false,
            is_detached: false,
            attachment,
            sending_queues: 1,
            ring: 0,
            mode: insist.or(Some(Mode::ZeroCopy)),
        }
    }

    /// Whether binding it again, as it is `now`, would come to the same.
    pub fn suits(&self, now: &Plan) -> bool {
        // No event says that another XDP program has gone.
        if self.is_detached || self.is_occupied && !has_xdp_program(&now.name) {
            return false;
        }
        let demand = |mtu| {
            (
                Room::for_mtu(mtu),
                mtu > self.driver.most_mtu_in_one_piece(),
            )
        };
        let is_alike = self.sockets.is_some() && demand(now.mtu) == demand(self.plan.mtu);
        let mtu = if is_alike { now.mtu } else { self.plan.mtu };
        *now == Plan {
            mtu,
            ..self.plan.clone()
        }
    }

    /// Looks for what sends no event: a stalled transmit ring, and a program that the driver has
    /// dropped. To be called after each change of the link, and once a second.
    pub fn check(&mut self, now: Instant, has_carrier: bool) {
        self.confirm_reuse();
        (self.stall_watches.iter_mut()).for_each(|it| it.check(now, has_carrier));
        let before = self.attachment.as_ref().and_then(|it| it.carrier_changes);
        self.is_detached |= before.is_some() && before != carrier_changes(&self.plan.name);
    }

    fn confirm_reuse(&self) {
        let name = &self.plan.name;
        let is_up = || Link::named(name).is_some_and(|link| link.is_up);
        if let Some(guard) = &self.reuse_guard {
            guard.confirm(|| is_up() && self.driver.flaw(name).is_none());
        }
    }

    /// The first queue whose transmit ring has stopped draining.
    pub fn stalled_queue(&self) -> Option<u32> {
        let stalled = self.stall_watches.iter().find(|it| it.is_stalled());
        stalled.map(|it| it.queue)
    }

    /// Its sockets, unless its traffic must take the kernel path because one of them is stalled.
    pub fn working_sockets(&self) -> Option<Sockets> {
        self.sockets.filter(|_| self.stalled_queue().is_none())
    }

    /// The frames in its transmit rings that the driver has not taken.
    pub fn untaken_frames(&self) -> u64 {
        self.stall_watches.iter().map(StallWatch::untaken).sum()
    }

    pub(crate) fn give_up(&mut self, reason: String) {
        (self.mode, self.sockets, self.attachment) = (None, None, None);
        (self.reason, self.link_drops, self.sends_trains) = (Some(reason), None, false);
        (self.stall_watches, self.reuse_guard) = (Vec::new(), None);
        // Some drivers take back the queues that they added for the program.
        self.plan.queues = queues_of(&self.plan.name);
    }

    fn attach(&mut self, code: &Result<Code, String>, insist: Option<Mode>) {
        // Even for a moment, a program would cost the other end its offloads.
        if self.plan.shuns_copy_mode && self.driver.is_veth() {
            return self.step_down(self.driver.no_zero_copy(), insist);
        }
        if let Some(refusal) = self.plan.refusal.clone() {
            return self.give_up(refusal);
        }
        let code = match code {
            Ok(code) => code,
            Err(reason) => return self.give_up(reason.clone()),
        };
        let (device, name) = (self.plan.device, &self.plan.name);
        let features = || code.features(device).unwrap_or(Features::UNKNOWN);
        // Attaching is no proof of this, since some drivers take any MTU once they have a program.
        let announced = features();
        let multi_buffer = MultiBuffer::of(&self.driver, announced);
        if let Some(limit) = multi_buffer.limit_below(self.plan.mtu, Mode::Copy) {
            return self.give_up(limit.to_string());
        }
        let has_multi_buffer = multi_buffer.is_in_copy_mode();
        let attach = || {
            let forgets = self.driver.forgets_program_on_reset();
            // The plan may be from when an earlier attachment had added queues.
            let own_queues = queues_of(name).receive;
            code.attach(device).map(|attachment| Attached {
                _attachment: attachment,
                own_queues,
                carrier_changes: forgets.then(|| carrier_changes(name)).flatten(),
            })
        };
        let own_queues = match self.attachment.take().map_or_else(attach, Ok) {
            Ok(attachment) => self.attachment.insert(attachment).own_queues,
            Err(error) => {
                self.is_occupied = has_xdp_program(name);
                let (mtu, native) = (self.plan.mtu, announced.native);
                let reason = (self.driver).explain_attach(&error, mtu, native, has_multi_buffer);
                return self.give_up(reason);
            }
        };
        // Asked after attaching, which changes these answers on some drivers.
        self.plan.queues = queues_of(name);
        self.sending_queues = self.driver.sending_queues(self.plan.queues, own_queues);
        let ring = ethtool::receive_ring_sizes(name).unwrap_or_default();
        self.ring = ring.0 as usize;
        let features = features();
        let limit =
            MultiBuffer::of(&self.driver, features).limit_below(self.plan.mtu, Mode::ZeroCopy);
        let obstacle = match features.zero_copy {
            Some(false) => Some(self.driver.no_zero_copy()),
            _ => self
                .driver
                .zero_copy_flaw(name, ring, self.plan.queues.receive > own_queues),
        };
        let obstacle = obstacle.or(limit.map(|it| it.to_string()));
        if let Some(obstacle) = obstacle.filter(|_| self.mode == Some(Mode::ZeroCopy)) {
            self.step_down(obstacle, insist);
        }
    }

    fn class(&self) -> Option<Class> {
        self.mode.map(|mode| Class::of(mode, self.plan.mtu))
    }

    fn member(&self) -> Member {
        let NicSite { node, queues, .. } = self.plan.site();
        Member {
            class: self.class(),
            node,
            queues,
        }
    }

    fn queue(&self, number: u32, busy_poll: bool) -> QueuePlan<'_> {
        let takes_our_frames = self.mode == Some(Mode::ZeroCopy);
        QueuePlan {
            device: &self.plan.name,
            driver: &self.driver,
            number,
            busy_poll,
            fill_level: fill_level(if takes_our_frames { self.ring } else { 0 }),
        }
    }

    fn step_down(&mut self, reason: String, insist: Option<Mode>) {
        if self.mode != Some(Mode::ZeroCopy) || insist.is_some() {
            self.give_up(reason);
        } else if self.plan.shuns_copy_mode {
            self.give_up(format!("{reason}; {OFFLOADS_BEAT_COPY_MODE}"));
            self.is_left_to_linux = true;
        } else {
            (self.mode, self.reason) = (Some(Mode::Copy), Some(reason));
        }
    }
}

fn had_its_mode(earlier: &[Bound], nic: &Bound) -> bool {
    (earlier.iter()).any(|old| (old.plan.device, old.mode) == (nic.plan.device, nic.mode))
}

fn queues_of(nic: &str) -> Queues {
    let mut queues = ethtool::queues(nic);
    queues.receive = queues.receive.min(MAX_QUEUES);
    queues
}

fn carrier_changes(nic: &str) -> Option<u32> {
    Link::named(nic).map(|link| link.carrier_changes)
}

fn has_xdp_program(nic: &str) -> bool {
    Link::named(nic).is_some_and(|link| link.has_xdp_program)
}

/// Ports of one class share a shape, so that a packet can leave in the frame that it came in.
fn shape(candidates: &[Bound], class: Class) -> Shape {
    let ports = candidates.iter().filter(|port| port.class() == Some(class));
    Shape::common(class.mode, ports.map(|port| (&port.driver, port.plan.mtu)))
}
