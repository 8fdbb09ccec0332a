//! Builds the only ICMP error that a WireGuard device sends itself: no peer for a destination.

use std::net::IpAddr;

use crate::IpPacket;
use crate::checksum::Sum;
use crate::ip::{V6_HEADER_LEN, protocol};
use crate::udp::write_ip_header;

/// The longest error: IPv6's minimum MTU (RFC 4443).
pub const MAX_LEN: usize = 1280;
/// RFC 1812, section 4.3.2.3.
const MAX_V4_LEN: usize = 576;
const HEADER_LEN: usize = 8;
/// Linux decrements the TTL when it forwards the error, which leaves its default of 64.
const TTL: u8 = 65;
/// An error has this precedence, and the packet's own type of service (RFC 1812, section 4.3.2.5).
const IPTOS_PREC_INTERNETCONTROL: u8 = 0xc0;
const IPTOS_TOS_MASK: u8 = 0x1e;

/// Builds a host-unreachable error for `packet`, unless the packet must not be answered.
///
/// The error comes from the packet's destination: Linux would refuse one of its own addresses as
/// the source of a packet that arrives on the tunnel's device.
pub fn unreachable<'a>(
    packet: &IpPacket<impl AsRef<[u8]>>,
    buffer: &'a mut [u8; MAX_LEN],
) -> Option<&'a [u8]> {
    if !may_answer(packet) {
        return None;
    }
    let (protocol, type_and_code, limit) = if packet.is_ipv4() {
        (protocol::ICMP, [3, 1], MAX_V4_LEN)
    } else {
        (protocol::ICMP_V6, [1, 3], MAX_LEN)
    };
    let (source, destination) = (packet.destination(), packet.source());
    buffer.fill(0);
    let ip_len = write_ip_header(buffer, source, destination, protocol, TTL)?;
    let quoted = packet.bytes().len().min(limit - ip_len - HEADER_LEN);
    let error = &mut buffer[..ip_len + HEADER_LEN + quoted];

    let (ip, icmp) = error.split_at_mut(ip_len);
    icmp[..2].copy_from_slice(&type_and_code);
    icmp[HEADER_LEN..].copy_from_slice(&packet.bytes()[..quoted]);
    let mut sum = Sum::of(icmp);
    if packet.is_ipv4() {
        ip[1] = IPTOS_PREC_INTERNETCONTROL | packet.bytes()[1] & IPTOS_TOS_MASK;
        ip[2..4].copy_from_slice(&((ip_len + icmp.len()) as u16).to_be_bytes());
        let checksum = Sum::of(ip).checksum();
        ip[10..12].copy_from_slice(&checksum);
    } else {
        ip[4..6].copy_from_slice(&(icmp.len() as u16).to_be_bytes());
        sum = sum + Sum::pseudo_header(source, destination, protocol, icmp.len() as u16);
    }
    icmp[2..4].copy_from_slice(&sum.checksum());
    Some(error)
}

/// No error is sent about an ICMP error, a non-first IPv4 fragment, or a non-unicast packet.
fn may_answer(packet: &IpPacket<impl AsRef<[u8]>>) -> bool {
    let is_unicast = |address: IpAddr| {
        let broadcast = matches!(address, IpAddr::V4(address) if address.is_broadcast());
        !(broadcast || address.is_multicast() || address.is_unspecified())
    };
    let answerable = match (packet.is_ipv4(), payload(packet)) {
        (true, Some((protocol::ICMP, icmp))) => matches!(icmp.first(), Some(0 | 8 | 13..=18)),
        (false, Some((protocol::ICMP_V6, icmp))) => matches!(icmp.first(), Some(128..)),
        (is_ipv4, payload) => payload.is_some() || !is_ipv4,
    };
    answerable && is_unicast(packet.source()) && is_unicast(packet.destination())
}

/// The upper-layer protocol and its bytes, after any extension headers. `None` for a non-first
/// fragment.
fn payload(packet: &IpPacket<impl AsRef<[u8]>>) -> Option<(u8, &[u8])> {
    let (mut protocol, bytes) = (packet.protocol(), packet.bytes());
    let word = |bytes: &[u8], at: usize| Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    if packet.is_ipv4() {
        let rest = bytes.get(usize::from(bytes[0] & 0x0f) * 4..)?;
        return (word(bytes, 6)? & 0x1fff == 0).then_some((protocol, rest));
    }
    let mut rest = bytes.get(V6_HEADER_LEN..)?;
    loop {
        let units = || rest.get(1).map(|&len| usize::from(len));
        let len = match protocol {
            protocol::HOP_BY_HOP | protocol::ROUTING | protocol::OPTIONS => (units()? + 1) * 8,
            protocol::AUTHENTICATION => (units()? + 2) * 4,
            protocol::FRAGMENT if word(rest, 2)? >> 3 == 0 => 8,
            protocol::FRAGMENT => return None,
            _ => return Some((protocol, rest)),
        };
        (protocol, rest) = (rest[0], rest.get(len..).unwrap_or_default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::udp::tests::{V4, V6, packet};

    fn answer(packet: &[u8]) -> Option<Vec<u8>> {
        unreachable(&IpPacket::parse(packet).unwrap(), &mut [0; MAX_LEN]).map(<[u8]>::to_vec)
    }

    #[test]
    fn the_error_goes_back_to_the_sender_and_quotes_its_packet() {
        for ((source, destination), kind, len) in [(V4, [3, 1], 576), (V6, [1, 3], 1280)] {
            let original = IpPacket::parse(packet(source, destination, &[7; 1400])).unwrap();
            let error = IpPacket::parse(answer(original.bytes()).unwrap()).unwrap();
            assert_eq!(error.bytes().len(), len);
            assert_eq!(error.destination(), original.source());
            assert!(error.is_plainly_forwardable());

            let (protocol, icmp) = error.segment().unwrap();
            assert_eq!(icmp[..2], kind);
            assert!(original.bytes().starts_with(&icmp[HEADER_LEN..]));
            let mut sum = Sum::of(icmp);
            if !error.is_ipv4() {
                sum = sum + Sum::pseudo_header(error.source(), error.destination(), protocol, 1240);
            }
            assert_eq!(sum.checksum(), [0, 0]);
        }
    }

    #[test]
    fn what_counts_is_the_protocol_behind_fragment_and_extension_headers() {
        let v4 = |protocol, fragment: [u8; 2]| {
            let mut bytes = packet(V4.0, V4.1, b"");
            bytes[6..8].copy_from_slice(&fragment);
            (bytes[9], bytes[20]) = (protocol, 3);
            answer(&bytes).is_some()
        };
        let cases = [(17, [0x20, 0]), (58, [0, 0]), (17, [0, 1]), (1, [0x20, 0])];
        assert_eq!(cases.map(|(it, at)| v4(it, at)), [true, true, false, false]);

        let v6 = |first, header: [u8; 4]| {
            let mut bytes = packet(V6.0, V6.1, &[1]);
            bytes[6] = first;
            bytes[40..44].copy_from_slice(&header);
            answer(&bytes).is_some()
        };
        let cases = [
            (1, [3, 0, 0, 0]),
            (44, [58, 0, 0, 8]),
            (44, [58, 0, 0, 1]),
            (43, [58, 0, 0, 0]),
        ];
        assert_eq!(
            cases.map(|(it, rest)| v6(it, rest)),
            [true, true, false, false]
        );
    }

    #[test]
    fn errors_and_multicast_get_no_answer() {
        for (source, destination) in [V4, V6] {
            let error = answer(&packet(source, destination, b"")).unwrap();
            assert_eq!(answer(&error), None);
        }
        assert_eq!(answer(&packet(V4.0, "224.0.0.5:1", b"")), None);
        assert_eq!(answer(&packet(V6.0, "[ff02::2]:1", b"")), None);
    }
}
