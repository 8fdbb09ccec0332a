//! GRO's rules: packets merge only if segmenting the result would restore them exactly.

use std::ops::Range;

use super::*;
use crate::IpPacket;
use crate::ip::protocol;

pub(super) const MAX_LEN: usize = u16::MAX as usize;
/// As in Linux 6.2.
const UDP_MAX_SEGMENTS: usize = 64;
/// An IPv6 header and a TCP header with the most options.
const MAX_HEADERS_LEN: usize = V6_HEADER_LEN + 60;

/// Consecutive TCP or UDP packets of one flow that form a GSO packet. It stores no payloads.
pub struct GroFlow {
    /// The first packet's headers, with the last packet's TCP flags.
    headers: [u8; MAX_HEADERS_LEN],
    first: Layout,
    segments: usize,
    payloads_len: usize,
}

/// The layout of a TCP or UDP packet that has a payload.
#[derive(Clone, Copy, Default)]
struct Layout {
    is_tcp: bool,
    /// The offsets of the TCP or UDP header, and of the payload.
    transport: usize,
    payload: usize,
    payload_len: usize,
}

impl Default for GroFlow {
    fn default() -> Self {
        Self {
            headers: [0; MAX_HEADERS_LEN],
            first: Layout::default(),
            segments: 0,
            payloads_len: 0,
        }
    }
}

impl GroFlow {
    pub fn segments(&self) -> usize {
        self.segments
    }

    /// The length of each segment's IP and transport headers.
    pub(super) fn headers_len(&self) -> usize {
        self.first.payload
    }

    pub fn clear(&mut self) {
        self.segments = 0;
    }

    /// Adds the packet as the first or next segment, and returns whether it could. GRO discards the
    /// segments' checksums, so a packet with a wrong checksum is never merged.
    pub fn push(&mut self, packet: &[u8]) -> bool {
        let Some(layout) = Layout::of(packet) else {
            return false;
        };
        let fits = match self.segments {
            0 => layout.can_be_continued(packet),
            _ => self.is_continued_by(packet, layout),
        };
        if !fits || !layout.has_valid_checksums(packet) {
            return false;
        }
        if self.segments == 0 {
            self.headers[..layout.payload].copy_from_slice(&packet[..layout.payload]);
            (self.first, self.payloads_len) = (layout, 0);
        } else if layout.is_tcp {
            self.headers[layout.transport + TCP_FLAGS] = packet[layout.transport + TCP_FLAGS];
        }
        self.segments += 1;
        self.payloads_len += layout.payload_len;
        true
    }

    /// Returns the virtio-net header and the headers that precede the payloads, and resets the run.
    pub fn finish(&mut self) -> (VirtioNetHdr, &[u8]) {
        let (first, len) = (self.first, self.first.payload + self.payloads_len);
        let headers = &mut self.headers[..first.payload];
        if std::mem::take(&mut self.segments) <= 1 {
            return (VirtioNetHdr::default(), headers);
        }
        update_ip_header(&mut headers[..first.transport], len, 0);
        let sum = first.pseudo_header(headers, len).folded();
        let segment = &mut headers[first.transport..];
        let (gso_type, field) = match (first.is_tcp, first.is_ipv4()) {
            (true, true) => (VIRTIO_NET_HDR_GSO_TCPV4, TCP_CHECKSUM),
            (true, false) => (VIRTIO_NET_HDR_GSO_TCPV6, TCP_CHECKSUM),
            (false, _) => {
                write_u16(segment, UDP_LENGTH, (len - first.transport) as u16);
                (VIRTIO_NET_HDR_GSO_UDP_L4, UDP_CHECKSUM)
            }
        };
        segment[field..][..2].copy_from_slice(&sum);
        let offload = VirtioNetHdr {
            flags: VIRTIO_NET_HDR_F_NEEDS_CSUM,
            gso_type,
            hdr_len: first.payload as u16,
            gso_size: first.payload_len as u16,
            csum_start: first.transport as u16,
            csum_offset: field as u16,
        };
        (offload, headers)
    }

    fn is_continued_by(&self, packet: &[u8], layout: Layout) -> bool {
        let (first, ours, at) = (self.first, &self.headers[..], layout.transport);
        let is_open = self.payloads_len == self.segments * first.payload_len
            && first.can_be_continued(ours)
            && (first.is_tcp || self.segments < UDP_MAX_SEGMENTS);
        let is_alike = (layout.transport, layout.payload) == (first.transport, first.payload)
            && layout.payload_len <= first.payload_len
            && first.payload + self.payloads_len + layout.payload_len <= MAX_LEN;
        if !is_open || !is_alike {
            return false;
        }
        let same = |range: Range<usize>| ours[range.clone()] == packet[range];
        let has_same_ip = if layout.is_ipv4() {
            let id = read_u16(ours, 4).wrapping_add(self.segments as u16);
            same(0..2) && same(6..10) && same(12..at) && read_u16(packet, 4) == id
        } else {
            same(0..4) && same(6..at)
        };
        // The TCP header after the ports, except for the sequence number, flags and checksum.
        let tcp_rest = [at + 8..at + 13, at + 14..at + 16, at + 18..layout.payload];
        let continues_tcp = || {
            let next = sequence(&ours[at..]).wrapping_add(self.payloads_len as u32);
            tcp_rest.into_iter().all(same)
                && packet[at + TCP_FLAGS] & !PSH == ACK
                && sequence(&packet[at..]) == next
        };
        has_same_ip && same(at..at + 4) && (!layout.is_tcp || continues_tcp())
    }
}

impl Layout {
    /// `None` also for fragments, and for packets with IP options or extension headers.
    fn of(bytes: &[u8]) -> Option<Self> {
        let packet = IpPacket::parse(bytes).filter(|it| it.bytes().len() == bytes.len())?;
        let (protocol, segment) = packet.segment()?;
        let transport = bytes.len() - segment.len();
        let header_len = match protocol {
            protocol::TCP => tcp_header_len(segment)?,
            protocol::UDP => udp_header_len(segment)?,
            _ => return None,
        };
        let payload = transport + header_len;
        let plain = if packet.is_ipv4() {
            V4_HEADER_LEN
        } else {
            V6_HEADER_LEN
        };
        (transport == plain && payload < bytes.len() && bytes.len() <= MAX_LEN).then(|| Self {
            is_tcp: protocol == protocol::TCP,
            transport,
            payload,
            payload_len: bytes.len() - payload,
        })
    }

    fn is_ipv4(self) -> bool {
        self.transport == V4_HEADER_LEN
    }

    /// Whether another segment may follow a segment with these headers.
    fn can_be_continued(self, headers: &[u8]) -> bool {
        !self.is_tcp || headers[self.transport + TCP_FLAGS] == ACK
    }

    fn has_valid_checksums(self, packet: &[u8]) -> bool {
        let (header, segment) = packet.split_at(self.transport);
        let sum = || self.pseudo_header(packet, packet.len()) + Sum::of(segment);
        (!self.is_ipv4() || Sum::of(header).checksum() == [0, 0]) && sum().checksum() == [0, 0]
    }

    /// The pseudo-header's sum for an IP packet of `len` bytes.
    fn pseudo_header(self, headers: &[u8], len: usize) -> Sum {
        let addresses = &headers[if self.is_ipv4() { 12 } else { 8 }..self.transport];
        let protocol = if self.is_tcp {
            protocol::TCP
        } else {
            protocol::UDP
        };
        Sum::of(addresses) + Sum::word(protocol.into()) + Sum::word((len - self.transport) as u16)
    }
}

/// `None` unless the length field is exact and a checksum is present, since GSO rewrites both.
fn udp_header_len(datagram: &[u8]) -> Option<usize> {
    let header = datagram.get(..UDP_HEADER_LEN)?;
    let is_whole = usize::from(read_u16(header, UDP_LENGTH)) == datagram.len();
    (is_whole && read_u16(header, UDP_CHECKSUM) != 0).then_some(UDP_HEADER_LEN)
}
