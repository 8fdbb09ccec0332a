//! UDP packets to bytes and back, with none of the product's code, so that they can check it.

use std::net::{IpAddr, SocketAddr};

const UDP: u8 = 17;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Family; 2] = [Family::V4, Family::V6];

    pub fn header_len(self) -> usize {
        [20, 40][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub tos: u8,
    pub ttl: u8,
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn new(from: SocketAddr, to: SocketAddr, payload: Vec<u8>) -> Packet {
        Packet {
            from,
            to,
            tos: 0,
            ttl: 64,
            payload,
        }
    }
}

/// The IP packet follows `lead` zeros.
pub fn write(packet: &Packet, lead: usize) -> Vec<u8> {
    let family = Family::BOTH[usize::from(packet.to.is_ipv6())];
    let (udp, udp_len) = (family.header_len(), packet.payload.len() + 8);
    let mut bytes = vec![0; lead + udp + udp_len];
    let (ip, tos, ttl) = (&mut bytes[lead..], packet.tos, packet.ttl);
    match (packet.from.ip(), packet.to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            (ip[0], ip[1], ip[8], ip[9]) = (0x45, tos, ttl, UDP);
            put(ip, 2, (udp + udp_len) as u16);
            ip[12..16].copy_from_slice(&from.octets());
            ip[16..20].copy_from_slice(&to.octets());
            put(ip, 10, !sum(&ip[..udp], 0));
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            (ip[0], ip[1], ip[6], ip[7]) = (0x60 | tos >> 4, tos << 4, UDP, ttl);
            put(ip, 4, udp_len as u16);
            ip[8..24].copy_from_slice(&from.octets());
            ip[24..40].copy_from_slice(&to.octets());
        }
        _ => panic!("two families in {packet:?}"),
    }
    put(ip, udp, packet.from.port());
    put(ip, udp + 2, packet.to.port());
    put(ip, udp + 4, udp_len as u16);
    ip[udp + 8..].copy_from_slice(&packet.payload);
    let checksum = match !udp_sum(ip, udp) {
        0 => 0xffff,
        checksum => checksum,
    };
    put(ip, udp + 6, checksum);
    bytes
}

/// Panics unless it is UDP, and every length and checksum is right.
pub fn read(ip: &[u8]) -> Packet {
    let word = |at: usize| u16::from_be_bytes([ip[at], ip[at + 1]]);
    let v4 = |at: usize| IpAddr::from(*ip[at..].first_chunk::<4>().unwrap());
    let v6 = |at: usize| IpAddr::from(*ip[at..].first_chunk::<16>().unwrap());
    let (udp, len, tos, ttl, from, to) = match ip[0] >> 4 {
        4 => (20, word(2), ip[1], ip[8], v4(12), v4(16)),
        _ => (40, word(4) + 40, (word(0) >> 4) as u8, ip[7], v6(8), v6(24)),
    };
    assert!(
        is_udp(ip)
            && usize::from(len) == ip.len()
            && usize::from(word(udp + 4)) == ip.len() - udp
            && (from.is_ipv6() || sum(&ip[..udp], 0) == 0xffff)
            && udp_sum(ip, udp) == 0xffff,
        "integrity: a length or checksum is wrong in {ip:02x?}"
    );
    Packet {
        from: SocketAddr::new(from, word(udp)),
        to: SocketAddr::new(to, word(udp + 2)),
        tos,
        ttl,
        payload: ip[udp + 8..].to_vec(),
    }
}

pub fn is_udp(ip: &[u8]) -> bool {
    ip[if ip[0] >> 4 == 4 { 9 } else { 6 }] == UDP
}

fn put(bytes: &mut [u8], at: usize, word: u16) {
    [bytes[at], bytes[at + 1]] = word.to_be_bytes();
}

/// The sum includes the pseudo-header, whose addresses lie just before the UDP header.
fn udp_sum(ip: &[u8], udp: usize) -> u16 {
    let addresses = if udp == 20 { 12 } else { 8 };
    sum(&ip[addresses..], (ip.len() - udp) as u64 + u64::from(UDP))
}

/// The one's-complement sum of RFC 1071, of bytes that are not all zero.
fn sum(mut bytes: &[u8], mut total: u64) -> u16 {
    while let [a, b, c, d, ref rest @ ..] = *bytes {
        total += u64::from(u32::from_be_bytes([a, b, c, d]));
        bytes = rest;
    }
    for (index, &byte) in bytes.iter().enumerate() {
        total += u64::from(byte) << (24 - 8 * index);
    }
    ((total - 1) % 0xffff + 1) as u16
}
