//! From a data message to a plain packet on its way to the next hop.

use tightwire_crypto::TAG_LEN;
use tightwire_packet::{Datagram, Ecn, IpPacket};
use tightwire_protocol::{Endpoint, Instant, data};

use super::Lane;
use super::outbound::HEADROOM;
use crate::batch::{Batch, Inbound, PeerRef};
use crate::next_hop::Onward;
use crate::{ArenaId, Arrival, Cause, Frame, Ports, TunnelId, Via};

impl<P: Ports> Lane<P> {
    #[inline(always)]
    pub(super) fn admit_datagram(
        &mut self,
        now: Instant,
        batch: &mut Batch,
        tunnel: TunnelId,
        mut frame: Frame,
        device: u32,
    ) {
        let Some(datagram) = Datagram::parse(&frame) else {
            return self.discard(tunnel, frame, Cause::Truncated);
        };
        frame.truncate(datagram.payload.end);
        frame.skip(datagram.payload.start);
        let endpoint =
            Endpoint::new(datagram.source, Some(datagram.destination.ip())).arriving_on(device);
        self.admit_sealed(now, batch, tunnel, frame, endpoint, datagram.ecn);
    }

    /// Finds a message's key, and gives it a place in the batch.
    #[inline(always)]
    pub(super) fn admit_sealed(
        &mut self,
        now: Instant,
        batch: &mut Batch,
        tunnel: TunnelId,
        mut frame: Frame,
        endpoint: Endpoint,
        ecn: Ecn,
    ) {
        let Some(header) = data::Header::parse(&frame) else {
            return self.discard(tunnel, frame, Cause::Truncated);
        };
        let state = self.tunnels.get(tunnel);
        let Some(&id) = state.sessions.get(&header.receiver) else {
            return self.discard(tunnel, frame, Cause::UnknownIndex);
        };
        let peer = &state.peers[id.0 as usize];
        let key = match peer.transport.receive_key(now, header.receiver) {
            Ok(key) => batch.refer(key),
            Err(refusal) => return self.discard(tunnel, frame, refusal.into()),
        };

        frame.skip(data::HEADER_LEN);
        let from_port = frame.arena() != ArenaId::KERNEL;
        // The way out is hidden until the packet is open, but it is seldom a new one.
        let elsewhere = peer
            .exit_arena
            .filter(|&exit| from_port && exit != frame.arena());
        let (frame, source) =
            match elsewhere.and_then(|exit| self.pools[exit].take(HEADROOM, frame.len())) {
                Some(fresh) => (fresh, Some(frame)),
                None => (frame, None),
            };
        batch.inbound.push(Inbound {
            frame,
            source,
            key,
            header,
            from: PeerRef { tunnel, peer: id },
            endpoint,
            ecn,
            from_port,
        });
    }

    #[inline(always)]
    pub(super) fn deliver_opened(&mut self, now: Instant, packet: Inbound, authentic: bool) {
        let Inbound {
            mut frame, from, ..
        } = packet;
        if let Some(source) = packet.source {
            self.pools.put(source);
        }
        if !authentic {
            return self.discard(from.tunnel, frame, Cause::BadTag);
        }
        frame.truncate(frame.len() - TAG_LEN);

        // A forged counter must not move the window, so this comes after the tag check.
        let tunnel = self.tunnels.get(from.tunnel);
        let Some(peer) = tunnel.peers.get_mut(from.peer.0 as usize) else {
            return self.discard(from.tunnel, frame, Cause::UnknownIndex);
        };
        let accepted = peer
            .transport
            .accept(now, packet.header, frame.len(), &packet.endpoint);
        if let Err(refusal) = accepted {
            return self.discard(from.tunnel, frame, refusal.into());
        }
        self.reporter.note_packet(tunnel, from);

        if frame.is_empty() {
            self.pools.put(frame);
        } else {
            self.forward(from, frame, packet.ecn, packet.from_port);
        }
    }

    /// Sends a peer's packet to its next hop, or hands it to Linux.
    #[inline(always)]
    fn forward(&mut self, from: PeerRef, mut frame: Frame, outer_ecn: Ecn, from_port: bool) {
        let (tunnel, arena) = (self.tunnels.get(from.tunnel), frame.arena());
        let Some(mut packet) = IpPacket::parse(&mut *frame) else {
            return self.discard(from.tunnel, frame, Cause::MalformedInner);
        };
        if tunnel.allowed_ips.lookup(packet.source()) != Some(&from.peer) {
            tunnel.note_stray(from.peer, packet.source());
            return self.discard(from.tunnel, frame, Cause::SourceNotAllowed);
        }
        packet.merge_ecn(outer_ecn);
        if tunnel.clamp_mss {
            packet.clamp_mss(tunnel.mtu);
        }
        let len = packet.bytes().len();

        // What came through Linux goes on through Linux.
        let onward = from_port.then(|| self.next_hops.find(from.tunnel, &packet));
        let hop = match onward.flatten() {
            Some(Onward::Hop(hop)) => hop,
            Some(Onward::Tunnel(next)) => {
                tunnel.counters.fast.decrypted += 1;
                let (tunnel, via) = (next, Via::PortPlain { virtual_nic: false });
                return self.relayed.push_back(Arrival { frame, tunnel, via });
            }
            None => return self.hand_to_linux(from.tunnel, frame, len),
        };
        tunnel.peers[from.peer.0 as usize].exit_arena = Some(hop.arena);
        // After a wrong guess, nothing is left but to copy the packet.
        let mut fresh = None;
        if hop.arena != arena {
            fresh = self.pools[hop.arena].take(HEADROOM, len);
            if fresh.is_none() {
                return self.hand_to_linux(from.tunnel, frame, len);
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
        match self.ports.transmit(hop.port, frame, &mut self.pools) {
            Ok(()) => tunnel.counters.fast.decrypted += 1,
            Err(frame) => self.discard(from.tunnel, frame, Cause::TransmitRingFull),
        }
    }

    /// The TTL is untouched, since Linux will lower it.
    fn hand_to_linux(&mut self, tunnel: TunnelId, frame: Frame, len: usize) {
        if !self.ports.write_tun(tunnel, &frame[..len]) {
            return self.discard(tunnel, frame, Cause::TunWriteFailed);
        }
        self.tunnels.counters(tunnel).kernel.decrypted += 1;
        self.pools.put(frame);
    }
}
