//! The IPv6 header (RFC 8200).

use crate::frame::{Frame, field};
use crate::ip::{Address, DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, IpHeader, ROUTING};
use crate::maps;

const FRAGMENT_HEADER: usize = 8;
const NEXT_HEADER: usize = 6;
const SOURCE: usize = 8;
const DESTINATION: usize = 24;

/// Reads the DSCP from the start of a header.
#[inline(always)]
pub fn dscp(start: [u8; 2]) -> u8 {
    (u16::from_be_bytes(start) >> 6) as u8 & 0x3f
}

pub struct Ipv6<'a> {
    header: &'a [u8; 40],
    protocol: u8,
}

impl Ipv6<'_> {
    #[inline(always)]
    fn address(&self, offset: usize) -> Address {
        let word = |offset| u32::from_ne_bytes(field(self.header, offset));
        [
            word(offset),
            word(offset + 4),
            word(offset + 8),
            word(offset + 12),
        ]
    }

    /// `::/32` (unspecified, loopback, IPv4-mapped), link-local and multicast.
    #[inline(always)]
    fn is_martian(&self, address: usize) -> bool {
        let prefix = u32::from_be_bytes(field(self.header, address));
        prefix == 0 || prefix >> 22 == 0xfe80 >> 6 || prefix >> 24 == 0xff
    }
}

impl<'a> IpHeader<'a> for Ipv6<'a> {
    const LEN: usize = 40;
    const FAMILY: u8 = 10;
    const ADDRESS_WORDS: usize = 4;
    const NEEDS_UDP_CHECKSUM: bool = true;
    const HAS_RP_FILTER: bool = false;

    #[inline(always)]
    fn parse(frame: &'a Frame) -> Option<Self> {
        let header = frame.packet_bytes(0)?;
        let protocol = header[NEXT_HEADER];
        let mut ip = Self { header, protocol };
        if ip.is_fragment() {
            if ip.payload_len() < FRAGMENT_HEADER {
                return None;
            }
            [ip.protocol] = *frame.packet_bytes(Self::LEN)?;
        }
        (header[0] >> 4 == 6).then_some(ip)
    }

    #[inline(always)]
    fn is_ordinary(&self) -> bool {
        // Every router must read hop-by-hop options. The other two headers hide the protocol and
        // the ports, on which a routing rule may match.
        !matches!(self.protocol, HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS)
            && !self.is_martian(SOURCE)
            && !self.is_martian(DESTINATION)
    }

    #[inline(always)]
    fn total_len(&self) -> usize {
        Self::LEN + usize::from(u16::from_be_bytes(field(self.header, 4)))
    }

    #[inline(always)]
    fn key_bits(&self) -> u64 {
        let class_and_label = u32::from_ne_bytes(field(self.header, 0));
        u64::from(class_and_label) << 16
            | u64::from(self.protocol) << 8
            | u64::from(self.hop_limit())
    }

    #[inline(always)]
    fn address_words(&self) -> [u64; 4] {
        let word = |index: usize| u64::from_ne_bytes(field(self.header, SOURCE + 8 * index));
        [word(0), word(1), word(2), word(3)]
    }

    #[inline(always)]
    fn hop_limit(&self) -> u8 {
        self.header[7]
    }

    #[inline(always)]
    fn protocol(&self) -> u8 {
        self.protocol
    }

    #[inline(always)]
    fn is_fragment(&self) -> bool {
        self.header[NEXT_HEADER] == FRAGMENT
    }

    /// Traffic class and flow label.
    #[inline(always)]
    fn flow_info(&self) -> [u8; 4] {
        (u32::from_be_bytes(field(self.header, 0)) & 0x0fff_ffff).to_be_bytes()
    }

    #[inline(always)]
    fn dscp(&self) -> u8 {
        dscp(field(self.header, 0))
    }

    #[inline(always)]
    fn source(&self) -> Address {
        self.address(SOURCE)
    }

    #[inline(always)]
    fn destination(&self) -> Address {
        self.address(DESTINATION)
    }

    #[inline(always)]
    fn source_is_local(&self) -> bool {
        maps::local_v6(self.source()).is_some()
    }

    #[inline(always)]
    fn destination_is_accelerated(&self) -> bool {
        maps::local_v6(self.destination()).is_some_and(|takes| takes != 0)
    }
}
