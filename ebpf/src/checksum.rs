//! Finds the packets from a virtual NIC whose checksums only Linux can finish.
//!
//! A sender behind a veth may leave one checksum to a NIC that it does not have
//! (`CHECKSUM_PARTIAL`). The socket buffer says which, and XDP cannot read that. A lane finishes
//! the TCP or UDP checksum that follows the IP header. Any other must be left to Linux: SCTP's CRC,
//! and that of a packet inside a tunnel.

#![allow(unsafe_code)]

use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::helpers::generated::bpf_csum_diff;
use aya_ebpf::macros::btf_map;

use crate::frame::{Frame, field};
use crate::ip::*;
use crate::stack::read_again;

/// The most that Linux puts between a UDP header and a tunnel's inner IP header: Geneve with all
/// its options, and an Ethernet header with two VLAN tags.
const MAX_TUNNEL_HEADERS: usize = 8 + 252 + 14 + 2 * 4;
/// An IPv4 header and a UDP header.
const MIN_INNER_PACKET: usize = 28;
/// Older kernels' `bpf_csum_diff` takes no more at a time.
const BLOCK: usize = 512;
/// More than the longest frame that a lane takes.
const MAX_DATAGRAM: usize = 24 * BLOCK;

/// A datagram is read from a copy. Its frame may be in pieces, and without CAP_PERFMON the verifier
/// allows only constant offsets in a frame.
#[repr(C)]
struct Scratch {
    /// Not last: without CAP_PERFMON, no pointer may reach the end of the entry.
    bytes: [u8; MAX_DATAGRAM],
    /// Counts the copies. Under `PREEMPT_RT`, another packet may overwrite one that is in use.
    copies: u64,
    /// Each round of a loop reads this anew. Were it kept in a register, the verifier would follow
    /// all later rounds again for everything that a comparison has taught it about the length.
    len: usize,
}

#[btf_map]
static SCRATCH: PerCpuArray<Scratch, 1> = PerCpuArray::new();

/// What a packet's IP header tells about its checksums.
pub enum Checksums {
    /// All are finished, or a lane can finish them.
    ForLane,
    ForLinux,
    /// A tunnel may use any port, so only the contents tell.
    Depend(Datagram),
}

pub struct Datagram {
    /// Of its UDP header, in the frame.
    offset: u16,
    len: u16,
    /// Like all sums here, it is in network byte order.
    pseudo_header_sum: u16,
}

impl Checksums {
    #[inline(always)]
    pub fn of<'a, H: IpHeader<'a>>(frame: &Frame, ip: &H) -> Self {
        match ip.protocol() {
            // Linux finishes a checksum before it makes fragments.
            _ if ip.is_fragment() => Self::ForLane,
            UDP if ip.payload_len() >= UDP_HEADER + MIN_INNER_PACKET => Self::Depend(Datagram {
                offset: (frame.packet_offset() + H::LEN) as u16,
                len: ip.payload_len() as u16,
                pseudo_header_sum: pseudo_header_sum(ip),
            }),
            TCP | UDP => Self::ForLane,
            other if may_be_unfinished(other) => Self::ForLinux,
            _ => Self::ForLane,
        }
    }

    #[inline(always)]
    pub fn suit_a_lane(&self, frame: &Frame) -> bool {
        match self {
            Self::ForLane => true,
            Self::ForLinux => false,
            Self::Depend(datagram) => datagram.may_hide_one(frame) == Some(false),
        }
    }
}

impl Datagram {
    /// Whether its payload may have an unfinished checksum.
    #[inline(always)]
    fn may_hide_one(&self, frame: &Frame) -> Option<bool> {
        // SAFETY: the entry lives as long as its map, is this CPU's own and holds plain integers.
        let Scratch {
            copies,
            len: stored_len,
            bytes,
        } = unsafe { &mut *SCRATCH.get_ptr_mut(0)? };
        let this_copy = read_again(copies).wrapping_add(1);
        *copies = this_copy;
        let len = usize::from(self.len);
        *stored_len = len;
        // The sum reads whole words, so the last one is padded with zeros.
        let last_word = read_again(&(len.wrapping_sub(1) / 4));
        *bytes.as_chunks_mut().0.get_mut(last_word)? = [0; 4];
        frame.copy(self.offset.into(), len, bytes)?;

        let checksum = u16::from_ne_bytes(field(bytes, 6));
        let answer = if checksum == 0 || checksum == self.pseudo_header_sum {
            carries_ip_packet(bytes, stored_len)
        } else {
            // A tunnel's outer checksum anticipates the finished inner one (local checksum
            // offload), so it is wrong for as long as the inner one is unfinished.
            sum(bytes, stored_len, self.pseudo_header_sum) != u16::MAX
        };
        (read_again(copies) == this_copy).then_some(answer)
    }
}

/// Whether a sender may offload this protocol's checksum, or that of a packet within it.
#[inline(always)]
fn may_be_unfinished(protocol: u8) -> bool {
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

/// Whether an IP packet that may be unfinished ends where the datagram ends. About one
/// random payload in 100,000 looks like that, and merely takes the kernel path.
#[inline(always)]
fn carries_ip_packet(datagram: &[u8; MAX_DATAGRAM], len: &usize) -> bool {
    // Every tunnel header has an even length.
    for half in 0..MAX_TUNNEL_HEADERS / 2 + 1 {
        let at = UDP_HEADER + 2 * half;
        let header = &datagram[at..at + 10];
        let word = |offset| usize::from(u16::from_be_bytes(field(header, offset)));
        let rest = read_again(len).wrapping_sub(at);
        if rest < MIN_INNER_PACKET {
            break;
        }
        if (word(2) == rest && header[0] >> 4 == 4 && may_be_unfinished(header[9]))
            || (word(4) + 40 == rest && header[0] >> 4 == 6 && may_be_unfinished(header[6]))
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
        let left = (read_again(len).wrapping_add(3) & !3).wrapping_sub(number * BLOCK);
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
