//! Segmentation and checksum offload, as Linux does them in software.

use super::*;
use crate::ip::protocol;
use crate::{IpPacket, checksum};

const FIN: u8 = 0x01;
const CWR: u8 = 0x80;

/// Gives the packets of a super-packet, one by one. Any other packet is its own only piece.
pub struct Segmenter {
    whole_len: usize,
    /// Where the next piece's payload begins. Beyond the end once there is none.
    next: usize,
    layout: Option<Layout>,
}

#[derive(Clone, Copy)]
struct Layout {
    is_tcp: bool,
    /// Where the TCP or UDP header begins, and where it ends.
    transport: usize,
    payload: usize,
    piece_len: usize,
    /// That of the pseudo-header, but for its length.
    addresses: Sum,
}

impl Segmenter {
    /// A packet that needs no cutting gets its checksum here.
    pub fn new(offload: Offload, whole: &mut [u8]) -> Self {
        let layout = Layout::of(offload, whole);
        if layout.is_none()
            && offload.flags & NEEDS_CHECKSUM != 0
            && let Some(segment) = whole.get_mut(offload.checksum_start.into()..)
        {
            checksum::complete(segment, offload.checksum_offset.into());
        }
        Self {
            whole_len: whole.len(),
            next: layout.map_or(0, |layout| layout.payload),
            layout,
        }
    }

    /// That of the next piece, if there is one.
    pub fn next_len(&self) -> Option<usize> {
        let left = self
            .whole_len
            .checked_sub(self.next)
            .filter(|&left| left > 0)?;
        Some(
            self.layout
                .map_or(left, |it| it.payload + left.min(it.piece_len)),
        )
    }

    /// `whole` is what this was made for, and `piece` has the [next length](Self::next_len).
    pub fn cut(&mut self, whole: &[u8], piece: &mut [u8]) {
        let Some(layout) = self.layout else {
            self.next = self.whole_len;
            return piece.copy_from_slice(&whole[..self.whole_len]);
        };
        let (headers, payload) = piece.split_at_mut(layout.payload);
        let (start, end) = (self.next, self.next + payload.len());
        headers.copy_from_slice(&whole[..layout.payload]);
        payload.copy_from_slice(&whole[start..end]);
        self.next = end;

        let before = start - layout.payload;
        let (len, later) = (piece.len(), (before / layout.piece_len) as u16);
        let ip_header_len = (usize::from(piece[0] & 0x0f) * 4).min(layout.transport);
        fit_ip_header(&mut piece[..ip_header_len.max(V4_HEADER_LEN)], len, later);
        let segment = &mut piece[layout.transport..];
        let len = segment.len() as u16;
        if layout.is_tcp {
            let sequence = sequence(segment).wrapping_add(before as u32);
            segment[TCP_SEQUENCE..][..4].copy_from_slice(&sequence.to_be_bytes());
            let only_first = if before > 0 { CWR } else { 0 };
            let only_last = if end < self.whole_len { FIN | PSH } else { 0 };
            segment[TCP_FLAGS] &= !(only_first | only_last);
        } else {
            write_u16(segment, UDP_LENGTH, len);
        }
        let field = layout.checksum_field();
        segment[field..field + 2].copy_from_slice(&(layout.addresses + Sum::word(len)).folded());
        checksum::complete(segment, field);
    }
}

impl Layout {
    fn of(offload: Offload, whole: &[u8]) -> Option<Self> {
        let (is_tcp, protocol) = match offload.kind {
            TCP_V4 | TCP_V6 => (true, protocol::TCP),
            UDP => (false, protocol::UDP),
            _ => return None,
        };
        let packet = IpPacket::parse(whole).filter(|it| it.bytes().len() == whole.len())?;
        let is_partial = offload.flags & NEEDS_CHECKSUM != 0;
        let first = whole.len() - packet.segment()?.1.len();
        // Extension headers may lie in between.
        let transport = if is_partial {
            offload.checksum_start.into()
        } else {
            first
        };
        let segment = whole.get(transport..).filter(|_| transport >= first)?;
        let header_len = if is_tcp {
            tcp_header_len(segment)?
        } else {
            UDP_HEADER_LEN
        };
        let mut layout = Self {
            is_tcp,
            transport,
            payload: transport + header_len,
            piece_len: offload.piece_len.into(),
            addresses: Sum::pseudo_header(packet.source(), packet.destination(), protocol, 0),
        };
        if layout.piece_len == 0 || layout.payload >= whole.len() {
            return None;
        }
        if is_partial {
            // The sender's own sum also holds under a routing header.
            let sum = read_u16(segment, layout.checksum_field());
            layout.addresses = Sum::word(sum) + Sum::word(!(segment.len() as u16));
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
