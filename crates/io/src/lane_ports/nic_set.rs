//! Hands a lane its AF_XDP sockets, at the start and whenever the NICs are bound again.

use std::sync::mpsc::{Receiver, Sender};

use tightwire_dataplane::{Pools, TxQueue};

use super::GsoSender;
use crate::Nic;

/// One lane's sockets and frame pools. The lists are indexed by port.
pub struct NicSet {
    /// `None` where the lane has no queue.
    pub(crate) nics: Vec<Option<Nic>>,
    pub(crate) tx_queues: Vec<TxQueue>,
    pub(crate) gso: Vec<Option<GsoSender>>,
    pub(super) pools: Pools,
}

impl NicSet {
    /// Returns an empty set for each lane, with that lane's share of `pools`.
    pub(crate) fn sharing(pools: Pools, lanes: usize) -> Vec<Self> {
        let set = |pools| Self {
            nics: Vec::new(),
            tx_queues: Vec::new(),
            gso: Vec::new(),
            pools,
        };
        pools.split(lanes).into_iter().map(set).collect()
    }
}

/// A lane's new sockets, and a channel for the old ones, since closing them would stall the lane.
pub(crate) type Handover = (NicSet, Sender<NicSet>);

/// A lane's first sockets, and the channel on which it gets later sockets.
pub struct LaneNics {
    pub(crate) first: NicSet,
    pub(crate) handovers: Receiver<Handover>,
    pub(crate) busy_poll: bool,
}
