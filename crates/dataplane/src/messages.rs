//! All that passes between the lanes and the control thread.

use std::sync::{Arc, Mutex, Weak};

use crossbeam::channel::Sender;
use tightwire_packet::PrefixTable;
use tightwire_protocol::{Activity, Command, Event, PeerId};

use crate::balance::Demand;
use crate::lane::{Seat, Sweep};
use crate::{ForwardingTable, PeerPath, PeerRef, Status, Tap, TunnelId};

/// Messages to each lane, and from all together. When a queue to a lane is full, the control
/// thread waits; when the other is, a lane keeps its news with the peer and tries again.
pub(crate) const QUEUE_LEN: usize = 4096;

/// From the control thread. A lane adopts it between two batches.
pub enum Update {
    ForwardingTable(Arc<ForwardingTable>),
    Mtu(TunnelId, u16),
    ClampMss(TunnelId, bool),
    AllowedIps(TunnelId, Arc<PrefixTable<PeerId>>),
    /// The lanes call [`Ports::reopen_tunnel`](crate::Ports::reopen_tunnel).
    ReopenTunnel(TunnelId),
    RemoveTunnel(TunnelId),
    Tap(Weak<Tap>),
    Stop,
}

/// From a lane to the control thread.
pub enum Report {
    Event(TunnelId, PeerId, Event),
    Activity(TunnelId, PeerId, Activity),
}

/// An update, as it concerns one lane.
pub(crate) enum Order {
    Peer(PeerRef, PeerOrder),
    /// Which peer has this receiver index, if any still does.
    Session(TunnelId, u32, Option<PeerId>),
    ForwardingTable(Arc<ForwardingTable>),
    Mtu(TunnelId, u16),
    ClampMss(TunnelId, bool),
    AllowedIps(TunnelId, Arc<PrefixTable<PeerId>>),
    AddSeat(TunnelId, Seat),
    /// Its number is another peer's now.
    ForgetStrays(PeerRef),
    ReopenTunnel(TunnelId),
    RemoveTunnel(TunnelId),
    Tap(Weak<Tap>),
    Sweep(Arc<Sweep>),
    Status(Sender<Status>),
    Stop,
}

pub(crate) enum PeerOrder {
    Command(Command),
    /// All lanes that share the peer get it, and the first carries it out. So none can see a
    /// packet before its session.
    SharedCommand(Arc<Mutex<Option<Command>>>),
    Path(Box<PeerPath>),
}

/// A report, and with an activity, what its packets cost.
pub(crate) type Letter = (Report, Demand);
