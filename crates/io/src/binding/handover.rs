//! Passes the XDP attachments and the queues' counters to the next process. The AF_XDP sockets and
//! the program's maps are not passed on, so the next process may have others.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};
use tightwire_dataplane::{PortId, QueueCounters};

use super::nic::Attached;
use super::{BoundNic, NicPlan, Nics};
use crate::Mode;

/// `L` stands for an XDP link. A later release may read this, so a new field needs a default.
#[derive(Serialize, Deserialize)]
pub struct NicsState<L> {
    pub attached: Vec<(L, AttachedNic)>,
    /// By the NIC's name and the queue: the packets received, overflowed and dropped.
    counters: BTreeMap<String, Vec<[u64; 3]>>,
}

#[derive(Serialize, Deserialize)]
pub struct AttachedNic {
    device: u32,
    is_zero_copy: bool,
    own_queues: u32,
    carrier_changes: Option<u32>,
}

impl<L> Default for NicsState<L> {
    fn default() -> Self {
        Self {
            attached: Vec::new(),
            counters: BTreeMap::new(),
        }
    }
}

impl<L> NicsState<L> {
    pub fn map_links<M, E>(
        self,
        mut convert: impl FnMut(L) -> Result<M, E>,
    ) -> Result<NicsState<M>, E> {
        let attached = self.attached.into_iter();
        let attached = attached.map(|(link, nic)| Ok((convert(link)?, nic)));
        Ok(NicsState {
            attached: attached.collect::<Result<_, _>>()?,
            counters: self.counters,
        })
    }
}

impl Nics {
    /// Returns `None` while another thread has the NICs. `lanes` has the open sockets' counters.
    pub(crate) fn export(&self, lanes: &[QueueCounters]) -> Option<NicsState<BorrowedFd<'_>>> {
        let attached = self.bound.iter().filter_map(|nic| {
            let attachment = nic.attachment.as_ref().filter(|_| !nic.is_detached)?;
            let state = AttachedNic {
                device: nic.plan.device,
                is_zero_copy: nic.mode == Some(Mode::ZeroCopy),
                own_queues: attachment.own_queues,
                carrier_changes: attachment.carrier_changes,
            };
            Some((attachment.link.as_fd(), state))
        });
        let names = (self.bound.iter().map(|it| &it.plan.name)).chain(self.earlier.keys());
        let counters = names.map(|name| {
            let queues = self.counters(name, lanes).into_iter();
            let queues = queues.map(|it| [it.received, it.overflowed, it.dropped]);
            (name.clone(), queues.collect())
        });
        self.binding.is_none().then(|| NicsState {
            attached: attached.collect(),
            counters: counters.collect(),
        })
    }

    /// Gives the interrupts their old affinities, so that the next process finds those to restore.
    /// The next call of [`Self::place_interrupts`] pins them again.
    pub(crate) fn release_interrupts(&mut self) {
        self.interrupts.iter_mut().for_each(|it| _ = it.place(&[]));
        self.placed_for = None;
    }

    /// Returns the NICs as if this process had bound them before. All other links are closed, which
    /// detaches the old program.
    pub(super) fn import(&mut self, state: NicsState<OwnedFd>, plans: &[NicPlan]) -> Vec<BoundNic> {
        for (name, queues) in state.counters {
            let queue =
                |(number, [received, overflowed, dropped]): (usize, [u64; 3])| QueueCounters {
                    received,
                    overflowed,
                    dropped,
                    ..QueueCounters::new(PortId(0), number)
                };
            let queues = queues.into_iter().enumerate().map(queue);
            self.earlier.insert(name, queues.collect());
        }
        let adopt = |(link, old): (OwnedFd, AttachedNic)| {
            let plan = plans.iter().find(|it| it.device == old.device)?;
            let mode = match old.is_zero_copy {
                true => Mode::ZeroCopy,
                false => Mode::Copy,
            };
            let mut nic = BoundNic::new(plan.clone(), None, Some(mode));
            let code = self.binder.code.as_ref().ok()?;
            nic.attachment = Some(Attached {
                link: code.replace(link, old.device).ok()?,
                own_queues: old.own_queues,
                carrier_changes: old.carrier_changes,
            });
            Some(nic)
        };
        state.attached.into_iter().filter_map(adopt).collect()
    }
}
