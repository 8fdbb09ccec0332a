//! Packets between the stages of a lane, or between two lanes.

use tightwire_packet::Ecn;
use tightwire_protocol::PeerId;

use crate::counters::Tally;
use crate::{Frame, PortId, TunnelId};

/// A peer among those of all tunnels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerRef {
    pub tunnel: TunnelId,
    pub peer: PeerId,
}

impl PeerRef {
    pub fn new(tunnel: TunnelId, peer: PeerId) -> Self {
        Self { tunnel, peer }
    }
}

/// A packet whose peer is known.
pub(crate) struct Parcel {
    /// Padded text with room for header and tag, or a data message with its origin in front.
    pub frame: Frame,
    pub label: Label,
}

/// A peer and a direction, the outer ECN, and the lane that the packet arrived at. As one word it
/// is written, copied and compared in one step.
#[derive(Clone, Copy)]
pub(crate) struct Label(u64);

/// The packets of one peer in one direction. Those that follow each other make a *run*, for which
/// a lane looks at the peer's state once.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stream(u64);

impl Label {
    #[inline(always)]
    pub fn new(id: PeerRef, is_sealed: bool, ecn: Ecn, lane: usize) -> Self {
        let peer = u64::from(id.peer.0) << 32 | u64::from(id.tunnel.0) << 16;
        Self(peer | u64::from(is_sealed) << 8 | (lane as u64) << 2 | ecn as u64)
    }

    #[inline(always)]
    pub fn peer(self) -> PeerRef {
        PeerRef {
            tunnel: TunnelId((self.0 >> 16) as u16),
            peer: PeerId((self.0 >> 32) as u32),
        }
    }

    #[inline(always)]
    pub fn is_sealed(self) -> bool {
        self.0 >> 8 & 1 == 1
    }

    #[inline(always)]
    pub fn stream(self) -> Stream {
        Stream(self.0 >> 8)
    }

    #[inline(always)]
    pub fn ecn(self) -> Ecn {
        Ecn::from_tos(self.0 as u8)
    }

    #[inline(always)]
    pub fn lane(self) -> u8 {
        self.0 as u8 >> 2
    }
}

/// A finished Ethernet frame, for a lane that has a queue on its port.
pub(crate) struct Departure {
    pub frame: Frame,
    pub port: PortId,
    pub tunnel: TunnelId,
    pub tally: Tally,
}
