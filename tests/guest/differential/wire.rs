//! Writes and reads packets. This shares no code with the gateway, and refuses nothing.

use std::net::{IpAddr, SocketAddr};

use tightwire_tests::network::Family;
use tightwire_tests::traffic::{array, octets, sum};

use super::addresses::{Mac, family_of};

pub const ETHERNET_LEN: usize = 14;
pub const UDP_LEN: usize = 8;

pub const HOP_BY_HOP: u8 = 0;
pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ROUTING: u8 = 43;
pub const FRAGMENT: u8 = 44;
pub const ICMP_V6: u8 = 58;
pub const DESTINATION_OPTIONS: u8 = 60;

pub fn ethertype(family: Family) -> u16 {
    match family {
        Family::V4 => 0x0800,
        Family::V6 => 0x86dd,
    }
}

pub fn icmp_of(family: Family) -> u8 {
    match family {
        Family::V4 => ICMP,
        Family::V6 => ICMP_V6,
    }
}

pub fn frame(to: Mac, from: Mac, ethertype: u16, payload: &[u8]) -> Vec<u8> {
    [&to[..], &from, &ethertype.to_be_bytes(), payload].concat()
}

/// An IP header of either family.
#[derive(Clone, Debug)]
pub struct Header {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub ttl: u8,
    pub tos: u8,
    /// The IPv4 ID, or the IPv6 flow label.
    pub id: u16,
    pub dont_fragment: bool,
    pub fragment: Option<Fragment>,
    /// IPv4 options, or one extension header whose first byte holds its own type.
    pub options: &'static [u8],
}

#[derive(Clone, Copy, Debug)]
pub struct Fragment {
    /// The offset in bytes.
    pub offset: u16,
    pub more: bool,
}

impl Header {
    pub fn new(source: IpAddr, destination: IpAddr, protocol: u8) -> Self {
        Self {
            source,
            destination,
            protocol,
            ttl: 64,
            tos: 0,
            id: 0,
            dont_fragment: false,
            fragment: None,
            options: &[],
        }
    }

    pub fn family(&self) -> Family {
        family_of(self.source)
    }

    pub fn len(&self) -> usize {
        self.options.len()
            + match (self.family(), self.fragment) {
                (Family::V4, _) => 20,
                (Family::V6, None) => 40,
                (Family::V6, Some(_)) => 48,
            }
    }

    pub fn packet(&self, payload: &[u8]) -> Vec<u8> {
        let addresses = [octets(self.source), octets(self.destination)].concat();
        let length = (self.len() + payload.len()) as u16;
        if self.family() == Family::V4 {
            let fragment = self.fragment.map_or(0, |fragment| {
                u16::from(fragment.more) << 13 | (fragment.offset / 8)
            });
            let fixed = [
                u16::from_be_bytes([0x40 | (self.len() / 4) as u8, self.tos]),
                length,
                self.id,
                u16::from(self.dont_fragment) << 14 | fragment,
                u16::from_be_bytes([self.ttl, self.protocol]),
                0,
            ];
            let mut packet = [&words(&fixed), &addresses, self.options, payload].concat();
            set_header_checksum(&mut packet);
            return packet;
        }
        let (mut next, mut extensions) = (self.protocol, Vec::new());
        if let Some(Fragment { offset, more }) = self.fragment {
            extensions = words(&[u16::from(next) << 8, offset | u16::from(more), 0, self.id]);
            next = FRAGMENT;
        }
        if let [kind, rest @ ..] = self.options {
            extensions = [&[next], rest, &extensions].concat();
            next = *kind;
        }
        let fixed = [
            0x6000 | u16::from(self.tos) << 4,
            self.id,
            length - 40,
            u16::from_be_bytes([next, self.ttl]),
        ];
        [&words(&fixed), &addresses, &extensions, payload].concat()
    }

    /// Packets that each carry up to `step` bytes, a multiple of 8.
    pub fn fragments(&self, payload: &[u8], step: usize) -> Vec<Vec<u8>> {
        let fragment_at = |(place, bytes): (usize, &[u8])| {
            let fragment = Some(Fragment {
                offset: (place * step) as u16,
                more: (place + 1) * step < payload.len(),
            });
            Self { fragment, ..*self }.packet(bytes)
        };
        payload.chunks(step).enumerate().map(fragment_at).collect()
    }

    pub fn udp(&self, from: u16, to: u16, payload: &[u8]) -> Vec<u8> {
        let header = words(&[from, to, (UDP_LEN + payload.len()) as u16, 0]);
        let mut segment = [&header, payload].concat();
        self.set_checksum(&mut segment);
        segment
    }

    /// The offset of the checksum in the transport header.
    pub fn checksum_field(&self) -> Option<usize> {
        match self.protocol {
            ICMP | ICMP_V6 => Some(2),
            UDP => Some(6),
            TCP => Some(16),
            _ => None,
        }
    }

    pub fn set_checksum(&self, segment: &mut [u8]) {
        if let Some(at) = self.checksum_field().filter(|at| at + 2 <= segment.len()) {
            set_word(segment, at, 0);
            match self.checksum(segment) {
                0 if self.protocol == UDP => set_word(segment, at, 0xffff),
                checksum => set_word(segment, at, checksum),
            }
        }
    }

    /// Zero for a segment that holds the right checksum.
    pub fn checksum(&self, segment: &[u8]) -> u16 {
        let start = match self.protocol {
            ICMP => 0,
            _ => self.pseudo_header_sum(segment.len()),
        };
        !sum(&[&start.to_be_bytes(), segment].concat())
    }

    pub fn pseudo_header_sum(&self, length: usize) -> u16 {
        let rest = words(&[self.protocol.into(), length as u16]);
        sum(&[octets(self.source), octets(self.destination), rest].concat())
    }
}

/// A parsed packet. Of the IPv6 extension headers, only a leading fragment header is parsed.
pub struct Parsed<'a> {
    /// The header, without its options.
    pub header: Header,
    pub header_len: usize,
    /// The total length that the header states.
    pub len: usize,
    pub payload: &'a [u8],
}

pub fn parse(packet: &[u8]) -> Option<Parsed<'_>> {
    let (mut header, mut header_len, len);
    match packet.first()? >> 4 {
        4 => {
            let (source, destination) = (array::<4>(packet, 12)?, array::<4>(packet, 16)?);
            header = Header::new(source.into(), destination.into(), packet[9]);
            (header.tos, header.ttl, header.id) = (packet[1], packet[8], word(packet, 4));
            let flags = word(packet, 6);
            header.dont_fragment = flags & 0x4000 != 0;
            header.fragment = (flags & 0x3fff != 0).then_some(Fragment {
                offset: flags << 3,
                more: flags & 0x2000 != 0,
            });
            (header_len, len) = (usize::from(packet[0] & 15) * 4, word(packet, 2).into());
        }
        6 => {
            let (source, destination) = (array::<16>(packet, 8)?, array::<16>(packet, 24)?);
            header = Header::new(source.into(), destination.into(), packet[6]);
            (header.tos, header.ttl) = ((word(packet, 0) >> 4) as u8, packet[7]);
            header.id = word(packet, 2);
            (header_len, len) = (40, 40 + usize::from(word(packet, 4)));
            if header.protocol == FRAGMENT && packet.len() >= 48 {
                (header.protocol, header_len) = (packet[40], 48);
                header.fragment = Some(Fragment {
                    offset: word(packet, 42) & !7,
                    more: packet[43] & 1 != 0,
                });
            }
        }
        _ => return None,
    }
    let payload = packet.get(header_len..len.min(packet.len()));
    Some(Parsed {
        header,
        header_len,
        len,
        payload: payload.unwrap_or_default(),
    })
}

impl Parsed<'_> {
    /// The header with the last protocol, and what follows the extension headers.
    pub fn transport(&self) -> Option<(Header, &[u8])> {
        let (mut header, mut rest) = (self.header.clone(), self.payload);
        let extensions = [HOP_BY_HOP, ROUTING, FRAGMENT, DESTINATION_OPTIONS];
        while header.source.is_ipv6() && extensions.contains(&header.protocol) {
            let [next, length] = array(rest, 0)?;
            (header.protocol, rest) = (next, rest.get(8 + 8 * usize::from(length)..)?);
        }
        Some((header, rest))
    }

    /// The source and the destination, with the ports of TCP or UDP.
    pub fn ends(&self) -> Option<[SocketAddr; 2]> {
        let (header, payload) = self.transport()?;
        let ports = payload.get(..4)?;
        let has_ports =
            matches!(header.protocol, TCP | UDP) && header.fragment.is_none_or(|it| it.offset == 0);
        let ends = [(header.source, 0), (header.destination, 2)];
        has_ports.then(|| ends.map(|(address, at)| (address, word(ports, at)).into()))
    }
}

/// Changes an IP header. An IPv4 checksum stays as right or wrong as it was.
pub fn edit_header(packet: &mut [u8], edit: impl FnOnce(&mut [u8])) {
    let was_right = packet[0] >> 4 == 4 && sum(ipv4_header(packet)) == 0xffff;
    edit(packet);
    if was_right {
        set_header_checksum(packet);
    }
}

pub fn change_length(packet: &mut [u8], change: impl FnOnce(u16) -> u16) {
    let at = if packet[0] >> 4 == 4 { 2 } else { 4 };
    edit_header(packet, |header| {
        set_word(header, at, change(word(header, at)))
    });
}

fn set_header_checksum(packet: &mut [u8]) {
    set_word(packet, 10, 0);
    set_word(packet, 10, !sum(ipv4_header(packet)));
}

fn ipv4_header(packet: &[u8]) -> &[u8] {
    &packet[..packet.len().min(usize::from(packet[0] & 15) * 4)]
}

pub fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

pub fn set_word(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

pub fn words(values: &[u16]) -> Vec<u8> {
    values.iter().flat_map(|word| word.to_be_bytes()).collect()
}
