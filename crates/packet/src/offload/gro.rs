//! GRO's rules: packets merge only if segmenting the result would restore them exactly.

use std::ops::Range;

use super::*;
use crate::IpPacket;
use crate::ip::protocol;

const MAX_LEN: usize = u16::MAX as usize;
/// As in Linux 6.2.
const UDP_MAX_SEGMENTS: usize = 64;
/// The first two bytes of a header's 32-bit word.
const FIRST_HALF: u32 = 0xffff_0000;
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
        let differs = |at: usize, mask: u32| {
            let word = |bytes: &[u8]| u32::from_be_bytes(std::array::from_fn(|it| bytes[at + it]));
            (word(ours) ^ word(packet)) & mask != 0
        };
        let same_words = |range: Range<usize>| !range.step_by(4).any(|at| differs(at, u32::MAX));
        let has_same_ip = if layout.is_ipv4() {
            let id = read_u16(ours, 4).wrapping_add(self.segments as u16);
            !(differs(0, FIRST_HALF) || differs(4, !FIRST_HALF) || differs(8, FIRST_HALF))
                && same_words(12..V4_HEADER_LEN)
                && read_u16(packet, 4) == id
        } else {
            !(differs(0, u32::MAX) || differs(4, !FIRST_HALF)) && same_words(8..V6_HEADER_LEN)
        };
        // After the ports, only the sequence number, the flags and the checksum may differ.
        let continues_tcp = || {
            let next = sequence(&ours[at..]).wrapping_add(self.payloads_len as u32);
            !(differs(at + 8, u32::MAX)
                || differs(at + 12, 0xff00_ffff)
                || differs(at + 16, !FIRST_HALF))
                && same_words(at + 20..layout.payload)
                && packet[at + TCP_FLAGS] & !PSH == ACK
                && sequence(&packet[at..]) == next
        };
        has_same_ip && !differs(at, u32::MAX) && (!layout.is_tcp || continues_tcp())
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
        // Each family has its own call, in which the length is a constant.
        let addresses = match self.is_ipv4() {
            true => Sum::of(&headers[12..V4_HEADER_LEN]),
            false => Sum::of(&headers[8..V6_HEADER_LEN]),
        };
        let protocol = if self.is_tcp {
            protocol::TCP
        } else {
            protocol::UDP
        };
        addresses + Sum::word(protocol.into()) + Sum::word((len - self.transport) as u16)
    }
}

/// `None` unless the length field is exact and a checksum is present, since GSO rewrites both.
fn udp_header_len(datagram: &[u8]) -> Option<usize> {
    let header = datagram.get(..UDP_HEADER_LEN)?;
    let is_whole = usize::from(read_u16(header, UDP_LENGTH)) == datagram.len();
    (is_whole && read_u16(header, UDP_CHECKSUM) != 0).then_some(UDP_HEADER_LEN)
}
