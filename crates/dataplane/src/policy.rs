//! What becomes of an opened packet. It needs no peer's state, so any thread can tell.

use std::sync::Arc;

use arrayvec::ArrayVec;
use tightwire_packet::{Ecn, IpPacket, PrefixTable, Probe};
use tightwire_protocol::PeerId;

use crate::cache::prefetch_lookups;
use crate::next_hop::{Ends, Onward, Way};
use crate::{
    BATCH, DropReason, ForwardingTable, Frame, Ingress, PeerRef, PortId, RxPacket, TunnelId, UmemId,
};

/// Each lane has its own, which its batches refer to. A change makes a new one.
#[derive(Clone, Default)]
pub(crate) struct Policy {
    pub next_hops: Arc<ForwardingTable>,
    /// By tunnel.
    pub tunnels: Vec<Rules>,
    /// Whether any allowed IPs are so many that a batch gains by fetching them ahead.
    pub has_large_table: bool,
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
    SourceViolations,
    KernelDrops(DropReason),
}

impl Policy {
    pub(crate) fn weigh_tables(&mut self) {
        self.has_large_table = self.tunnels.iter().any(|it| it.allowed_ips.is_large());
    }

    #[inline(always)]
    pub fn rules(&self, tunnel: TunnelId) -> &Rules {
        &self.tunnels[usize::from(tunnel.0)]
    }

    /// Fetches what finding these packets' peers will read.
    #[inline(never)]
    pub(crate) fn prefetch_destinations(&self, slots: &[RxPacket]) {
        let plain = (slots.iter())
            .filter(|it| matches!(it.ingress, Ingress::PortPlain { .. } | Ingress::Tun));
        prefetch_lookups(plain.filter_map(|RxPacket { frame, tunnel, .. }| {
            Some((
                &*self.rules(*tunnel).allowed_ips,
                IpPacket::parse(&**frame)?.destination(),
            ))
        }));
    }

    /// The same for judging these texts.
    #[inline(never)]
    pub(crate) fn prefetch_sources<'a>(&self, texts: impl Iterator<Item = (TunnelId, &'a [u8])>) {
        let source = |(tunnel, text)| Some((tunnel, IpPacket::parse(text)?.source()));
        let sources: ArrayVec<_, BATCH> = texts.filter_map(source).collect();
        prefetch_lookups(
            (sources.iter()).map(|&(it, source)| (&*self.rules(it).allowed_ips, source)),
        );
        // Only IPv4 has its source looked up among the routes.
        prefetch_lookups(
            sources
                .iter()
                .filter(|it| it.1.is_ipv4())
                .filter_map(|&(_, source)| {
                    Some((
                        &**self.next_hops.routes.shard(&mut Probe::new(source))?,
                        source,
                    ))
                }),
        );
    }

    #[inline(always)]
    pub fn judge(&self, from: PeerRef) -> Judge<'_> {
        Judge {
            next_hops: &self.next_hops,
            rules: self.rules(from.tunnel),
            from,
            precedent: None,
        }
    }
}

/// For the packets of one peer.
pub(crate) struct Judge<'a> {
    next_hops: &'a ForwardingTable,
    rules: &'a Rules,
    from: PeerRef,
    /// A way, and the addresses that come to it. It spares most packets all four lookups.
    precedent: Option<(Ends, Way<'a>)>,
}

impl<'a> Judge<'a> {
    /// `frame` holds the text. `MORE` tells whether any packet follows.
    #[inline(always)]
    pub fn decide<const MORE: bool>(&mut self, frame: &mut Frame, outer_ecn: Ecn) -> Fate {
        let from_port = frame.umem() != UmemId::KERNEL;
        let Some(mut packet) = IpPacket::parse(&mut **frame) else {
            return match frame.len() {
                0 => Fate::Keepalive,
                _ => Fate::KernelDrops(DropReason::MalformedInner),
            };
        };
        let way = match &self.precedent {
            Some((ends, way)) if ends.cover(&packet) => Some(*way),
            _ => {
                let mut ends = Ends::of(&packet);
                if self.rules.allowed_ips.probe(&mut ends.source) != Some(&self.from.peer) {
                    return Fate::SourceViolations;
                }
                // What came through Linux goes on through Linux.
                let way = match from_port {
                    true => self.next_hops.find(self.from.tunnel, &packet, &mut ends),
                    false => None,
                };
                if MORE {
                    self.precedent = way.filter(|way| !way.is_spread).map(|way| (ends, way));
                }
                way
            }
        };
        packet.merge_ecn(outer_ecn);
        if self.rules.clamp_mss {
            packet.clamp_mss(self.rules.mtu);
        }
        let len = packet.bytes().len();
        let is_plain = from_port && packet.is_plainly_forwardable();
        let onward = way
            .filter(|way| is_plain && len <= way.mtu.into())
            .map(|way| way.onward);
        let Some(Onward::NextHop(hop)) = onward else {
            frame.truncate(len);
            return match onward {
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
