//! What becomes of an opened packet. It needs no peer's state, so any thread can tell.

use std::sync::Arc;

use tightwire_packet::{Ecn, IpPacket, PrefixTable};
use tightwire_protocol::PeerId;

use crate::next_hop::Onward;
use crate::{ArenaId, Cause, Frame, NextHops, PeerRef, PortId, TunnelId};

/// Each lane has its own, which its batches refer to. A change makes a new one.
#[derive(Clone, Default)]
pub(crate) struct Policy {
    pub next_hops: Arc<NextHops>,
    /// By tunnel.
    pub tunnels: Vec<Rules>,
}

/// A removed tunnel allows nothing.
#[derive(Clone, Default)]
pub(crate) struct Rules {
    pub mtu: u16,
    pub clamp_mss: bool,
    pub allowed_ips: Arc<PrefixTable<PeerId>>,
}

/// Unless it says otherwise, the frame holds the IP packet, with its TTL untouched.
#[derive(Clone, Copy)]
pub(crate) enum Fate {
    /// The TTL is lowered, and an Ethernet header of this length is in front.
    Port(PortId, u8),
    Tunnel(TunnelId),
    Linux,
    Keepalive,
    /// Its source is not among its peer's allowed IPs.
    Stray,
    Refused(Cause),
}

impl Policy {
    #[inline(always)]
    pub fn rules(&self, tunnel: TunnelId) -> &Rules {
        &self.tunnels[usize::from(tunnel.0)]
    }

    /// `frame` holds a peer's text.
    #[inline(always)]
    pub fn judge(&self, from: PeerRef, frame: &mut Frame, outer_ecn: Ecn) -> Fate {
        let (rules, from_port) = (self.rules(from.tunnel), frame.arena() != ArenaId::KERNEL);
        let Some(mut packet) = IpPacket::parse(&mut **frame) else {
            return match frame.len() {
                0 => Fate::Keepalive,
                _ => Fate::Refused(Cause::MalformedInner),
            };
        };
        if rules.allowed_ips.lookup(packet.source()) != Some(&from.peer) {
            return Fate::Stray;
        }
        packet.merge_ecn(outer_ecn);
        if rules.clamp_mss {
            packet.clamp_mss(rules.mtu);
        }
        let len = packet.bytes().len();
        // What came through Linux goes on through Linux.
        let onward = from_port.then(|| self.next_hops.find(from.tunnel, &packet));
        let Some(Onward::Hop(hop)) = onward.flatten() else {
            frame.truncate(len);
            return match onward.flatten() {
                Some(Onward::Tunnel(next)) => Fate::Tunnel(next),
                _ => Fate::Linux,
            };
        };
        packet.decrement_ttl();
        frame.truncate(len);
        // The outer headers, or a fresh frame, have left this room.
        frame.grow_front(hop.ethernet.size());
        hop.ethernet.write(frame);
        Fate::Port(hop.port, hop.ethernet.size() as u8)
    }
}
