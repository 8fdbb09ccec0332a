//! One view of IPv4 and IPv6 packets.

use std::net::IpAddr;

use crate::checksum::{self, Sum};
use crate::{Ecn, tcp};

pub(crate) const V4_HEADER_LEN: usize = 20;
pub(crate) const V6_HEADER_LEN: usize = 40;

/// 2⁶⁴/φ, whose multiples spread neighbouring numbers evenly.
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

pub(crate) mod protocol {
    pub const HOP_BY_HOP: u8 = 0;
    pub const ICMP: u8 = 1;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ROUTING: u8 = 43;
    pub const FRAGMENT: u8 = 44;
    pub(crate) const AUTHENTICATION: u8 = 51;
    pub const ICMP_V6: u8 = 58;
    pub const OPTIONS: u8 = 60;
}

/// Whether the version field is 4. Nothing else is checked.
#[inline(always)]
pub fn claims_ipv4(bytes: &[u8]) -> bool {
    bytes.first().is_some_and(|byte| byte >> 4 == 4)
}

/// Bytes that begin with a whole IP packet. Padding may follow it.
pub struct IpPacket<B> {
    bytes: B,
    len: usize,
    ipv4: bool,
}

impl<B: AsRef<[u8]>> IpPacket<B> {
    /// Checks the version, and that the bytes hold the length which the header claims.
    #[inline(always)]
    pub fn parse(bytes: B) -> Option<Self> {
        let ipv4 = claims_ipv4(bytes.as_ref());
        Self::parse_as(bytes, ipv4)
    }

    /// As [`Self::parse`], for one version. A hot loop calls its body once with each constant, so
    /// that the compiler removes every further test of the version.
    #[inline(always)]
    pub fn parse_as(bytes: B, ipv4: bool) -> Option<Self> {
        let slice = bytes.as_ref();
        let start = slice.first_chunk::<V4_HEADER_LEN>()?;
        let length_at = |at: usize| usize::from(u16::from_be_bytes([start[at], start[at + 1]]));
        let (version, len) = match ipv4 {
            true => (4, length_at(2)),
            false => (6, V6_HEADER_LEN + length_at(4)),
        };
        let is_whole = start[0] >> 4 == version && (V4_HEADER_LEN..=slice.len()).contains(&len);
        is_whole.then_some(Self { bytes, len, ipv4 })
    }

    /// The packet without any padding.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes.as_ref()[..self.len]
    }

    /// A read-only view, which is cheaper to pass to a function than a reference to this one.
    #[inline(always)]
    pub fn view(&self) -> IpPacket<&[u8]> {
        IpPacket {
            bytes: self.bytes(),
            len: self.len,
            ipv4: self.ipv4,
        }
    }

    #[inline(always)]
    pub fn is_ipv4(&self) -> bool {
        self.ipv4
    }

    #[inline(always)]
    pub fn source(&self) -> IpAddr {
        if self.ipv4 {
            self.field::<4>(12).into()
        } else {
            self.field::<16>(8).into()
        }
    }

    #[inline(always)]
    pub fn destination(&self) -> IpAddr {
        if self.ipv4 {
            self.field::<4>(16).into()
        } else {
            self.field::<16>(24).into()
        }
    }

    /// The TTL, or IPv6's hop limit.
    #[inline(always)]
    pub fn ttl(&self) -> u8 {
        self.bytes.as_ref()[if self.ipv4 { 8 } else { 7 }]
    }

    /// The protocol, or IPv6's first next header.
    #[inline(always)]
    pub fn protocol(&self) -> u8 {
        self.bytes.as_ref()[if self.ipv4 { 9 } else { 6 }]
    }

    #[inline(always)]
    pub fn ecn(&self) -> Ecn {
        let byte = self.bytes.as_ref()[1];
        Ecn::from_tos(if self.ipv4 { byte } else { byte >> 4 })
    }

    /// The protocol and its segment. An IPv4 fragment has none, and IPv6's is protocol 44.
    #[inline(always)]
    pub(crate) fn segment(&self) -> Option<(u8, &[u8])> {
        let start = if self.ipv4 {
            let start = usize::from(self.bytes.as_ref()[0] & 0x0f) * 4;
            let fragment = u16::from_be_bytes(self.field(6)) & 0x3fff != 0;
            (!fragment && start >= V4_HEADER_LEN).then_some(start)?
        } else {
            V6_HEADER_LEN
        };
        Some((self.protocol(), self.bytes().get(start..)?))
    }

    /// The source and destination ports, for TCP and UDP.
    pub fn ports(&self) -> Option<[u16; 2]> {
        let (protocol::TCP | protocol::UDP, &[a, b, c, d, ..]) = self.segment()? else {
            return None;
        };
        Some([[a, b], [c, d]].map(u16::from_be_bytes))
    }

    /// The hash is equal for all packets between two addresses, or with `by_ports`, of one TCP or UDP flow.
    pub fn flow_hash(&self, by_ports: bool, salt: u32) -> u32 {
        let addresses = if self.ipv4 { 12..20 } else { 8..40 };
        let ports = match self.segment() {
            Some((protocol::TCP | protocol::UDP, segment)) if by_ports => segment.first_chunk(),
            _ => None,
        };
        let words = self.bytes()[addresses].as_chunks::<4>().0.iter();
        let mix = |hash: u64, word: &[u8; 4]| {
            (hash.rotate_left(32) ^ u64::from(u32::from_be_bytes(*word))).wrapping_mul(GOLDEN_RATIO)
        };
        let hash = words.chain(ports).fold(salt.into(), mix);
        (mix(hash, &[0; 4]) >> 32) as u32
    }

    /// Whether a router has nothing to do for this packet but to find its next hop and lower its
    /// TTL: no error to report, no option to process, no martian address.
    #[inline(always)]
    pub fn is_plainly_forwardable(&self) -> bool {
        let plain = if self.ipv4 {
            let header = self.field::<V4_HEADER_LEN>(0);
            header[0] == 0x45 && Sum::of_array(&header).folded() == [0xff; 2]
        } else {
            self.protocol() != protocol::HOP_BY_HOP
        };
        plain && self.ttl() > 1 && is_routable(self.source()) && is_routable(self.destination())
    }

    #[inline(always)]
    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        let mut field = [0; N];
        field.copy_from_slice(&self.bytes.as_ref()[at..at + N]);
        field
    }
}

impl<B: AsRef<[u8]> + AsMut<[u8]>> IpPacket<B> {
    #[inline(always)]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes.as_mut()[..self.len]
    }

    /// Updates the checksum as Linux's `ip_decrease_ttl` does.
    #[inline(always)]
    pub fn decrement_ttl(&mut self) {
        let Some(ttl) = self.ttl().checked_sub(1) else {
            return;
        };
        if self.ipv4 {
            let sum = u32::from(u16::from_ne_bytes(self.field(10))) + u32::from(0x0100_u16.to_be());
            let checksum = (sum + u32::from(sum >= 0xffff)) as u16;
            self.bytes.as_mut()[10..12].copy_from_slice(&checksum.to_ne_bytes());
        }
        self.bytes.as_mut()[if self.ipv4 { 8 } else { 7 }] = ttl;
    }

    #[inline(always)]
    pub fn set_ttl(&mut self, ttl: u8) {
        if self.ipv4 {
            self.replace_v4_word(8, [ttl, self.protocol()]);
        } else {
            self.bytes.as_mut()[7] = ttl;
        }
    }

    /// Carries a congestion mark of the outer header into this packet.
    #[inline(always)]
    pub fn merge_ecn(&mut self, outer: Ecn) {
        // Nearly all packets have one of the codepoints that never change the inner field.
        if matches!(outer, Ecn::NotEct | Ecn::Ect0) {
            return;
        }
        let merged = self.ecn().decapsulated(outer);
        if merged == self.ecn() {
            return;
        }
        let [first, second] = self.field(0);
        if self.ipv4 {
            self.replace_v4_word(0, [first, second & !3 | merged as u8]);
        } else {
            self.bytes.as_mut()[1] = second & !0x30 | (merged as u8) << 4;
        }
    }

    /// Completes a TCP or UDP checksum that the sender left to a NIC which it does not have.
    ///
    /// Such a field holds the pseudo-header sum. If a correct checksum has that value by chance,
    /// it is computed again to the same result; any other wrong checksum stays wrong.
    #[inline(always)]
    pub fn complete_offloaded_checksum(&mut self) {
        let (protocol, segment, field) = match self.segment() {
            Some((protocol::TCP, segment)) => (protocol::TCP, segment, 16),
            Some((protocol::UDP, segment)) => (protocol::UDP, segment, 6),
            _ => return,
        };
        let len = segment.len();
        let pseudo = Sum::pseudo_header(self.source(), self.destination(), protocol, len as u16);
        if segment.get(field..field + 2) == Some(&pseudo.folded()) {
            checksum::complete(&mut self.bytes.as_mut()[self.len - len..self.len], field);
        }
    }

    /// Lowers the MSS that a SYN announces, so that the answers fit `mtu`.
    #[inline(always)]
    pub fn clamp_mss(&mut self, mtu: u16) {
        if self.protocol() != protocol::TCP {
            return;
        }
        let Some((_, segment)) = self.segment() else {
            return;
        };
        let header_len = if self.ipv4 {
            V4_HEADER_LEN
        } else {
            V6_HEADER_LEN
        };
        let limit = mtu.saturating_sub((header_len + tcp::HEADER_LEN) as u16);
        let start = self.len - segment.len();
        tcp::clamp_mss(&mut self.bytes.as_mut()[start..self.len], limit);
    }

    /// Updates the checksum by difference (RFC 1624), so that a corrupt header stays corrupt.
    #[inline(always)]
    fn replace_v4_word(&mut self, at: usize, new: [u8; 2]) {
        let negated = |at| Sum::word(!u16::from_be_bytes(self.field(at)));
        let sum = negated(10) + negated(at) + Sum::word(u16::from_be_bytes(new));
        let bytes = self.bytes.as_mut();
        bytes[at..at + 2].copy_from_slice(&new);
        bytes[10..12].copy_from_slice(&sum.checksum());
    }
}

/// Whether a unicast packet may carry this address from one link to another.
#[inline(always)]
fn is_routable(address: IpAddr) -> bool {
    match address {
        // Linux forwards 240.0.0.0/4, and clusters use it.
        IpAddr::V4(address) => match address.octets()[0] {
            first @ 1..224 => first != 127,
            first => first >= 240 && !address.is_broadcast(),
        },
        // ::/32 holds the unspecified, loopback and IPv4-mapped addresses.
        IpAddr::V6(address) => !matches!(
            address.segments(),
            [0, 0, ..] | [0xfe80..=0xfebf | 0xff00.., ..]
        ),
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, RngExt, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::udp::tests::{V4, V6, packet};

    #[test]
    fn padding_is_trimmed_and_a_short_packet_refused() {
        for (source, destination) in [V4, V6] {
            let mut bytes = packet(source, destination, b"hello");
            let len = bytes.len();
            assert!(IpPacket::parse(&bytes[..len - 1]).is_none());
            bytes.extend([0; 9]);
            assert_eq!(IpPacket::parse(&bytes).unwrap().bytes().len(), len);
        }
    }

    #[test]
    fn a_packet_stays_forwardable_until_its_ttl_is_one() {
        for (source, destination) in [V4, V6] {
            let mut ip = IpPacket::parse(packet(source, destination, b"hello")).unwrap();
            for ttl in (2..=64).rev() {
                assert_eq!(ip.ttl(), ttl);
                assert!(ip.is_plainly_forwardable());
                ip.decrement_ttl();
            }
            assert!(!ip.is_plainly_forwardable());
        }
    }

    #[test]
    fn martians_options_and_corrupt_headers_are_not_forwardable() {
        let forwardable = |bytes: Vec<u8>| IpPacket::parse(bytes).unwrap().is_plainly_forwardable();
        for (martian, good) in [
            ("0.1.2.3:1", V4.0),
            ("127.0.0.1:1", V4.0),
            ("224.0.0.5:1", V4.0),
            ("255.255.255.255:1", V4.0),
            ("[::]:1", V6.0),
            ("[::1]:1", V6.0),
            ("[fe80::1]:1", V6.0),
            ("[ff02::1]:1", V6.0),
        ] {
            assert!(!forwardable(packet(martian, good, b"")), "from {martian}");
            assert!(!forwardable(packet(good, martian, b"")), "to {martian}");
        }
        for (unusual, good) in [("240.0.0.1:1", V4.0), ("[0:1::1]:1", V6.0)] {
            assert!(forwardable(packet(unusual, good, b"")), "from {unusual}");
            assert!(forwardable(packet(good, unusual, b"")), "to {unusual}");
        }
        for ((source, destination), at, value) in [(V4, 0, 0x46), (V4, 5, 0x77), (V6, 6, 0)] {
            let mut bytes = packet(source, destination, b"");
            bytes[at] = value;
            assert!(!forwardable(bytes));
        }
    }

    #[test]
    fn a_congestion_mark_keeps_dscp_and_the_header_checksum() {
        let mut v4 = IpPacket::parse(packet(V4.0, V4.1, b"")).unwrap();
        v4.replace_v4_word(0, [0x45, 0xb8 | 2]);
        v4.merge_ecn(Ecn::Ce);
        assert_eq!(v4.bytes()[1], 0xb8 | 3);
        assert!(v4.is_plainly_forwardable());

        let mut v6 = packet(V6.0, V6.1, b"");
        v6[..2].copy_from_slice(&[0x6b, 0xa5]);
        IpPacket::parse(&mut v6).unwrap().merge_ecn(Ecn::Ce);
        assert_eq!(v6[..2], [0x6b, 0xb5]);
    }

    #[test]
    fn only_an_offloaded_checksum_is_completed() {
        for (source, destination) in [V4, V6] {
            let correct = packet(source, destination, b"hello");
            let ip = IpPacket::parse(&correct).unwrap();
            let field = correct.len() - 7;
            let pseudo = Sum::pseudo_header(ip.source(), ip.destination(), protocol::UDP, 13);
            let after = |checksum: [u8; 2]| {
                let mut bytes = correct.clone();
                bytes[field..field + 2].copy_from_slice(&checksum);
                let mut ip = IpPacket::parse(&mut bytes).unwrap();
                ip.complete_offloaded_checksum();
                [bytes[field], bytes[field + 1]]
            };
            assert_eq!(after(pseudo.folded()), correct[field..field + 2]);
            assert_eq!(after([0x12, 0x34]), [0x12, 0x34]);
        }
    }

    #[test]
    fn a_right_checksum_that_equals_the_pseudo_header_sum_stays() {
        for (source, destination) in [V4, V6] {
            let is_alike = |bytes: &Vec<u8>| {
                let ip = IpPacket::parse(bytes).unwrap();
                let pseudo = Sum::pseudo_header(ip.source(), ip.destination(), protocol::UDP, 10);
                bytes[bytes.len() - 4..][..2] == pseudo.folded()
            };
            let mut all =
                (0..=u16::MAX).map(|data| packet(source, destination, &data.to_be_bytes()));
            let correct = all.find(is_alike).unwrap();
            let mut ip = IpPacket::parse(correct.clone()).unwrap();
            ip.complete_offloaded_checksum();
            assert_eq!(ip.bytes(), correct);
        }
    }

    #[test]
    fn damaged_packets_never_change_beyond_their_end() {
        let mut random = StdRng::seed_from_u64(2);
        let mut parsed = 0;
        for (source, destination) in [V4, V6].into_iter().cycle().take(50_000) {
            let mut bytes = packet(source, destination, &[0; 24][..random.random_range(0..24)]);
            for _ in 0..3 {
                bytes[random.random_range(0..12)] =
                    random.next_u32() as u8 >> random.random_range(0..8);
            }
            let before = bytes.clone();
            let Some(mut ip) = IpPacket::parse(&mut bytes) else {
                continue;
            };
            ip.is_plainly_forwardable();
            ip.flow_hash(true, 0);
            ip.complete_offloaded_checksum();
            ip.clamp_mss(576);
            ip.merge_ecn(Ecn::Ce);
            ip.decrement_ttl();
            crate::Datagram::parse(ip.bytes());
            crate::icmp::unreachable(&ip, &mut [0; crate::icmp::MAX_LEN]);
            let len = ip.bytes().len();
            assert_eq!(bytes[len..], before[len..]);
            parsed += 1;
        }
        assert!(parsed > 10_000);
    }
}
