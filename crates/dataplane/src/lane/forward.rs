//! Carries out an opened packet's fate.

use tightwire_packet::IpPacket;
use tightwire_protocol::Instant;

use super::Lane;
use super::outbound::HEADROOM;
use crate::counters::Tally;
use crate::policy::Fate;
use crate::{
    DropReason, Frame, Ingress, PeerRef, PortId, Ports, RxPacket, Slots, SourceViolations, TunnelId,
};

impl<P: Ports> Lane<P> {
    /// A packet that goes on into a tunnel is added to `relayed`.
    #[inline(always)]
    pub(super) fn forward(
        &mut self,
        now: Instant,
        from: PeerRef,
        (frame, fate): (Frame, Fate),
        relayed: &mut Slots,
    ) {
        match fate {
            Fate::Port(port, _) if self.outlet(port).umem == frame.umem() => {
                self.transmit(port, frame, from.tunnel, Tally::FastDecrypted);
            }
            Fate::Port(port, header) => self.transmit_copy(port, frame, from.tunnel, header.into()),
            Fate::Tunnel(tunnel) => {
                self.tunnels
                    .counters(from.tunnel)
                    .count(Tally::FastDecrypted);
                let ingress = Ingress::PortPlain { virtual_nic: false };
                relayed.push(RxPacket {
                    frame,
                    tunnel,
                    ingress,
                });
            }
            Fate::Linux => self.hand_to_linux(from.tunnel, frame),
            Fate::Keepalive => self.pools.put(frame),
            Fate::SourceViolations => self.refuse_stray(now, from, frame),
            Fate::KernelDrops(cause) => self.discard(from.tunnel, frame, cause),
        }
    }

    /// After a wrong guess at the way out, nothing is left but to copy the packet.
    #[cold]
    fn transmit_copy(&mut self, port: PortId, mut frame: Frame, tunnel: TunnelId, header: usize) {
        let umem = self.outlet(port).umem;
        if let Some(mut fresh) = self.pools[umem].take(HEADROOM - header, frame.len()) {
            fresh.copy_from_slice(&frame);
            self.pools.put(frame);
            return self.transmit(port, fresh, tunnel, Tally::FastDecrypted);
        }
        frame.skip(header);
        if let Some(mut packet) = IpPacket::parse(&mut *frame) {
            packet.set_ttl(packet.ttl() + 1);
        }
        self.hand_to_linux(tunnel, frame);
    }

    /// Linux will lower the TTL.
    #[inline(never)]
    fn hand_to_linux(&mut self, tunnel: TunnelId, frame: Frame) {
        if !self.ports.write_tun(tunnel, &frame) {
            return self.discard(tunnel, frame, DropReason::TunWriteFailed);
        }
        self.tunnels.counters(tunnel).count(Tally::KernelDecrypted);
        self.pools.put(frame);
    }

    #[cold]
    fn refuse_stray(&mut self, now: Instant, from: PeerRef, frame: Frame) {
        if let Some(packet) = IpPacket::parse(&*frame) {
            let stray = SourceViolations {
                packets: 1,
                last_source: packet.source(),
                last_at: now,
            };
            stray.add_to(
                &mut self.tunnels.get(from.tunnel).source_violations,
                from.peer,
            );
        }
        self.discard(from.tunnel, frame, DropReason::SourceNotAllowed);
    }
}
