//! Software GSO: splits a GSO packet into segments, and completes their checksums, as Linux does.

use super::*;
use crate::ip::protocol;
use crate::tcp::{CWR, FIN};
use crate::{IpPacket, checksum};

/// Yields the segments of a GSO packet one by one. Any other packet is yielded whole.
pub struct Segmenter {
    packet_len: usize,
    /// The offset of the next segment's payload. It equals `packet_len` after the last segment.
    next: usize,
    layout: Option<Layout>,
}

#[derive(Clone, Copy)]
struct Layout {
    is_tcp: bool,
    /// The offsets of the TCP or UDP header, and of the payload.
    transport: usize,
    payload: usize,
    gso_size: usize,
    /// The sum of the pseudo-header without its length field.
    addresses: Sum,
}

impl Segmenter {
    /// If the packet needs no segmentation, this completes its partial checksum in place.
    pub fn new(offload: VirtioNetHdr, packet: &mut [u8]) -> Self {
        let layout = Layout::of(offload, packet);
        if layout.is_none()
            && offload.flags & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0
            && let Some(l4) = packet.get_mut(offload.csum_start.into()..)
        {
            checksum::complete(l4, offload.csum_offset.into());
        }
        Self {
            packet_len: packet.len(),
            next: layout.map_or(0, |layout| layout.payload),
            layout,
        }
    }

    /// The length of the next segment, if there is one.
    pub fn next_len(&self) -> Option<usize> {
        let left = self.packet_len.saturating_sub(self.next);
        let segment_len = |it: Layout| it.payload + left.min(it.gso_size);
        (left > 0).then(|| self.layout.map_or(left, segment_len))
    }

    /// Writes the next segment. `packet` is the one given to `new`, and `segment` must have the
    /// length that [`next_len`](Self::next_len) returned.
    pub fn write_next(&mut self, packet: &[u8], segment: &mut [u8]) {
        let Some(layout) = self.layout else {
            self.next = self.packet_len;
            return segment.copy_from_slice(&packet[..self.packet_len]);
        };
        let (headers, payload) = segment.split_at_mut(layout.payload);
        let (start, end) = (self.next, self.next + payload.len());
        headers.copy_from_slice(&packet[..layout.payload]);
        let payload_sum = Sum::of_copy(&packet[start..end], payload);
        self.next = end;

        let payload_offset = start - layout.payload;
        let (len, index) = (segment.len(), (payload_offset / layout.gso_size) as u16);
        let ip_header_len = (usize::from(segment[0] & 0x0f) * 4).min(layout.transport);
        update_ip_header(&mut segment[..ip_header_len.max(V4_HEADER_LEN)], len, index);
        let l4 = &mut segment[layout.transport..];
        let len = l4.len() as u16;
        if layout.is_tcp {
            let sequence = sequence(l4).wrapping_add(payload_offset as u32);
            l4[TCP_SEQUENCE..][..4].copy_from_slice(&sequence.to_be_bytes());
            let only_first = if payload_offset > 0 { CWR } else { 0 };
            let only_last = if end < self.packet_len { FIN | PSH } else { 0 };
            l4[TCP_FLAGS] &= !(only_first | only_last);
        } else {
            write_u16(l4, UDP_LENGTH, len);
        }
        let field = layout.checksum_field();
        l4[field..field + 2].fill(0);
        let header_sum = Sum::of(&l4[..layout.payload - layout.transport]);
        let sum = layout.addresses + Sum::word(len) + header_sum + payload_sum;
        l4[field..field + 2].copy_from_slice(&sum.nonzero_checksum());
    }
}

impl Layout {
    fn of(offload: VirtioNetHdr, packet: &[u8]) -> Option<Self> {
        let (is_tcp, protocol) = match offload.gso_type {
            VIRTIO_NET_HDR_GSO_TCPV4 | VIRTIO_NET_HDR_GSO_TCPV6 => (true, protocol::TCP),
            VIRTIO_NET_HDR_GSO_UDP_L4 => (false, protocol::UDP),
            _ => return None,
        };
        let ip = IpPacket::parse(packet).filter(|it| it.bytes().len() == packet.len())?;
        let is_partial = offload.flags & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0;
        let ip_len = packet.len() - ip.segment()?.1.len();
        // Extension headers may lie between the IP header and `csum_start`.
        let transport = if is_partial {
            offload.csum_start.into()
        } else {
            ip_len
        };
        let l4 = packet.get(transport..).filter(|_| transport >= ip_len)?;
        let header_len = if is_tcp {
            tcp_header_len(l4)?
        } else {
            UDP_HEADER_LEN
        };
        let mut layout = Self {
            is_tcp,
            transport,
            payload: transport + header_len,
            gso_size: offload.gso_size.into(),
            addresses: Sum::pseudo_header(ip.source(), ip.destination(), protocol, 0),
        };
        if layout.gso_size == 0 || layout.payload >= packet.len() {
            return None;
        }
        if is_partial {
            // The sender's partial sum is right even if a routing header hides the destination.
            let sum = read_u16(l4, layout.checksum_field());
            layout.addresses = Sum::word(sum) + Sum::word(!(l4.len() as u16));
        }
        Some(layout)
    }

    fn checksum_field(self) -> usize {
        if self.is_tcp {
            TCP_CHECKSUM
        } else {
            UDP_CHECKSUM
        }
    }
}
