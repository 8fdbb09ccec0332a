//! What the program needs to know of an IP header, in either version.

use crate::frame::Frame;

pub const HOP_BY_HOP: u8 = 0;
pub const IPIP: u8 = 4;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const DCCP: u8 = 33;
pub const IPV6: u8 = 41;
pub const ROUTING: u8 = 43;
pub const FRAGMENT: u8 = 44;
pub const GRE: u8 = 47;
pub const DESTINATION_OPTIONS: u8 = 60;
pub const SCTP: u8 = 132;
pub const UDP_LITE: u8 = 136;
pub const MPLS: u8 = 137;
pub const ETHERNET: u8 = 143;

pub const UDP_HEADER: usize = 8;
pub const TCP_HEADER: usize = 20;
/// The offset of the flags in the TCP header.
pub const TCP_FLAGS: usize = 13;

/// An address in network byte order. IPv4 uses the first four bytes.
pub type Address = [u32; 4];

pub trait IpHeader<'a>: Sized {
    const LEN: usize;
    /// `AF_INET` or `AF_INET6`.
    const FAMILY: u8;
    /// How many of [`Self::address_words`] are used.
    const ADDRESS_WORDS: usize;
    const NEEDS_UDP_CHECKSUM: bool;
    const HAS_RP_FILTER: bool;

    /// Returns `None` if the header is malformed, or has IPv4 options.
    fn parse(frame: &'a Frame) -> Option<Self>;
    /// False for a martian address, and for options that a router must process.
    fn is_ordinary(&self) -> bool;

    /// The packet's length, according to the header's length field.
    fn total_len(&self) -> usize;
    #[inline(always)]
    fn payload_len(&self) -> usize {
        self.total_len() - Self::LEN
    }
    /// The fields that a verdict may depend on, except the addresses, in at most 56 bits.
    fn key_bits(&self) -> u64;
    /// Both addresses.
    fn address_words(&self) -> [u64; 4];
    fn hop_limit(&self) -> u8;
    /// The transport protocol. Its header starts the payload unless the packet is a fragment.
    fn protocol(&self) -> u8;
    fn is_fragment(&self) -> bool;
    /// The bytes of `bpf_fib_lookup`'s union of `tos` and `flowinfo`.
    fn flow_info(&self) -> [u8; 4];
    fn dscp(&self) -> u8;
    fn source(&self) -> Address;
    fn destination(&self) -> Address;
    fn source_is_local(&self) -> bool;
    fn destination_is_accelerated(&self) -> bool;
}
