//! Binds the queues of all NICs, and makes each NIC fall back until it has a mode that works.

use std::thread;
use std::time::{Duration, Instant};

use tightwire_dataplane::{Pools, Threads};
use tightwire_host::driver::Driver;
use tightwire_host::netlink::Link;
use tightwire_sys::Error;

use super::groups::{self, GroupPlan};
use super::nic::{BoundNic, NicPlan};
use crate::lane_ports::{GsoSockets, NicSet};
use crate::xdp::{Code, MAX_PORTS};
use crate::xsk::{BindError, Group, Mode, Placement, Queue, UmemClass, UmemSettings};

/// Retries for a mode that a NIC has just had. Linux frees the old UMEM's locked memory late.
const RETRIES: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// The wait for the old UMEM's huge pages. If another program has them, each binding waits in vain.
const HUGE_PAGE_TIMEOUT: Duration = Duration::from_millis(500);

/// The settings with which any thread can bind NICs.
#[derive(Clone)]
pub struct Binder {
    /// The XDP program, or the reason why it could not be loaded.
    pub code: Result<Code, String>,
    /// A NIC that cannot have this mode takes the kernel path.
    pub required_mode: Option<Mode>,
    pub threads: Threads,
    pub busy_poll: bool,
    /// No packet may skip the firewall. Only then can GSO sends or the kernel path be chosen for
    /// speed, since both pass qdiscs and netfilter.
    pub skips_no_filter: bool,
    pub gso_sockets: GsoSockets,
}

impl Binder {
    pub fn plan(&self, link: &Link) -> NicPlan {
        let driver = Driver::of(&link.name);
        NicPlan {
            refusal: driver.refusal(&link.name),
            avoids_copy_mode: self.may_prefer_kernel_path()
                && driver.passes_gso_packets(&link.name),
            ..NicPlan::of(link)
        }
    }

    fn may_prefer_kernel_path(&self) -> bool {
        self.skips_no_filter && self.required_mode.is_none()
    }

    /// Attaches to the NICs and binds their queues. The sockets of `earlier` must be closed. Their
    /// XDP attachments are reused, since attaching makes some NICs lose their carrier.
    pub fn bind(
        &self,
        plans: Vec<NicPlan>,
        mut earlier: Vec<BoundNic>,
    ) -> (Vec<BoundNic>, Vec<NicSet>) {
        let mut retries = RETRIES;
        // Some drivers run the program only on the queues that they had when it was attached.
        let is_same =
            |old: &NicPlan, new: &NicPlan| (old.device, old.queues) == (new.device, new.queues);
        earlier.retain(|old| !old.is_detached && plans.iter().any(|plan| is_same(&old.plan, plan)));
        let mut nics = Vec::<BoundNic>::new();
        for plan in plans {
            let old = earlier.iter_mut().find(|it| it.plan.device == plan.device);
            let mut nic = BoundNic::new(plan, old, self.required_mode);
            let attached = nics.iter().filter(|it| it.mode.is_some()).count();
            if attached < MAX_PORTS as usize || nic.stays_unattached() {
                nic.attach(&self.code, self.required_mode);
            } else {
                nic.use_kernel_path(format!("a process accelerates at most {MAX_PORTS} NICs"));
            }
            nics.push(nic);
        }
        loop {
            match self.try_bind(&mut nics) {
                Ok(sets) => return (nics, sets),
                Err((index, _)) if retries > 0 && nics[index].had_its_mode(&earlier) => {
                    retries -= 1;
                    thread::sleep(RETRY_PAUSE);
                }
                Err((index, error)) => nics[index].fall_back(error.to_line(), self.required_mode),
            }
        }
    }

    /// Returns each lane's sockets. The error has the index of a NIC that cannot have its mode.
    fn try_bind(&self, nics: &mut [BoundNic]) -> Result<Vec<NicSet>, (usize, Error)> {
        let mut pools = Pools::for_lanes(self.threads.lanes);
        let queues = self.bind_groups(nics, &mut pools)?;
        let mut sets = NicSet::sharing(pools, self.threads.lanes);
        for (index, queues) in queues.into_iter().enumerate() {
            let Some(class) = nics[index].class() else {
                continue;
            };
            let (settings, nic) = (settings(nics, class), &mut nics[index]);
            (nic.distribute(queues, settings, self.threads, &mut sets))
                .map_err(|it| (index, it))?;
            let mut gso = self
                .may_prefer_kernel_path()
                .then(|| nic.open_gso(&self.gso_sockets))
                .flatten();
            for set in &mut sets {
                let has_queue = matches!(set.nics.last(), Some(Some(_)));
                set.gso.push(gso.take_if(|_| has_queue));
            }
        }
        Ok(sets)
    }

    /// Creates the UMEMs and the sockets, and returns each NIC's queues.
    fn bind_groups(
        &self,
        nics: &mut [BoundNic],
        pools: &mut Pools,
    ) -> Result<Vec<Vec<Queue>>, (usize, Error)> {
        nics.iter_mut().for_each(|nic| nic.frame_pools.clear());
        let members: Vec<_> = nics.iter().map(BoundNic::member).collect();
        let deadline = Instant::now() + HUGE_PAGE_TIMEOUT;
        let mut bound: Vec<Vec<Queue>> = nics.iter().map(|_| Vec::new()).collect();
        for GroupPlan {
            class,
            node,
            queues,
        } in groups::plan(&members)
        {
            let plan = |&(number, index): &(u32, usize)| nics[index].queue(number, self.busy_poll);
            let plans: Vec<_> = queues.iter().map(plan).collect();
            let placement = Placement { node, deadline };
            let group = Group::bind(&plans, settings(nics, class), self.threads, placement)
                .map_err(|BindError { queue, error }| (queues[queue].1, error))?;
            nics[queues[0].1].frame_pools.push(group.frames);
            for ((_, index), queue) in queues.into_iter().zip(group.into_queues(pools)) {
                bound[index].push(queue);
            }
        }
        Ok(bound)
    }
}

/// All NICs of a class get the same settings, so that a packet can leave in its receive frame.
fn settings(candidates: &[BoundNic], class: UmemClass) -> UmemSettings {
    let ports = candidates.iter().filter(|port| port.class() == Some(class));
    UmemSettings::common(class.mode, ports.map(|port| (&port.driver, port.plan.mtu)))
}
