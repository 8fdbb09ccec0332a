//! Where packets go next, as the control thread has learnt it from Linux.

use std::sync::atomic::{AtomicBool, Ordering};

use tightwire_packet::{IpPacket, PrefixTable, UdpTemplate, ethernet};

use crate::{ArenaId, PortId, TunnelId};

/// The way to a peer's endpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Path {
    #[default]
    Socket,
    Port(PortRoute),
    /// Linux would route the sealed packet into this tunnel again.
    Loop,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortRoute {
    pub port: PortId,
    pub arena: ArenaId,
    pub template: UdpTemplate,
    /// The path MTU. A longer packet goes through the socket, where Linux fragments it.
    pub mtu: u16,
}

/// What Linux would do with a packet for some address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Send it to the neighbour with this place in [`NextHops::hops`].
    Hop(u32),
    Tunnel(TunnelId),
    Local,
    /// Something else, or we are not sure.
    Kernel,
}

/// A resolved neighbour on a port.
pub struct Hop {
    pub(crate) port: PortId,
    pub(crate) arena: ArenaId,
    pub(crate) ethernet: [u8; ethernet::HEADER_LEN],
    mtu: u16,
    used: AtomicBool,
}

impl Hop {
    pub fn new(
        port: PortId,
        arena: ArenaId,
        ethernet: [u8; ethernet::HEADER_LEN],
        mtu: u16,
    ) -> Self {
        Self {
            port,
            arena,
            ethernet,
            mtu,
            used: AtomicBool::new(false),
        }
    }

    /// Whether a packet went this way since the last call. Linux cannot know, and would never
    /// check that the neighbour is still there.
    pub fn take_used(&self) -> bool {
        self.used.swap(false, Ordering::Relaxed)
    }
}

/// The kernel's settings for packets that come from a tunnel's device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Forwarding {
    pub ipv4: bool,
    pub ipv6: bool,
    pub rp_filter: bool,
}

/// An immutable picture of the host's routing, for opened packets.
#[derive(Default)]
pub struct NextHops {
    pub targets: PrefixTable<Target>,
    pub hops: Vec<Hop>,
    /// By tunnel.
    pub forwarding: Vec<Forwarding>,
}

impl NextHops {
    /// The neighbour to which Linux would simply forward this packet. `None` leaves it to Linux.
    #[inline(always)]
    pub(crate) fn find(&self, from: TunnelId, packet: &IpPacket<&mut [u8]>) -> Option<&Hop> {
        let forwarding = self.forwarding.get(usize::from(from.0))?;
        let allowed = if packet.is_ipv4() {
            forwarding.ipv4
                && match self.targets.lookup(packet.source()) {
                    Some(&Target::Tunnel(back)) if back == from => true,
                    Some(Target::Local) => false,
                    _ => !forwarding.rp_filter,
                }
        } else {
            forwarding.ipv6
        };
        if !allowed || !packet.is_plainly_forwardable() {
            return None;
        }
        let &Target::Hop(hop) = self.targets.lookup(packet.destination())? else {
            return None;
        };
        let hop = self.hops.get(hop as usize)?;
        hop.used.store(true, Ordering::Relaxed);
        (packet.bytes().len() <= hop.mtu.into()).then_some(hop)
    }
}
