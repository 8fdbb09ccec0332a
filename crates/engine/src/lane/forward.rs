//! From a peer's text to a packet on its way to the next hop.

use tightwire_packet::{Ecn, IpPacket};
use tightwire_protocol::Instant;

use super::Lane;
use super::outbound::HEADROOM;
use crate::counters::Tally;
use crate::next_hop::Onward;
use crate::{
    ArenaId, Arrival, Arrivals, Cause, Frame, PeerRef, PortId, Ports, Stray, TunnelId, Via,
};

impl<P: Ports> Lane<P> {
    /// Sends a peer's packet to its next hop, or hands it to Linux. Returns that hop's port.
    #[inline(always)]
    pub(super) fn forward(
        &mut self,
        now: Instant,
        from: PeerRef,
        mut frame: Frame,
        outer_ecn: Ecn,
        relayed: &mut Arrivals,
    ) -> Option<PortId> {
        let (tunnel, arena) = (self.tunnels.get(from.tunnel), frame.arena());
        let Some(mut packet) = IpPacket::parse(&mut *frame) else {
            self.discard(from.tunnel, frame, Cause::MalformedInner);
            return None;
        };
        if tunnel.allowed_ips.lookup(packet.source()) != Some(&from.peer) {
            let stray = Stray {
                packets: 1,
                last_source: packet.source(),
                last_at: now,
            };
            stray.add_to(&mut tunnel.strays, from.peer);
            self.discard(from.tunnel, frame, Cause::SourceNotAllowed);
            return None;
        }
        packet.merge_ecn(outer_ecn);
        if tunnel.clamp_mss {
            packet.clamp_mss(tunnel.mtu);
        }
        let len = packet.bytes().len();

        // What came through Linux goes on through Linux.
        let onward = (arena != ArenaId::KERNEL).then(|| self.next_hops.find(from.tunnel, &packet));
        let hop = match onward.flatten() {
            Some(Onward::Hop(hop)) => hop,
            Some(Onward::Tunnel(next)) => {
                tunnel.counters.count(Tally::FastDecrypted);
                let (tunnel, via) = (next, Via::PortPlain { virtual_nic: false });
                relayed.push(Arrival { frame, tunnel, via });
                return None;
            }
            None => {
                self.hand_to_linux(from.tunnel, frame, len);
                return None;
            }
        };
        let (port, exit_arena) = (hop.port, self.outlets[usize::from(hop.port.0)].arena);
        // After a wrong guess, nothing is left but to copy the packet.
        let mut fresh = None;
        if exit_arena != arena {
            fresh = self.pools[exit_arena].take(HEADROOM, len);
            if fresh.is_none() {
                self.hand_to_linux(from.tunnel, frame, len);
                return Some(port);
            }
        }
        packet.decrement_ttl();
        frame.truncate(len);
        if let Some(mut fresh) = fresh {
            fresh.copy_from_slice(&frame);
            self.pools.put(std::mem::replace(&mut frame, fresh));
        }

        // The outer headers, or a fresh frame, have left this room.
        frame.grow_front(hop.ethernet.size());
        hop.ethernet.write(&mut frame);
        self.transmit(port, frame, from.tunnel, Tally::FastDecrypted);
        Some(port)
    }

    /// The TTL is untouched, since Linux will lower it.
    #[inline(never)]
    fn hand_to_linux(&mut self, tunnel: TunnelId, frame: Frame, len: usize) {
        if !self.ports.write_tun(tunnel, &frame[..len]) {
            return self.discard(tunnel, frame, Cause::TunWriteFailed);
        }
        self.tunnels.counters(tunnel).kernel.decrypted += 1;
        self.pools.put(frame);
    }
}
