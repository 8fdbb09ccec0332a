//! All that passes between the control thread and the lanes.

use std::sync::{Arc, Mutex, Weak};

use crossbeam::channel::Sender;
use tightwire_packet::PrefixTable;
use tightwire_protocol::{Activity, Command, Event, PeerId};

use super::Transports;
use crate::pipeline::PeerSlot;
use crate::sched::GracePeriod;
use crate::{ForwardingTable, PeerPath, PeerRef, Status, Tap, TunnelId};

/// The length of the queue to each lane, and of the one queue from all lanes. If a lane's queue is
/// full, the control thread waits. If the other is full, a lane keeps its report and tries again.
pub(crate) const QUEUE_LEN: usize = 4096;

/// A change that every lane applies between two batches.
#[derive(Clone)]
pub enum Update {
    ForwardingTable(Arc<ForwardingTable>),
    AllowedIps(TunnelId, Arc<PrefixTable<PeerId>>),
    Mtu(TunnelId, u16),
    ClampMss(TunnelId, bool),
    /// The lanes call [`Ports::reopen_tunnel`](crate::Ports::reopen_tunnel).
    ReopenTunnel(TunnelId),
    RemoveTunnel(TunnelId),
    Tap(Weak<Tap>),
    Stop,
}

/// What a lane tells the control thread of a peer.
pub enum Report {
    Event(TunnelId, PeerId, Event),
    Activity(TunnelId, PeerId, Activity),
}

/// An entry in a lane's queue.
pub(crate) enum Message {
    Update(Update),
    Peer(PeerRef, PeerUpdate),
    /// Names the peer that has this receiver index, if any still does.
    Session(TunnelId, u32, Option<PeerId>),
    /// The tunnel has one more peer number. The `u8` is the lane that owns the peer.
    AddPeer(TunnelId, u8, PeerSlot),
    /// The number belongs to a new peer now.
    ResetCounters(PeerRef),
    GracePeriod(Arc<GracePeriod>),
    Status(Sender<Status>),
    DetachTransports(Sender<Transports>),
}

pub(crate) enum PeerUpdate {
    Command(Command),
    /// Every lane that shares the peer gets this, and the first to see it carries it out. So no
    /// lane can see a packet before its session.
    SharedCommand(Arc<Mutex<Option<Command>>>),
    Path(Box<PeerPath>),
}

/// A table that a lane no longer uses. Freeing a large one takes longer than a receive ring lasts,
/// so the control thread does it.
pub(crate) type Retired = Box<dyn Send>;
