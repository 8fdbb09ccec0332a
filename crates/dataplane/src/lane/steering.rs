//! Finds each packet's peer, and so the lane that goes on with it.

use std::time::Duration;

use tightwire_packet::{Datagram, Ecn, IpPacket, icmp};
use tightwire_protocol::{Endpoint, Instant, data};

use super::outbound::pad;
use super::state::MOVING;
use super::{Lane, MAX_HELD};
use crate::parcel::{Label, Parcel};
use crate::{
    DropReason, Frame, Ingress, Ownership, PeerRef, Ports, RxPacket, Slots, TunnelId, origin,
};

/// Linux's limit on ICMP errors: 1000 a second, in bursts of 50. It holds for each lane.
const UNREACHABLE_INTERVAL: Duration = Duration::from_millis(1);
const UNREACHABLE_BURST: Duration = Duration::from_millis(50);

impl<P: Ports> Lane<P> {
    #[inline(always)]
    pub(super) fn steer(&mut self, now: Instant, slots: &mut Slots) {
        if !slots.is_empty() {
            if self.taps.are_open() {
                self.taps.show_arrivals(now, slots);
            }
            self.address(now, slots);
            self.distribute(now);
        }
    }

    #[inline(never)]
    fn address(&mut self, now: Instant, slots: &mut Slots) {
        if self.has_many_peers && self.policy.has_large_table {
            self.policy.prefetch_destinations(slots);
        }
        for RxPacket {
            frame,
            tunnel,
            ingress,
        } in slots.drain(..)
        {
            match ingress {
                Ingress::PortPlain { .. } | Ingress::Tun => {
                    self.address_plain(now, tunnel, frame, ingress)
                }
                Ingress::PortSealed { device } => self.address_datagram(tunnel, frame, device),
                Ingress::Socket { ecn } => self.address_sealed(tunnel, frame, ecn),
            }
        }
    }

    fn distribute(&mut self, now: Instant) {
        if let Some(flooders) = self.shedder.choose(now, &self.addressed) {
            let is_shed = |parcel: &mut Parcel| flooders.contains(&parcel.label.stream());
            for Parcel { frame, label } in self.addressed.extract_if(.., is_shed) {
                (self.tunnels.counters(label.peer().tunnel)).count_drops(DropReason::Overload, 1);
                self.pools.put(frame);
            }
        }
        let threads = self.team.threads;
        if threads.ownership == Ownership::Shared {
            // So that each peer's lock is taken once. The sort is stable, and needs no heap.
            self.addressed.sort_by_key(|parcel| parcel.label.stream());
        } else if threads.lanes > 1 {
            let mut addressed = std::mem::take(&mut self.addressed);
            self.route(&mut addressed);
            self.addressed = addressed;
        }
        self.ready.extend(self.addressed.drain(..));
    }

    /// Passes each packet to the lane that has its peer.
    pub(super) fn route(&mut self, parcels: &mut Vec<Parcel>) {
        let (here, mut handed_over) = (self.number as u8, 0);
        for parcel in parcels.drain(..) {
            let id = parcel.label.peer();
            let refused = match self.tunnels.owner(id).map_or(here, |owner| *owner) {
                owner if owner == here => {
                    self.ready.push_back(parcel);
                    continue;
                }
                MOVING if self.held.len() < MAX_HELD => {
                    self.held.push(parcel);
                    continue;
                }
                MOVING => parcel,
                owner => match self.parcels_out.push(owner.into(), parcel) {
                    Ok(()) => {
                        handed_over += 1;
                        continue;
                    }
                    Err(parcel) => parcel,
                },
            };
            self.discard(id.tunnel, refused.frame, DropReason::LaneQueueFull);
        }
        self.gauges().handed_over.add(handed_over);
    }

    #[inline(always)]
    fn address_plain(
        &mut self,
        now: Instant,
        tunnel: TunnelId,
        mut frame: Frame,
        ingress: Ingress,
    ) {
        let Some(mut packet) = IpPacket::parse(&mut *frame) else {
            return self.discard(tunnel, frame, DropReason::MalformedInner);
        };
        let (len, ecn) = (packet.bytes().len(), packet.ecn().encapsulated());
        let rules = self.policy.rules(tunnel);
        let peer = rules.allowed_ips.lookup(packet.destination()).copied();
        if let Ingress::PortPlain { virtual_nic } = ingress {
            packet.decrement_ttl();
            if virtual_nic {
                packet.complete_offloaded_checksum();
            }
        }
        let Some(peer) = peer else {
            return self.refuse(now, tunnel, frame, DropReason::NoPeer);
        };
        if rules.clamp_mss {
            packet.clamp_mss(rules.mtu);
        }
        // Ethernet pads. What Linux has left behind a packet stays.
        if !matches!(ingress, Ingress::Tun) {
            frame.truncate(len);
        }

        if !pad(&mut frame, rules.mtu, &self.policy.next_hops) {
            return self.discard(tunnel, frame, DropReason::Oversized);
        }
        frame.prefetch_headroom();
        let label = Label::new(PeerRef { tunnel, peer }, false, ecn, self.number);
        self.addressed.push(Parcel { frame, label });
    }

    #[inline(always)]
    fn address_datagram(&mut self, tunnel: TunnelId, mut frame: Frame, device: u32) {
        let Some(datagram) = Datagram::parse(&frame) else {
            return self.discard(tunnel, frame, DropReason::Truncated);
        };
        frame.truncate(datagram.payload.end);
        frame.skip(datagram.payload.start);
        let endpoint = Endpoint::new(datagram.source, Some(datagram.destination.ip()));
        if origin::write(&mut frame, endpoint.arriving_on(device)).is_none() {
            return self.discard(tunnel, frame, DropReason::Truncated);
        }
        self.address_sealed(tunnel, frame, datagram.ecn);
    }

    #[inline(always)]
    fn address_sealed(&mut self, tunnel: TunnelId, frame: Frame, ecn: Ecn) {
        let Some(header) = data::Header::parse(&frame) else {
            return self.discard(tunnel, frame, DropReason::Truncated);
        };
        let Some(&peer) = self.tunnels.get(tunnel).sessions.get(&header.receiver) else {
            return self.discard(tunnel, frame, DropReason::UnknownIndex);
        };
        let label = Label::new(PeerRef { tunnel, peer }, true, ecn, self.number);
        self.addressed.push(Parcel { frame, label });
    }

    /// Drops a packet, and tells its sender.
    #[cold]
    pub(super) fn refuse(
        &mut self,
        now: Instant,
        tunnel: TunnelId,
        frame: Frame,
        cause: DropReason,
    ) {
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
