//! GSO and GRO in software, and the virtio-net header that describes a GSO packet.

mod coalescer;
mod gro;
mod gso;
#[cfg(test)]
pub(crate) mod tests;

pub use coalescer::Coalescer;
pub use gro::GroFlow;
pub use gso::Segmenter;

use crate::checksum::Sum;
use crate::ip::{V4_HEADER_LEN, V6_HEADER_LEN};
use crate::tcp::{ACK, PSH};

const VIRTIO_NET_HDR_F_NEEDS_CSUM: u8 = 1;
const VIRTIO_NET_HDR_GSO_TCPV4: u8 = 1;
const VIRTIO_NET_HDR_GSO_TCPV6: u8 = 4;
const VIRTIO_NET_HDR_GSO_UDP_L4: u8 = 5;

const TCP_SEQUENCE: usize = 4;
const TCP_FLAGS: usize = 13;
const TCP_CHECKSUM: usize = 16;
const UDP_HEADER_LEN: usize = 8;
const UDP_LENGTH: usize = 4;
const UDP_CHECKSUM: usize = 6;

/// Linux's `struct virtio_net_hdr`, in native byte order: the offloads that a packet still needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VirtioNetHdr {
    flags: u8,
    /// Zero (`VIRTIO_NET_HDR_GSO_NONE`) for a packet that needs no segmentation.
    gso_type: u8,
    hdr_len: u16,
    /// The payload length of each segment but the last.
    gso_size: u16,
    /// With `NEEDS_CSUM`, the sum from here to the end belongs at `csum_start + csum_offset`.
    csum_start: u16,
    csum_offset: u16,
}

impl VirtioNetHdr {
    pub const LEN: usize = 10;

    pub fn from_bytes([flags, gso_type, a, b, c, d, e, f, g, h]: [u8; Self::LEN]) -> Self {
        Self {
            flags,
            gso_type,
            hdr_len: u16::from_ne_bytes([a, b]),
            gso_size: u16::from_ne_bytes([c, d]),
            csum_start: u16::from_ne_bytes([e, f]),
            csum_offset: u16::from_ne_bytes([g, h]),
        }
    }

    /// Adjusts the offsets for a link-layer header of `len` bytes in front of the packet.
    pub fn after_link_header(self, len: u16) -> Self {
        Self {
            hdr_len: self.hdr_len + len,
            csum_start: self.csum_start + len,
            ..self
        }
    }

    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let words = [
            self.hdr_len,
            self.gso_size,
            self.csum_start,
            self.csum_offset,
        ];
        let [[a, b], [c, d], [e, f], [g, h]] = words.map(u16::to_ne_bytes);
        [self.flags, self.gso_type, a, b, c, d, e, f, g, h]
    }
}

#[inline(always)]
fn read_u16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

#[inline(always)]
fn write_u16(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

#[inline(always)]
fn sequence(segment: &[u8]) -> u32 {
    let field = &segment[TCP_SEQUENCE..][..4];
    u32::from_be_bytes([field[0], field[1], field[2], field[3]])
}

/// The TCP header's length with options, or `None` if that does not fit the segment.
fn tcp_header_len(segment: &[u8]) -> Option<usize> {
    let len = usize::from(segment.get(12)? >> 4) * 4;
    (crate::tcp::HEADER_LEN..=segment.len())
        .contains(&len)
        .then_some(len)
}

/// Sets the IP header's length. For IPv4, also raises the ID and recomputes the checksum.
#[inline(always)]
fn update_ip_header(header: &mut [u8], len: usize, id_increment: u16) {
    if header[0] >> 4 == 6 {
        return write_u16(header, 4, (len - V6_HEADER_LEN) as u16);
    }
    let [old_len, old_id, old_checksum] = [2, 4, 10].map(|at| read_u16(header, at));
    let (len, id) = (len as u16, old_id.wrapping_add(id_increment));
    // The header is summed before it is written, since reading fresh stores would stall the core.
    let old = Sum::word(old_len) + Sum::word(old_id) + Sum::word(old_checksum);
    let sum = Sum::of(header) + old.negated() + Sum::word(len) + Sum::word(id);
    write_u16(header, 2, len);
    write_u16(header, 4, id);
    header[10..12].copy_from_slice(&sum.checksum());
}
