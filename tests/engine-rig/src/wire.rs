//! Builds and checks packets with none of the product's code.

use std::net::{IpAddr, SocketAddr};

const UDP: u8 = 17;
const UDP_LEN: usize = 8;
const MAX_HEADERS_LEN: usize = 40 + UDP_LEN;
pub const ETHERNET_LEN: usize = 14;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Family; 2] = [Family::V4, Family::V6];

    pub fn of(address: IpAddr) -> Family {
        Family::BOTH[usize::from(address.is_ipv6())]
    }

    pub fn header_len(self) -> usize {
        [20, 40][self as usize]
    }
}

/// An IP packet with UDP in it.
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

    /// The counter of the data message in the payload.
    pub fn counter(&self) -> u64 {
        u64::from_le_bytes(self.payload[8..16].try_into().unwrap())
    }

    pub fn family(&self) -> Family {
        Family::of(self.to.ip())
    }

    /// The packet after that many routers.
    pub fn after_hops(&self, hops: u8) -> Packet {
        let ttl = self.ttl - hops;
        Packet {
            ttl,
            ..self.clone()
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.bytes_after(&[])
    }

    pub fn bytes_after(&self, link_header: &[u8]) -> Vec<u8> {
        let headers = &self.headers(0)[..self.family().header_len() + UDP_LEN];
        [link_header, headers, &self.payload].concat()
    }

    /// As a sender behind veth leaves it: the checksum field holds the pseudo-header's sum.
    pub fn bytes_with_unfinished_checksum(&self) -> Vec<u8> {
        let (mut bytes, udp) = (self.bytes(), self.family().header_len());
        let partial = self.pseudo_header_sum(&bytes[..udp]);
        put(&mut bytes, udp + 6, partial);
        bytes
    }

    /// Panics unless every length and checksum is right, and nothing follows the packet.
    #[track_caller]
    pub fn parse(ip: &[u8]) -> Packet {
        let word = |at: usize| u16::from_be_bytes([ip[at], ip[at + 1]]);
        let v4 = |at: usize| IpAddr::from(*ip[at..].first_chunk::<4>().unwrap());
        let v6 = |at: usize| IpAddr::from(*ip[at..].first_chunk::<16>().unwrap());
        let (udp, tos, ttl, from, to) = match ip[0] >> 4 {
            4 => (20, ip[1], ip[8], v4(12), v4(16)),
            _ => (40, (word(0) >> 4) as u8, ip[7], v6(8), v6(24)),
        };
        let (headers, payload) = ip.split_at(udp + UDP_LEN);
        let packet = Packet {
            from: SocketAddr::new(from, word(udp)),
            to: SocketAddr::new(to, word(udp + 2)),
            tos,
            ttl,
            payload: payload.to_vec(),
        };
        assert!(
            packet.headers(word(4)).starts_with(headers),
            "integrity: a length or checksum is wrong in {ip:02x?}"
        );
        packet
    }

    fn udp_len(&self) -> u16 {
        (UDP_LEN + self.payload.len()) as u16
    }

    fn pseudo_header_sum(&self, ip_header: &[u8]) -> u16 {
        let addresses = &ip_header[[12, 8][self.family() as usize]..];
        sum(addresses, u64::from(self.udp_len()) + u64::from(UDP))
    }

    /// The IP and UDP headers, padded with zeros. Only IPv4 has an `id`.
    fn headers(&self, id: u16) -> [u8; MAX_HEADERS_LEN] {
        let mut headers = [0; MAX_HEADERS_LEN];
        let (ip, udp) = headers.split_at_mut(self.family().header_len());
        let (tos, ttl) = (self.tos, self.ttl);
        match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                (ip[0], ip[1], ip[8], ip[9]) = (0x45, tos, ttl, UDP);
                put(ip, 2, 20 + self.udp_len());
                put(ip, 4, id);
                ip[12..16].copy_from_slice(&from.octets());
                ip[16..20].copy_from_slice(&to.octets());
                put(ip, 10, !sum(ip, 0));
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                (ip[0], ip[1], ip[6], ip[7]) = (0x60 | tos >> 4, tos << 4, UDP, ttl);
                put(ip, 4, self.udp_len());
                ip[8..24].copy_from_slice(&from.octets());
                ip[24..40].copy_from_slice(&to.octets());
            }
            _ => panic!("two families in {self:?}"),
        }
        put(udp, 0, self.from.port());
        put(udp, 2, self.to.port());
        put(udp, 4, self.udp_len());
        let header_sum = sum(&udp[..UDP_LEN], self.pseudo_header_sum(ip).into());
        let checksum = match !sum(&self.payload, header_sum.into()) {
            0 => 0xffff,
            checksum => checksum,
        };
        put(udp, 6, checksum);
        headers
    }
}

pub fn is_udp(ip: &[u8]) -> bool {
    ip[if ip[0] >> 4 == 4 { 9 } else { 6 }] == UDP
}

pub fn ethernet(from: [u8; 6], to: [u8; 6], family: Family) -> [u8; ETHERNET_LEN] {
    let ether_type = [[0x08, 0x00], [0x86, 0xdd]][family as usize];
    [&to[..], &from, &ether_type].concat().try_into().unwrap()
}

fn put(bytes: &mut [u8], at: usize, word: u16) {
    [bytes[at], bytes[at + 1]] = word.to_be_bytes();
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
