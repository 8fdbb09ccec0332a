//! What a NIC's offloads do: cutting a super-packet into packets, and merging packets into one.

mod cut;
mod merge;
mod run;
#[cfg(test)]
pub(crate) mod tests;

pub use cut::Segmenter;
pub use merge::Coalescer;
pub use run::Run;

use crate::checksum::Sum;
use crate::ip::{V4_HEADER_LEN, V6_HEADER_LEN};

const NEEDS_CHECKSUM: u8 = 1;
const TCP_V4: u8 = 1;
const TCP_V6: u8 = 4;
const UDP: u8 = 5;

const TCP_SEQUENCE: usize = 4;
const TCP_FLAGS: usize = 13;
const TCP_CHECKSUM: usize = 16;
const UDP_HEADER_LEN: usize = 8;
const UDP_LENGTH: usize = 4;
const UDP_CHECKSUM: usize = 6;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;

/// The work that is left to do on a packet: virtio-net's header, in the machine's byte order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offload {
    flags: u8,
    /// Zero for a packet that needs no cutting.
    kind: u8,
    headers_len: u16,
    /// The payload of each packet but the last.
    piece_len: u16,
    /// Under `NEEDS_CHECKSUM`, all from here on is to be summed into the field at the offset.
    checksum_start: u16,
    checksum_offset: u16,
}

impl Offload {
    pub const LEN: usize = 10;

    pub fn from_bytes([flags, kind, a, b, c, d, e, f, g, h]: [u8; Self::LEN]) -> Self {
        Self {
            flags,
            kind,
            headers_len: u16::from_ne_bytes([a, b]),
            piece_len: u16::from_ne_bytes([c, d]),
            checksum_start: u16::from_ne_bytes([e, f]),
            checksum_offset: u16::from_ne_bytes([g, h]),
        }
    }

    /// For the same super-packet behind a link's header of that length.
    pub fn behind(self, len: u16) -> Self {
        Self {
            headers_len: self.headers_len + len,
            checksum_start: self.checksum_start + len,
            ..self
        }
    }

    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let words = [
            self.headers_len,
            self.piece_len,
            self.checksum_start,
            self.checksum_offset,
        ];
        let [[a, b], [c, d], [e, f], [g, h]] = words.map(u16::to_ne_bytes);
        [self.flags, self.kind, a, b, c, d, e, f, g, h]
    }
}

fn read_u16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

fn write_u16(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

fn sequence(segment: &[u8]) -> u32 {
    u32::from(read_u16(segment, TCP_SEQUENCE)) << 16
        | u32::from(read_u16(segment, TCP_SEQUENCE + 2))
}

/// With its options, if the segment holds them.
fn tcp_header_len(segment: &[u8]) -> Option<usize> {
    let len = usize::from(segment.get(12)? >> 4) * 4;
    (crate::tcp::HEADER_LEN..=segment.len())
        .contains(&len)
        .then_some(len)
}

/// Makes the IP header fit a packet of that length. An IPv4 one has its ID raised by `later`.
fn fit_ip_header(header: &mut [u8], len: usize, later: u16) {
    if header[0] >> 4 == 6 {
        return write_u16(header, 4, (len - V6_HEADER_LEN) as u16);
    }
    write_u16(header, 2, len as u16);
    write_u16(header, 4, read_u16(header, 4).wrapping_add(later));
    write_u16(header, 10, 0);
    let checksum = Sum::of(header).checksum();
    header[10..12].copy_from_slice(&checksum);
}
