//! UDP in Ethernet frames. This shares no code with the gateway, whose frames it checks.

use std::net::{IpAddr, SocketAddr};

pub(super) const ETHERTYPE_IPV4: [u8; 2] = [0x08, 0x00];
pub(super) const ETHERTYPE_IPV6: [u8; 2] = [0x86, 0xdd];
const UDP: u8 = 17;
pub const UDP_HEADER: usize = 8;

/// An unfragmented UDP datagram without IP options. Both addresses are of one family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UdpFrame {
    pub destination_mac: [u8; 6],
    pub source_mac: [u8; 6],
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub ttl: u8,
    pub payload: Vec<u8>,
}

impl UdpFrame {
    /// `None` for every other kind of frame. Checksums are left to the receiving kernel.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let ip = frame.get(14..)?;
        let (source, destination, ttl, udp): (IpAddr, IpAddr, _, _) = match array(frame, 12)? {
            ETHERTYPE_IPV4 => {
                let [version, _, _, _, _, _, flags, offset, ttl, protocol] = array(ip, 0)?;
                if (version, flags & 0x3f, offset, protocol) != (0x45, 0, 0, UDP) {
                    return None;
                }
                (
                    array::<4>(ip, 12)?.into(),
                    array::<4>(ip, 16)?.into(),
                    ttl,
                    &ip[20..],
                )
            }
            ETHERTYPE_IPV6 => {
                let [UDP, ttl] = array(ip, 6)? else {
                    return None;
                };
                (
                    array::<16>(ip, 8)?.into(),
                    array::<16>(ip, 24)?.into(),
                    ttl,
                    &ip[40..],
                )
            }
            _ => return None,
        };
        let field = |at| array(udp, at).map(u16::from_be_bytes);
        Some(Self {
            destination_mac: array(frame, 0)?,
            source_mac: array(frame, 6)?,
            source: (source, field(0)?).into(),
            destination: (destination, field(2)?).into(),
            ttl,
            payload: udp.get(UDP_HEADER..field(4)?.into())?.to_vec(),
        })
    }

    /// The frame, with valid checksums.
    pub fn to_bytes(&self) -> Vec<u8> {
        let addresses = [self.source, self.destination]
            .map(|end| octets(end.ip()))
            .concat();
        let length = (UDP_HEADER + self.payload.len()) as u16;
        let fields = [self.source.port(), self.destination.port(), length, 0];
        let mut udp = [fields.map(u16::to_be_bytes).as_flattened(), &self.payload].concat();
        // Both families' pseudo-headers add up to this.
        let summed = [&addresses[..], &[0, UDP], &length.to_be_bytes(), &udp].concat();
        let sum = match checksum(&summed) {
            [0, 0] => [0xff, 0xff],
            sum => sum,
        };
        udp[6..8].copy_from_slice(&sum);

        let (ethertype, ip) = if self.source.is_ipv4() {
            let [high, low] = (20 + length).to_be_bytes();
            let fixed = [0x45, 0, high, low, 0, 0, 0, 0, self.ttl, UDP, 0, 0];
            let mut header = [&fixed[..], &addresses].concat();
            let sum = checksum(&header);
            header[10..12].copy_from_slice(&sum);
            (ETHERTYPE_IPV4, header)
        } else {
            let [high, low] = length.to_be_bytes();
            let fixed = [0x60, 0, 0, 0, high, low, UDP, self.ttl];
            (ETHERTYPE_IPV6, [&fixed[..], &addresses].concat())
        };
        [
            &self.destination_mac[..],
            &self.source_mac,
            &ethertype,
            &ip,
            &udp,
        ]
        .concat()
    }
}

pub fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub(super) fn checksum(bytes: &[u8]) -> [u8; 2] {
    (!sum(bytes)).to_be_bytes()
}

/// The sum of RFC 1071, before the complement.
pub fn sum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u32::from_be_bytes([0, 0, pair[0], *pair.get(1).unwrap_or(&0)]);
    let mut sum: u32 = bytes.chunks(2).map(word).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}
