//! From a plain packet to a data message on its way to the peer.

use std::time::Duration;

use tightwire_crypto::TAG_LEN;
use tightwire_packet::{Ecn, IpPacket, UdpTemplate, icmp};
use tightwire_protocol::{Instant, data};

use super::Lane;
use crate::batch::{Batch, Outbound, PeerRef};
use crate::{ArenaId, Cause, Frame, NextHops, Path, Pools, PortRoute, Ports, TunnelId, Via};

/// Room for all headers in front of the text.
const HEADERS_LEN: usize = UdpTemplate::MAX_LEN + data::HEADER_LEN;
/// The same in a fresh frame, where the text can start on a cache line.
pub(super) const HEADROOM: usize = HEADERS_LEN.next_multiple_of(64);

/// Linux's limit on ICMP errors: 1000 a second, in bursts of 50.
const UNREACHABLE_INTERVAL: Duration = Duration::from_millis(1);
const UNREACHABLE_BURST: Duration = Duration::from_millis(50);

impl<P: Ports> Lane<P> {
    #[inline(always)]
    pub(super) fn admit_plain(
        &mut self,
        now: Instant,
        batch: &mut Batch,
        tunnel: TunnelId,
        mut frame: Frame,
        via: Via,
    ) {
        let Some(mut packet) = IpPacket::parse(&mut *frame) else {
            return self.discard(tunnel, frame, Cause::MalformedInner);
        };
        if let Via::PortPlain { virtual_nic } = via {
            packet.decrement_ttl();
            if virtual_nic {
                packet.complete_offloaded_checksum();
            }
        }
        let state = self.tunnels.get(tunnel);
        let Some(&peer) = state.allowed_ips.lookup(packet.destination()) else {
            return self.refuse(now, tunnel, frame, Cause::NoPeer);
        };
        if state.peers[peer.0 as usize].transport.endpoint().is_none() {
            return self.refuse(now, tunnel, frame, Cause::NoEndpoint);
        }
        if state.clamp_mss {
            packet.clamp_mss(state.mtu);
        }
        let (len, ecn) = (packet.bytes().len(), packet.ecn().encapsulated());
        // Ethernet pads. What Linux has left behind a packet stays.
        if !matches!(via, Via::Tun) {
            frame.truncate(len);
        }
        self.enlist(now, batch, PeerRef { tunnel, peer }, frame, ecn);
    }

    /// Moves staged packets and keepalives into the batch, as far as there are room and frames.
    /// Returns whether it got any further.
    #[cold]
    pub(super) fn release_unsent(&mut self, now: Instant, batch: &mut Batch) -> bool {
        let mut progressed = false;
        while let Some(&id) = self.reporter.unsent.front()
            && !batch.outbound.is_full()
            && let Some(mut frame) = self.pools[ArenaId::KERNEL].take(P::TUN_HEADROOM, 0)
        {
            progressed = true;
            let unsent = self.tunnels.peer(id).and_then(|peer| {
                let unsent = peer.transport.poll_unsent(now, &mut self.staging);
                peer.listed_unsent = unsent.is_some();
                unsent
            });
            let Some(packet) = unsent else {
                self.reporter.unsent.pop_front();
                self.pools.put(frame);
                continue;
            };
            if packet.len() > frame.tailroom() {
                self.discard(id.tunnel, frame, Cause::Oversized);
                continue;
            }
            frame.grow_back(packet.len());
            frame.copy_from_slice(&packet);
            let ecn = IpPacket::parse(&packet).map_or(Ecn::NotCapable, |packet| packet.ecn());
            self.enlist(now, batch, id, frame, ecn.encapsulated());
        }
        progressed
    }

    /// Gives a packet its counter and headers, and a place in the batch.
    #[inline(always)]
    fn enlist(&mut self, now: Instant, batch: &mut Batch, to: PeerRef, mut frame: Frame, ecn: Ecn) {
        let tunnel = self.tunnels.get(to.tunnel);
        let peer = &mut tunnel.peers[to.peer.0 as usize];
        let len = frame.len();
        let mut padded = data::padded_len(len, tunnel.mtu.into());
        if let Some(mtu) = self.next_hops.route_mtu_below(padded, &frame) {
            padded = data::padded_len(len, mtu.into());
        }
        let growth = padded - len + TAG_LEN;
        if frame.tailroom() < growth || frame.headroom() < data::HEADER_LEN {
            return self.discard(to.tunnel, frame, Cause::Oversized);
        }
        let route = match &peer.path {
            Path::Port(route) => Some(route)
                .filter(|route| fits(route, padded))
                .filter(|route| !route.is_filtered || bypasses(&self.next_hops, &frame)),
            Path::Socket => None,
            Path::Loop => return self.discard(to.tunnel, frame, Cause::RoutingLoop),
        };
        let Some(ticket) = peer.transport.reserve(now, padded) else {
            return self.stage(to, frame);
        };

        frame.grow_back(growth);
        // Padding is shorter than a tag, so one store of fixed size clears it.
        frame[len..len + TAG_LEN].fill(0);
        let from_port = frame.arena() != ArenaId::KERNEL;
        let (mut frame, source, route) = place(frame, route, &mut self.pools);

        let header = ticket.header;
        frame.grow_front(data::HEADER_LEN);
        frame[..data::HEADER_LEN].copy_from_slice(&header.to_bytes());
        let mut text_start = data::HEADER_LEN;
        if let Some(route) = route {
            frame.grow_front(route.template.headers_len());
            text_start += route.template.headers_len();
            // An IPv4 ID from what is public anyway, and unique among the peer's recent packets.
            let id = (header.counter as u16).wrapping_add(header.receiver as u16);
            route.template.write(&mut frame, ecn, id);
        }
        let key = batch.refer(ticket.key);
        batch.outbound.push(Outbound {
            frame,
            source,
            text_start: text_start as u8,
            key,
            counter: header.counter,
            to,
            port: route.map(|route| route.port),
            ecn,
            from_port,
        });
        self.reporter.note_packet(tunnel, to);
    }

    #[inline(always)]
    pub(super) fn send_sealed(&mut self, packet: Outbound) {
        let Outbound { frame, to, .. } = packet;
        if let Some(source) = packet.source {
            self.pools.put(source);
        }
        let is_keepalive = frame.len() == usize::from(packet.text_start) + TAG_LEN;
        if let Some(port) = packet.port {
            if let Err(frame) = self.ports.transmit(port, frame, &mut self.pools) {
                return self.discard(to.tunnel, frame, Cause::TransmitRingFull);
            }
        } else {
            let endpoint = self
                .tunnels
                .peer(to)
                .and_then(|peer| peer.socket_endpoint());
            if !endpoint.is_some_and(|at| self.ports.send_udp(to.tunnel, &at, packet.ecn, &frame)) {
                return self.discard(to.tunnel, frame, Cause::UdpSendFailed);
            }
            self.pools.put(frame);
        }
        let fast = packet.from_port && packet.port.is_some();
        self.tunnels.counters(to.tunnel).path(fast).encrypted += u64::from(!is_keepalive);
    }

    /// Keeps a copy of the packet until there is a key.
    #[cold]
    fn stage(&mut self, to: PeerRef, frame: Frame) {
        let tunnel = self.tunnels.get(to.tunnel);
        let transport = &mut tunnel.peers[to.peer.0 as usize].transport;
        let dropped = transport.stage(&frame, &mut self.staging);
        tunnel.counters.count_drops(Cause::NoSession, dropped);
        self.reporter.note_packet(tunnel, to);
        self.pools.put(frame);
    }

    /// Drops a packet, and tells its sender.
    #[cold]
    fn refuse(&mut self, now: Instant, tunnel: TunnelId, frame: Frame, cause: Cause) {
        let mut buffer = [0; icmp::MAX_LEN];
        if self.next_unreachable < now + UNREACHABLE_BURST
            && let Some(packet) = IpPacket::parse(&*frame)
            && let Some(error) = icmp::unreachable(&packet, &mut buffer)
        {
            self.next_unreachable = self.next_unreachable.max(now) + UNREACHABLE_INTERVAL;
            self.ports.write_tun(tunnel, error);
        }
        self.discard(tunnel, frame, cause);
    }
}

#[inline(always)]
fn fits(route: &PortRoute, padded: usize) -> bool {
    route.template.ip_and_udp_len() + data::OVERHEAD + padded <= route.mtu.into()
}

/// A keepalive does not.
#[inline]
fn bypasses(next_hops: &NextHops, packet: &[u8]) -> bool {
    IpPacket::parse(packet).is_some_and(|packet| next_hops.bypasses(&packet))
}

/// Chooses the frame that a packet leaves in: its own if the port can send from that, else one of
/// the port's, into which the cipher will write. Without such a frame the socket serves.
///
/// Returns that frame, the packet's old one if it differs, and the route if it is taken.
#[inline(always)]
fn place<'a>(
    frame: Frame,
    route: Option<&'a PortRoute>,
    pools: &mut Pools,
) -> (Frame, Option<Frame>, Option<&'a PortRoute>) {
    match route {
        Some(PortRoute { arena, .. })
            if *arena != frame.arena() || frame.headroom() < HEADERS_LEN =>
        {
            match pools[*arena].take(HEADROOM, frame.len()) {
                Some(fresh) => (fresh, Some(frame), route),
                None => (frame, None, None),
            }
        }
        _ => (frame, None, route),
    }
}
