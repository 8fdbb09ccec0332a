//! GRO's rules: packets merge only if segmenting the result would restore them exactly.

use super::*;
use crate::IpPacket;
use crate::ip::protocol;

const MAX_LEN: usize = u16::MAX as usize;
/// As in Linux 6.2.
const UDP_MAX_SEGMENTS: usize = 64;
/// An IPv6 header and a TCP header with the most options.
const MAX_HEADERS_LEN: usize = V6_HEADER_LEN + 60;

/// Has all bits set that are equal in the headers of all segments.
type Mask = [u8; MAX_HEADERS_LEN];

/// Indexed by whether the packet is IPv4, and whether it is TCP.
static MASKS: [[Mask; 2]; 2] = [
    [mask(false, false), mask(false, true)],
    [mask(true, false), mask(true, true)],
];

const fn mask(is_ipv4: bool, is_tcp: bool) -> Mask {
    let mut mask = [0xff; MAX_HEADERS_LEN];
    let transport = if is_ipv4 {
        // The total length and the ID, and the checksum.
        clear(&mut mask, 2, 4);
        clear(&mut mask, 10, 2);
        V4_HEADER_LEN
    } else {
        // The payload length.
        clear(&mut mask, 4, 2);
        V6_HEADER_LEN
    };
    if is_tcp {
        clear(&mut mask, transport + TCP_SEQUENCE, 4);
        clear(&mut mask, transport + TCP_CHECKSUM, 2);
        mask[transport + TCP_FLAGS] = !PSH;
    } else {
        clear(&mut mask, transport + UDP_LENGTH, 2);
        clear(&mut mask, transport + UDP_CHECKSUM, 2);
    }
    mask
}

const fn clear(mask: &mut Mask, start: usize, mut len: usize) {
    while len > 0 {
        len -= 1;
        mask[start + len] = 0;
    }
}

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
        if self.segments == 0 {
            return self.begin(packet);
        }
        // Each kind of packet has its own call, in which the offsets are constants.
        match (self.first.is_ipv4(), self.first.is_tcp) {
            (true, true) => self.append(packet, V4_HEADER_LEN, true),
            (true, false) => self.append(packet, V4_HEADER_LEN, false),
            (false, is_tcp) => self.append(packet, V6_HEADER_LEN, is_tcp),
        }
    }

    fn begin(&mut self, packet: &[u8]) -> bool {
        let can_begin = |it: &Layout| it.can_be_continued(packet) && it.has_valid_checksums(packet);
        let Some(first) = Layout::of(packet).filter(can_begin) else {
            return false;
        };
        self.headers[..first.payload].copy_from_slice(&packet[..first.payload]);
        (self.first, self.segments, self.payloads_len) = (first, 1, first.payload_len);
        true
    }

    /// `transport` and `is_tcp` are those of the first segment.
    #[inline(always)]
    fn append(&mut self, packet: &[u8], transport: usize, is_tcp: bool) -> bool {
        let payload = match is_tcp {
            true => self.first.payload,
            false => transport + UDP_HEADER_LEN,
        };
        let layout = Layout {
            is_tcp,
            transport,
            payload,
            payload_len: packet.len().saturating_sub(payload),
        };
        let fits = self.has_room_for(layout)
            && self.is_continued_by(packet, layout)
            && layout.has_valid_checksums(packet);
        if fits {
            if is_tcp {
                self.headers[transport + TCP_FLAGS] = packet[transport + TCP_FLAGS];
            }
            self.segments += 1;
            self.payloads_len += layout.payload_len;
        }
        fits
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

    /// Only the last segment may be shorter than the first, or have PSH.
    #[inline(always)]
    fn has_room_for(&self, next: Layout) -> bool {
        self.payloads_len == self.segments * self.first.payload_len
            && next.can_be_continued(&self.headers)
            && (next.is_tcp || self.segments < UDP_MAX_SEGMENTS)
            && (1..=self.first.payload_len).contains(&next.payload_len)
            && next.payload + self.payloads_len + next.payload_len <= MAX_LEN
    }

    /// Whether the packet has the headers that segmentation would give the next segment.
    #[inline(always)]
    fn is_continued_by(&self, packet: &[u8], layout: Layout) -> bool {
        let (ours, at) = (&self.headers, layout.transport);
        let mask = &MASKS[usize::from(layout.is_ipv4())][usize::from(layout.is_tcp)];
        if !are_equal_under(mask, ours, &packet[..layout.payload]) {
            return false;
        }
        let continues_ip = match layout.is_ipv4() {
            true => {
                usize::from(read_u16(packet, 2)) == packet.len()
                    && read_u16(packet, 4) == read_u16(ours, 4).wrapping_add(self.segments as u16)
            }
            false => V6_HEADER_LEN + usize::from(read_u16(packet, 4)) == packet.len(),
        };
        let next_sequence = || sequence(&ours[at..]).wrapping_add(self.payloads_len as u32);
        continues_ip
            && match layout.is_tcp {
                true => sequence(&packet[at..]) == next_sequence(),
                false => udp_header_len(&packet[at..]).is_some(),
            }
    }
}

/// Compares in blocks of 16 bytes, of which the last may overlap. All headers are longer than that.
#[inline(always)]
fn are_equal_under(mask: &Mask, ours: &[u8; MAX_HEADERS_LEN], theirs: &[u8]) -> bool {
    let block = |bytes: &[u8], at: usize| {
        (bytes[at..].first_chunk()).map_or(0, |&it| u128::from_ne_bytes(it))
    };
    let difference = |at| (block(ours, at) ^ block(theirs, at)) & block(mask, at);
    let last = theirs.len().min(MAX_HEADERS_LEN) - 16;
    let earlier = (0..last.div_ceil(16)).map(|it| difference(16 * it));
    earlier.fold(difference(last), |all, it| all | it) == 0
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

    #[inline(always)]
    fn is_ipv4(self) -> bool {
        self.transport == V4_HEADER_LEN
    }

    /// Whether another segment may follow a segment with these headers.
    #[inline(always)]
    fn can_be_continued(self, headers: &[u8]) -> bool {
        !self.is_tcp || headers[self.transport + TCP_FLAGS] == ACK
    }

    #[inline(always)]
    fn has_valid_checksums(self, packet: &[u8]) -> bool {
        let is_valid = |sum: Sum| sum.checksum() == [0, 0];
        let header = packet.first_chunk::<V4_HEADER_LEN>();
        (!self.is_ipv4() || header.map(Sum::of_array).is_some_and(is_valid))
            && is_valid(
                self.pseudo_header(packet, packet.len()) + Sum::of(&packet[self.transport..]),
            )
    }

    /// The pseudo-header's sum for an IP packet of `len` bytes.
    #[inline(always)]
    fn pseudo_header(self, headers: &[u8], len: usize) -> Sum {
        // The addresses end each IP header.
        let header = &headers[..self.transport];
        let addresses = match self.is_ipv4() {
            true => header.last_chunk::<8>().map(Sum::of_array),
            false => header.last_chunk::<32>().map(Sum::of_array),
        };
        let protocol = if self.is_tcp {
            protocol::TCP
        } else {
            protocol::UDP
        };
        let rest = Sum::word(protocol.into()) + Sum::word((len - self.transport) as u16);
        addresses.unwrap_or_default() + rest
    }
}

/// `None` unless the length field is exact and a checksum is present, since GSO rewrites both.
#[inline(always)]
fn udp_header_len(datagram: &[u8]) -> Option<usize> {
    let header = datagram.get(..UDP_HEADER_LEN)?;
    let is_whole = usize::from(read_u16(header, UDP_LENGTH)) == datagram.len();
    (is_whole && read_u16(header, UDP_CHECKSUM) != 0).then_some(UDP_HEADER_LEN)
}
