//! How a lane gets its NICs, at the start and whenever they are bound anew.

use std::sync::mpsc::{Receiver, Sender};

use tightwire_dataplane::{Pools, TxQueue};

use super::Trains;
use crate::Nic;

/// One lane's share of the NICs and the frames.
pub struct NicSet {
    /// By port. `None` where the lane has no queue.
    pub(crate) nics: Vec<Option<Nic>>,
    /// By port.
    pub(crate) tx_queues: Vec<TxQueue>,
    /// By port.
    pub(crate) trains: Vec<Option<Trains>>,
    pub(super) pools: Pools,
}

impl NicSet {
    /// One for each lane, so far without NICs.
    pub(crate) fn sharing(pools: Pools, lanes: usize) -> Vec<Self> {
        let set = |pools| Self {
            nics: Vec::new(),
            tx_queues: Vec::new(),
            trains: Vec::new(),
            pools,
        };
        pools.split(lanes).into_iter().map(set).collect()
    }
}

/// A lane's next NICs, and where its last ones go: closing them takes too long for the lane.
pub(crate) type Handover = (NicSet, Sender<NicSet>);

/// A lane's first NICs, and where it gets later ones.
pub struct NicSupply {
    pub(crate) first: NicSet,
    pub(crate) handovers: Receiver<Handover>,
    pub(crate) busy_poll: bool,
}
