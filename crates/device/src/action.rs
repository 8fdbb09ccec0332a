//! What a device asks its caller to do.

use std::collections::VecDeque;

use tightwire_dataplane::{PeerPath, PeerRef, Update};
use tightwire_protocol::{Command, Endpoint, Message, PeerId};

use crate::RouteQuery;

/// Actions must be carried out in order. For example, a lane gets the path to a peer before the
/// keys that let it send, and those keys before the handshake response leaves.
pub enum Action {
    /// Send a handshake message, with `tos` as its IPv4 TOS or IPv6 traffic class.
    Send {
        to: Endpoint,
        message: Message,
        tos: u8,
    },
    /// Pass this to [`Lanes::send`](tightwire_dataplane::Lanes::send).
    Update(Update),
    /// Pass this to [`Lanes::command`](tightwire_dataplane::Lanes::command).
    Command(PeerRef, Command),
    /// Pass this to [`Lanes::set_path`](tightwire_dataplane::Lanes::set_path).
    SetPath(PeerRef, PeerPath),
    /// Pass the peer and its session indices to
    /// [`Lanes::remove_peer`](tightwire_dataplane::Lanes::remove_peer), and drop whatever else is
    /// stored about the peer.
    RemovePeer(PeerRef, Vec<u32>),
    /// Look up the route, and call [`Device::handle_route`](crate::Device::handle_route) at once.
    LookUpRoute(RouteQuery),
    /// Have Linux revalidate the peer's next hop. It does not see the fast path use the neighbour.
    RefreshNeighbour(PeerId),
    /// Set the interface's carrier, and on success call
    /// [`Device::handle_carrier`](crate::Device::handle_carrier).
    SetCarrier(bool),
    /// Store [`Device::state`](crate::Device::state), and call
    /// [`Device::handle_saved`](crate::Device::handle_saved).
    SaveState,
}

/// A queue that frees its memory when it is empty. It may have held an action for every peer, and
/// an action's unused bytes may hold remains of a key from the stack.
#[derive(Default)]
pub(crate) struct ActionQueue(VecDeque<Action>);

impl ActionQueue {
    pub fn push(&mut self, action: Action) {
        self.0.push_back(action);
    }

    pub fn pop(&mut self) -> Option<Action> {
        if self.0.is_empty() {
            self.0.shrink_to_fit();
        }
        self.0.pop_front()
    }
}
