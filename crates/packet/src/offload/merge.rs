//! Receive offload for TCP. Only packets that cutting would give back exactly are merged.

use super::*;
use crate::IpPacket;
use crate::ip::protocol;

const MAX_LEN: usize = u16::MAX as usize;

/// One super-packet in the making.
pub struct Merger {
    bytes: Vec<u8>,
    first: Shape,
    pieces: usize,
}

/// Of a TCP packet with a payload.
#[derive(Clone, Copy, Default, PartialEq)]
struct Shape {
    /// Where the TCP header begins, and where it ends.
    transport: usize,
    payload: usize,
    payload_len: usize,
}

impl Default for Merger {
    fn default() -> Self {
        Self {
            bytes: Vec::with_capacity(MAX_LEN),
            first: Shape::default(),
            pieces: 0,
        }
    }
}

impl Merger {
    pub fn pieces(&self) -> usize {
        self.pieces
    }

    /// Returns whether it has taken the packet: as the next piece, or while it is empty, as the
    /// first of possibly more. Merging drops the checksums, so a packet with a wrong one stays apart.
    pub fn push(&mut self, packet: &[u8]) -> bool {
        let Some(shape) = Shape::of(packet) else {
            return false;
        };
        let flags = packet[shape.transport + TCP_FLAGS];
        let fits = match self.pieces {
            0 => flags == ACK,
            _ => flags & !PSH == ACK && self.is_continued_by(packet, shape),
        };
        if !fits || !shape.is_intact(packet) {
            return false;
        }
        if self.pieces == 0 {
            self.bytes.clear();
            self.bytes.extend_from_slice(packet);
            self.first = shape;
        } else {
            self.bytes.extend_from_slice(&packet[shape.payload..]);
            self.bytes[shape.transport + TCP_FLAGS] = flags;
        }
        self.pieces += 1;
        true
    }

    /// Leaves it empty.
    pub fn finish(&mut self) -> (Offload, &[u8]) {
        let (first, bytes) = (self.first, &mut self.bytes[..]);
        if std::mem::take(&mut self.pieces) <= 1 {
            return (Offload::default(), bytes);
        }
        fit_ip_header(bytes, first.transport, 0);
        let sum = first.pseudo_header(bytes).folded();
        bytes[first.transport + TCP_CHECKSUM..][..2].copy_from_slice(&sum);
        let offload = Offload {
            flags: NEEDS_CHECKSUM,
            kind: if first.is_ipv4() { TCP_V4 } else { TCP_V6 },
            headers_len: first.payload as u16,
            piece_len: first.payload_len as u16,
            checksum_start: first.transport as u16,
            checksum_offset: TCP_CHECKSUM as u16,
        };
        (offload, bytes)
    }

    fn is_continued_by(&self, packet: &[u8], shape: Shape) -> bool {
        let (first, ours, tcp) = (self.first, &self.bytes[..], shape.transport);
        let merged = ours.len() - first.payload;
        let is_open =
            merged == self.pieces * first.payload_len && ours[first.transport + TCP_FLAGS] == ACK;
        let is_alike = (shape.transport, shape.payload) == (first.transport, first.payload)
            && shape.payload_len <= first.payload_len
            && ours.len() + shape.payload_len <= MAX_LEN;
        if !is_open || !is_alike {
            return false;
        }
        let same = |range: std::ops::Range<usize>| ours[range.clone()] == packet[range];
        let has_same_ip = if shape.is_ipv4() {
            let id = read_u16(ours, 4).wrapping_add(self.pieces as u16);
            same(0..2) && same(6..10) && same(12..tcp) && read_u16(packet, 4) == id
        } else {
            same(0..4) && same(6..tcp)
        };
        // All but the sequence number, the flags and the checksum.
        has_same_ip
            && [
                tcp..tcp + 4,
                tcp + 8..tcp + 13,
                tcp + 14..tcp + 16,
                tcp + 18..shape.payload,
            ]
            .into_iter()
            .all(same)
            && sequence(&packet[tcp..]) == sequence(&ours[tcp..]).wrapping_add(merged as u32)
    }
}

impl Shape {
    /// `None` for fragments, IP options and extension headers too.
    fn of(bytes: &[u8]) -> Option<Self> {
        let packet = IpPacket::parse(bytes).filter(|it| it.bytes().len() == bytes.len())?;
        let (protocol::TCP, segment) = packet.segment()? else {
            return None;
        };
        let transport = bytes.len() - segment.len();
        let payload = transport + tcp_header_len(segment)?;
        let is_plain = !packet.is_ipv4() || transport == V4_HEADER_LEN;
        (is_plain && payload < bytes.len() && bytes.len() <= MAX_LEN).then(|| Self {
            transport,
            payload,
            payload_len: bytes.len() - payload,
        })
    }

    fn is_ipv4(self) -> bool {
        self.transport == V4_HEADER_LEN
    }

    fn is_intact(self, packet: &[u8]) -> bool {
        let (header, segment) = packet.split_at(self.transport);
        (!self.is_ipv4() || Sum::of(header).checksum() == [0, 0])
            && (self.pseudo_header(packet) + Sum::of(segment)).checksum() == [0, 0]
    }

    fn pseudo_header(self, packet: &[u8]) -> Sum {
        let addresses = &packet[if self.is_ipv4() { 12 } else { 8 }..self.transport];
        let len = (packet.len() - self.transport) as u16;
        Sum::of(addresses) + Sum::word(protocol::TCP.into()) + Sum::word(len)
    }
}
