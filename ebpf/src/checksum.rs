//! Finds the packets from a virtual NIC whose partial checksums only Linux can complete.
//!
//! A sender behind a veth may leave a checksum to offload (`CHECKSUM_PARTIAL`). The skb says which
//! checksum, but XDP cannot read that. A lane completes only the TCP or UDP checksum right after
//! the IP header. Any other must go to Linux: SCTP's CRC, or the checksum of an encapsulated
//! packet.

#![allow(unsafe_code)]

use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::helpers::generated::bpf_csum_diff;
use aya_ebpf::macros::btf_map;

use crate::frame::{Frame, field};
use crate::ip::*;
use crate::volatile::read_once;

/// The most that Linux puts between a UDP header and a tunnel's inner IP header: Geneve with all
/// its options, and an Ethernet header with two VLAN tags.
const MAX_TUNNEL_HEADERS: usize = 8 + 252 + 14 + 2 * 4;
/// An IPv4 header and a UDP header.
const MIN_INNER_PACKET: usize = 28;
/// The most bytes that `bpf_csum_diff` accepts on older kernels.
const BLOCK: usize = 512;
/// More than the longest frame that a lane takes.
const MAX_DATAGRAM: usize = 24 * BLOCK;

/// A copy of the datagram. The frame may be multi-buffer, and without CAP_PERFMON the verifier
/// allows only constant offsets into a frame.
#[repr(C)]
struct Scratch {
    /// This field is not last: without CAP_PERFMON, no pointer may reach the end of the entry.
    bytes: [u8; MAX_DATAGRAM],
    /// Counts the copies, to detect that another packet overwrote this one under `PREEMPT_RT`.
    copies: u64,
    /// Each loop iteration reloads the length from here. In a register, every comparison would
    /// narrow its range, and the verifier would walk all later iterations again for each range.
    len: usize,
}

#[btf_map]
static SCRATCH: PerCpuArray<Scratch, 1> = PerCpuArray::new();

/// Who can complete a packet's checksums, as far as its IP header tells.
pub enum Checksums {
    /// The checksums are complete, or a lane can complete them.
    Lane,
    Kernel,
    /// The datagram may be a UDP tunnel, on any port, so its contents must be inspected.
    Inspect(Datagram),
}

pub struct Datagram {
    /// The offset of the UDP header in the frame.
    offset: u16,
    len: u16,
    /// In network byte order, like all sums in this file.
    pseudo_header_sum: u16,
}

impl Checksums {
    #[inline(always)]
    pub fn of<'a, H: IpHeader<'a>>(frame: &Frame, ip: &H) -> Self {
        match ip.protocol() {
            // Linux completes a checksum before it fragments a packet.
            _ if ip.is_fragment() => Self::Lane,
            UDP if ip.payload_len() >= UDP_HEADER + MIN_INNER_PACKET => Self::Inspect(Datagram {
                offset: (frame.packet_offset() + H::LEN) as u16,
                len: ip.payload_len() as u16,
                pseudo_header_sum: pseudo_header_sum(ip),
            }),
            TCP | UDP => Self::Lane,
            other if may_be_partial(other) => Self::Kernel,
            _ => Self::Lane,
        }
    }

    #[inline(always)]
    pub fn allow_fast_path(&self, frame: &Frame) -> bool {
        match self {
            Self::Lane => true,
            Self::Kernel => false,
            Self::Inspect(datagram) => datagram.may_hide_partial_checksum(frame) == Some(false),
        }
    }
}

impl Datagram {
    /// Whether the payload may hold a partial checksum. `None` if that cannot be determined.
    #[inline(always)]
    fn may_hide_partial_checksum(&self, frame: &Frame) -> Option<bool> {
        // SAFETY: the entry lives as long as its map, is this CPU's own and holds plain integers.
        let Scratch {
            copies,
            len: stored_len,
            bytes,
        } = unsafe { &mut *SCRATCH.get_ptr_mut(0)? };
        let this_copy = read_once(copies).wrapping_add(1);
        *copies = this_copy;
        let len = usize::from(self.len);
        *stored_len = len;
        // The sum reads whole words, so the last one is padded with zeros.
        let last_word = read_once(&(len.wrapping_sub(1) / 4));
        *bytes.as_chunks_mut().0.get_mut(last_word)? = [0; 4];
        frame.copy(self.offset.into(), len, bytes)?;

        let checksum = u16::from_ne_bytes(field(bytes, 6));
        let is_suspect = if checksum == 0 || checksum == self.pseudo_header_sum {
            carries_ip_packet(bytes, stored_len)
        } else {
            // With local checksum offload, a tunnel's outer checksum assumes the complete inner
            // checksum, so it is wrong while the inner checksum is partial.
            sum(bytes, stored_len, self.pseudo_header_sum) != u16::MAX
        };
        (read_once(copies) == this_copy).then_some(is_suspect)
    }
}

/// Whether a sender may offload this protocol's checksum, or that of a packet within it.
#[inline(always)]
fn may_be_partial(protocol: u8) -> bool {
    matches!(protocol, TCP | UDP | SCTP)
        || matches!(protocol, HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS)
        || matches!(protocol, IPIP | IPV6 | GRE | MPLS | ETHERNET)
}

#[inline(always)]
fn pseudo_header_sum<'a, H: IpHeader<'a>>(ip: &H) -> u16 {
    let add_up = |[a, b, c, d]: Address| u64::from(a) + u64::from(b) + u64::from(c) + u64::from(d);
    let rest = (u32::from(UDP) << 16 | ip.payload_len() as u32).to_be();
    fold(add_up(ip.source()) + add_up(ip.destination()) + u64::from(rest))
}

/// Whether the datagram ends with an IP packet that may have a partial checksum. About one random
/// payload in 100,000 matches by chance, and merely takes the kernel path.
#[inline(always)]
fn carries_ip_packet(datagram: &[u8; MAX_DATAGRAM], len: &usize) -> bool {
    // Every tunnel header has an even length.
    for half in 0..MAX_TUNNEL_HEADERS / 2 + 1 {
        let at = UDP_HEADER + 2 * half;
        let header = &datagram[at..at + 10];
        let word = |offset| usize::from(u16::from_be_bytes(field(header, offset)));
        let rest = read_once(len).wrapping_sub(at);
        if rest < MIN_INNER_PACKET {
            break;
        }
        if (word(2) == rest && header[0] >> 4 == 4 && may_be_partial(header[9]))
            || (word(4) + 40 == rest && header[0] >> 4 == 6 && may_be_partial(header[6]))
        {
            return true;
        }
    }
    false
}

/// The ones' complement sum of `seed` and the first `len` bytes, with their padding.
#[inline(always)]
fn sum(bytes: &[u8; MAX_DATAGRAM], len: &usize, seed: u16) -> u16 {
    let mut sum = u32::from(seed);
    for (number, block) in bytes.as_chunks::<BLOCK>().0.iter().enumerate() {
        let left = (read_once(len).wrapping_add(3) & !3).wrapping_sub(number * BLOCK);
        let size = left.min(BLOCK);
        let (none, words) = (core::ptr::null_mut(), block.as_ptr().cast_mut().cast());
        // SAFETY: the helper only reads, and no more than the block's length.
        sum = unsafe { bpf_csum_diff(none, 0, words, size as u32, sum) } as u32;
        if left <= BLOCK {
            break;
        }
    }
    fold(sum.into())
}

#[inline(always)]
fn fold(sum: u64) -> u16 {
    let half = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
    (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
}
