//! One NIC's XDP attachment and sockets, and its fall-back from zero-copy to the kernel path.

use std::sync::Arc;
use std::time::Instant;

use tightwire_dataplane::{PortId, Threads, TxQueue};
use tightwire_host::driver::{Driver, OFFLOADS_BEAT_COPY_MODE};
use tightwire_host::ethtool::{self, Queues};
use tightwire_host::netlink::Link;
use tightwire_host::topology::NicLocation;
use tightwire_sys::{Context, Error};

use super::groups::Member;
use super::link_drops::LinkDrops;
use crate::lane_ports::{GsoSender, GsoSockets, NicSet};
use crate::ports::ambiguity::turn_off_tag_stripping;
use crate::xdp::{Attachment, Code, Features, MAX_QUEUES};
use crate::xsk::{
    FrameClass, FramePool, Mode, MultiBuffer, Nic, Queue, QueuePlan, ReuseGuard, StallWatch,
    UmemClass, UmemSettings, fill_level,
};

/// The settings of a NIC that its binding depends on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NicPlan {
    pub device: u32,
    pub name: String,
    pub mtu: u32,
    pub queues: Queues,
    /// Why the XDP program must not be attached.
    pub refusal: Option<String>,
    /// The NIC takes the kernel path rather than copy mode, because that is faster.
    pub avoids_copy_mode: bool,
}

/// A NIC with its XDP attachment and sockets, or with the reason why it has none.
pub struct BoundNic {
    pub plan: NicPlan,
    pub driver: Driver,
    pub sockets: Option<Sockets>,
    /// The UMEMs whose first queue belongs to this NIC.
    pub frame_pools: Vec<FramePool>,
    /// Why the NIC has no better mode.
    pub reason: Option<String>,
    /// The NIC takes the kernel path because that is faster.
    pub prefers_kernel_path: bool,
    pub sends_gso: bool,
    /// Present if the NIC has sockets.
    pub link_drops: Option<LinkDrops>,
    /// One for each lane that has a queue on the NIC.
    stall_watches: Vec<StallWatch>,
    reuse_guard: Option<Arc<ReuseGuard>>,
    /// Attaching failed because of another XDP program.
    is_occupied: bool,
    /// The attachment has ended: the NIC has left the namespace, or its driver dropped the program.
    pub is_detached: bool,
    pub(super) attachment: Option<Attached>,
    /// The number of queues, counted from the first, on which a socket can send.
    sending_queues: u32,
    /// The number of descriptors in each of the NIC's own receive rings.
    ring: usize,
    /// `None` is the kernel path.
    pub(super) mode: Option<Mode>,
}

pub(super) struct Attached {
    pub link: Attachment,
    /// The number of receive queues that the NIC had without the program.
    pub own_queues: u32,
    /// The link's count just after attaching, if the driver drops the program in a reset.
    pub carrier_changes: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct Sockets {
    pub id: PortId,
    pub settings: UmemSettings,
}

impl NicPlan {
    pub fn of(link: &Link) -> Self {
        Self {
            device: link.index,
            name: link.name.clone(),
            mtu: link.mtu,
            queues: queues_of(&link.name),
            refusal: None,
            avoids_copy_mode: false,
        }
    }

    pub fn location(&self) -> NicLocation {
        NicLocation::of(&self.name, self.device, self.queues.receive)
    }
}

impl BoundNic {
    /// Takes over the XDP attachment of `old`, the NIC's previous binding.
    pub(super) fn new(plan: NicPlan, old: Option<&mut Self>, required_mode: Option<Mode>) -> Self {
        Self {
            driver: Driver::of(&plan.name),
            plan,
            sockets: None,
            frame_pools: Vec::new(),
            reason: None,
            prefers_kernel_path: false,
            sends_gso: false,
            link_drops: None,
            stall_watches: Vec::new(),
            reuse_guard: None,
            is_occupied: false,
            is_detached: false,
            attachment: old.and_then(|old| old.attachment.take()),
            sending_queues: 1,
            ring: 0,
            mode: required_mode.or(Some(Mode::ZeroCopy)),
        }
    }

    /// Whether binding the NIC again with its current plan would give the same result.
    pub fn matches(&self, now: &NicPlan) -> bool {
        // No event says that another XDP program has gone.
        if self.is_detached || self.is_occupied && !has_xdp_program(&now.name) {
            return false;
        }
        let single_buffer = self.driver.max_single_buffer_mtu();
        let demand = |mtu| (FrameClass::for_mtu(mtu), mtu > single_buffer);
        let is_alike = self.sockets.is_some() && demand(now.mtu) == demand(self.plan.mtu);
        let mtu = if is_alike { now.mtu } else { self.plan.mtu };
        *now == NicPlan {
            mtu,
            ..self.plan.clone()
        }
    }

    /// Checks for what sends no event: a stalled transmit ring, and a program that the driver has
    /// dropped. The caller does this after each change of the link, and once a second.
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
            guard.confirm(|| is_up() && self.driver.bug(name).is_none());
        }
    }

    /// The first queue whose transmit ring has stopped draining.
    pub fn stalled_queue(&self) -> Option<u32> {
        let stalled = self.stall_watches.iter().find(|it| it.is_stalled());
        stalled.map(|it| it.queue)
    }

    /// Returns the sockets, unless a stalled transmit ring forces the kernel path.
    pub fn working_sockets(&self) -> Option<Sockets> {
        self.sockets.filter(|_| self.stalled_queue().is_none())
    }

    /// The number of frames in the transmit rings that the driver has not taken.
    pub fn untaken_frames(&self) -> u64 {
        self.stall_watches.iter().map(StallWatch::untaken).sum()
    }

    pub(crate) fn use_kernel_path(&mut self, reason: String) {
        (self.mode, self.sockets, self.attachment) = (None, None, None);
        (self.reason, self.link_drops, self.sends_gso) = (Some(reason), None, false);
        (self.stall_watches, self.reuse_guard) = (Vec::new(), None);
        // Some drivers take back the queues that they added for the program.
        self.plan.queues = queues_of(&self.plan.name);
    }

    /// Attaching a program even for a moment would turn off the offloads of a veth's peer.
    pub(super) fn stays_unattached(&self) -> bool {
        self.plan.avoids_copy_mode && self.driver.is_veth()
    }

    pub(super) fn attach(&mut self, code: &Result<Code, String>, required_mode: Option<Mode>) {
        if self.stays_unattached() {
            return self.fall_back(self.driver.no_zero_copy(), required_mode);
        }
        if let Some(refusal) = self.plan.refusal.clone() {
            return self.use_kernel_path(refusal);
        }
        let code = match code {
            Ok(code) => code,
            Err(reason) => return self.use_kernel_path(reason.clone()),
        };
        let (device, name) = (self.plan.device, &self.plan.name);
        let features = || code.features(device).unwrap_or(Features::UNKNOWN);
        // Check the MTU first, since some drivers accept any MTU once they have a program.
        let announced = features();
        let multi_buffer = MultiBuffer::of(&self.driver, announced);
        if let Some(limit) = multi_buffer.limit_below(self.plan.mtu, Mode::Copy) {
            return self.use_kernel_path(limit.to_string());
        }
        let has_multi_buffer = multi_buffer.is_in_copy_mode();
        let attach = || {
            let forgets = self.driver.forgets_program_on_reset();
            // The plan may count queues that an earlier attachment had added.
            let own_queues = queues_of(name).receive;
            let attached = code.attach(device).map(|link| Attached {
                link,
                own_queues,
                carrier_changes: forgets.then(|| carrier_changes(name)).flatten(),
            });
            attached.inspect(|_| turn_off_tag_stripping(name, &self.driver))
        };
        let own_queues = match self.attachment.take().map_or_else(attach, Ok) {
            Ok(attachment) => self.attachment.insert(attachment).own_queues,
            Err(error) => {
                self.is_occupied = has_xdp_program(name);
                let (mtu, native) = (self.plan.mtu, announced.native);
                let explain = |os| (self.driver).explain_attach(os, mtu, native, has_multi_buffer);
                let reason = error.driver_refusal().and_then(explain);
                return self.use_kernel_path(reason.unwrap_or_else(|| error.to_string()));
            }
        };
        // Query again, because attaching changes these values on some drivers.
        self.plan.queues = queues_of(name);
        self.sending_queues = self.driver.sending_queues(self.plan.queues, own_queues);
        let ring = ethtool::receive_ring_sizes(name).unwrap_or_default();
        self.ring = ring.0 as usize;
        let features = features();
        let limit =
            MultiBuffer::of(&self.driver, features).limit_below(self.plan.mtu, Mode::ZeroCopy);
        let has_gained_queues = self.plan.queues.receive > own_queues;
        let reason =
            (self.driver).zero_copy_obstacle(name, features.zero_copy, ring, has_gained_queues);
        let reason = reason.or(limit.map(|it| it.to_string()));
        if let Some(reason) = reason.filter(|_| self.mode == Some(Mode::ZeroCopy)) {
            self.fall_back(reason, required_mode);
        }
    }

    pub(super) fn class(&self) -> Option<UmemClass> {
        self.mode.map(|mode| UmemClass::of(mode, self.plan.mtu))
    }

    pub(super) fn member(&self) -> Member {
        let NicLocation { node, queues, .. } = self.plan.location();
        Member {
            class: self.class(),
            node,
            queues,
        }
    }

    pub(super) fn queue(&self, number: u32, busy_poll: bool) -> QueuePlan<'_> {
        let takes_our_frames = self.mode == Some(Mode::ZeroCopy);
        QueuePlan {
            device: &self.plan.name,
            driver: &self.driver,
            number,
            busy_poll,
            fill_level: fill_level(if takes_our_frames { self.ring } else { 0 }),
        }
    }

    pub(super) fn fall_back(&mut self, reason: String, required_mode: Option<Mode>) {
        if self.mode != Some(Mode::ZeroCopy) || required_mode.is_some() {
            self.use_kernel_path(reason);
        } else if self.plan.avoids_copy_mode {
            self.use_kernel_path(format!("{reason}; {OFFLOADS_BEAT_COPY_MODE}"));
            self.prefers_kernel_path = true;
        } else {
            (self.mode, self.reason) = (Some(Mode::Copy), Some(reason));
        }
    }

    pub(super) fn had_its_mode(&self, earlier: &[Self]) -> bool {
        (earlier.iter()).any(|old| (old.plan.device, old.mode) == (self.plan.device, self.mode))
    }

    /// Gives each lane its queues of this NIC, as the next port in its set.
    pub(super) fn distribute(
        &mut self,
        mut queues: Vec<Queue>,
        settings: UmemSettings,
        threads: Threads,
        sets: &mut [NicSet],
    ) -> Result<(), Error> {
        let (id, mode) = (PortId(sets[0].nics.len() as u8), settings.mode);
        self.sockets = Some(Sockets { id, settings });
        let needs_guard = mode == Mode::Copy && self.driver.sends_copy_mode_in_place();
        let guard = needs_guard.then(|| ReuseGuard::open(self.plan.device).map(Arc::new));
        self.reuse_guard = guard.transpose().to("watch the link")?;
        self.confirm_reuse();
        self.stall_watches.clear();
        let umems: Vec<_> = queues.iter().map(|queue| queue.umem).collect();
        for (lane, set) in sets.iter_mut().enumerate() {
            let sender = Threads::sending_queue(lane, self.sending_queues as usize);
            set.tx_queues.push(TxQueue {
                lane: threads.lane_of(sender),
                umem: umems[sender],
            });
            let is_ours = |queue: &mut Queue| threads.lane_of(queue.number as usize) == lane;
            let ours: Vec<_> = queues.extract_if(.., is_ours).collect();
            let (is_virtual, guard) = (self.driver.is_virtual(), self.reuse_guard.clone());
            let nic = (!ours.is_empty()).then(|| Nic::new(ours, mode, is_virtual, guard));
            let nic = nic.transpose().to("watch the sockets")?;
            (self.stall_watches).extend(nic.as_ref().map(Nic::stall_watch));
            set.nics.push(nic);
        }
        self.link_drops = Some(LinkDrops::from_now(&self.plan.name));
        Ok(())
    }

    /// Opens a GSO sender if the NIC is a veth with one queue and no qdisc. With more queues or a
    /// qdisc, a GSO packet and single frames could overtake each other.
    pub(super) fn open_gso(&mut self, sockets: &GsoSockets) -> Option<GsoSender> {
        let name = &self.plan.name;
        let keeps_order = self.driver.is_veth()
            && ethtool::channels(name).is_ok_and(|it| (it.receive, it.transmit) == (1, 1))
            && Link::named(name).is_some_and(|link| !link.has_qdisc);
        let sender = keeps_order.then(|| GsoSender::open(self.plan.device, sockets).ok());
        self.sends_gso = matches!(sender, Some(Some(_)));
        sender?
    }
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
