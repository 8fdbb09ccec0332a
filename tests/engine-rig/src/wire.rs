//! Builds and checks packets with none of the product's code.

use std::net::{IpAddr, SocketAddr};

pub const UDP: u8 = 17;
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
        self.with_id([0; 2])
    }

    /// As a sender behind veth leaves it: the checksum field holds the pseudo-header's sum.
    pub fn bytes_with_unfinished_checksum(&self) -> Vec<u8> {
        let (mut bytes, field) = (self.bytes(), self.family().header_len() + 6);
        bytes[field..field + 2].copy_from_slice(&sum(&self.pseudo_header()).to_be_bytes());
        bytes
    }

    /// Panics unless every length and checksum is right, and nothing follows the packet.
    #[track_caller]
    pub fn parse(bytes: &[u8]) -> Packet {
        let word = |at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let (family, tos, ttl, addresses) = match bytes[0] >> 4 {
            4 => (Family::V4, bytes[1], bytes[8], &bytes[12..20]),
            _ => (Family::V6, (word(0) >> 4) as u8, bytes[7], &bytes[8..40]),
        };
        let (from, to) = addresses.split_at(addresses.len() / 2);
        let udp = family.header_len();
        let packet = Packet {
            from: SocketAddr::new(address(from), word(udp)),
            to: SocketAddr::new(address(to), word(udp + 2)),
            tos,
            ttl,
            payload: bytes[udp + 8..].to_vec(),
        };
        assert_eq!(bytes, packet.with_id([bytes[4], bytes[5]]));
        packet
    }

    fn udp_len(&self) -> u16 {
        self.payload.len() as u16 + 8
    }

    fn addresses(&self) -> Vec<u8> {
        [octets(self.from.ip()), octets(self.to.ip())].concat()
    }

    fn pseudo_header(&self) -> Vec<u8> {
        let len = self.udp_len().to_be_bytes();
        [&self.addresses()[..], &[0, UDP], &len].concat()
    }

    fn with_id(&self, id: [u8; 2]) -> Vec<u8> {
        let fields = [self.from.port(), self.to.port(), self.udp_len(), 0];
        let mut udp = fields.map(u16::to_be_bytes).concat();
        udp.extend(&self.payload);
        let checksum = match !sum(&[&self.pseudo_header()[..], &udp].concat()) {
            0 => 0xffff,
            checksum => checksum,
        };
        udp[6..8].copy_from_slice(&checksum.to_be_bytes());

        let (tos, ttl) = (self.tos, self.ttl);
        let mut ip = if self.family() == Family::V4 {
            let [high, low] = (self.udp_len() + 20).to_be_bytes();
            vec![0x45, tos, high, low, id[0], id[1], 0, 0, ttl, UDP, 0, 0]
        } else {
            let [high, low] = self.udp_len().to_be_bytes();
            vec![0x60 | tos >> 4, tos << 4, 0, 0, high, low, UDP, ttl]
        };
        ip.extend(self.addresses());
        if self.family() == Family::V4 {
            let checksum = !sum(&ip);
            ip[10..12].copy_from_slice(&checksum.to_be_bytes());
        }
        [ip, udp].concat()
    }
}

pub fn ethernet(from: [u8; 6], to: [u8; 6], family: Family) -> [u8; ETHERNET_LEN] {
    let ether_type = [[0x08, 0x00], [0x86, 0xdd]][family as usize];
    [&to[..], &from, &ether_type].concat().try_into().unwrap()
}

/// The one's-complement sum of RFC 1071.
pub fn sum(bytes: &[u8]) -> u16 {
    bytes.chunks(2).fold(0, |sum: u16, pair| {
        let word = u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]);
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn address(octets: &[u8]) -> IpAddr {
    match <[u8; 4]>::try_from(octets) {
        Ok(v4) => v4.into(),
        Err(_) => <[u8; 16]>::try_from(octets).unwrap().into(),
    }
}
