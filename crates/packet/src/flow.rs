//! Reads a packet's flow, and translates its addresses and ports.

use std::net::{IpAddr, SocketAddr};

use crate::checksum::Sum;
use crate::ip::{V4_HEADER_LEN, V6_HEADER_LEN, protocol};
use crate::tcp::{self, Segment};
use crate::{IpPacket, Transport, Tuple, udp};

pub(crate) const V4_ADDRESSES: usize = 12;
pub(crate) const V6_ADDRESSES: usize = 8;
const V4_CHECKSUM: usize = 10;
const V6_FRAGMENT_HEADER_LEN: usize = 8;
const PROTOCOL_SHIFT: u32 = 32;
const IS_IPV6: u64 = 1 << 40;

/// A [`Tuple`] as words that hold a packet's own bytes, so that it is quick to read, hash and write.
#[derive(Clone, Copy, Debug, Eq)]
pub struct FlowKey {
    /// The source and then the destination. IPv4 fills one word, and the others are zero.
    pub addresses: [u64; 4],
    /// Both ports in the low half, and above them the protocol and the family. It is never zero.
    pub ports: u64,
}

impl FlowKey {
    #[inline(always)]
    pub(crate) fn new(addresses: &[u8], ports: [u8; 4], transport: Transport) -> Self {
        let (words, _) = addresses.as_chunks();
        let word = |index: usize| words.get(index).map_or(0, |&it| u64::from_ne_bytes(it));
        let family = if words.len() == 1 { 0 } else { IS_IPV6 };
        Self {
            addresses: [word(0), word(1), word(2), word(3)],
            ports: u64::from(u32::from_ne_bytes(ports))
                | (transport as u64) << PROTOCOL_SHIFT
                | family,
        }
    }

    #[inline(always)]
    pub fn is_ipv4(&self) -> bool {
        self.ports & IS_IPV6 == 0
    }

    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        (self.ports >> PROTOCOL_SHIFT) as u8 == protocol::TCP
    }

    /// The key of an answer.
    #[inline(always)]
    #[must_use]
    pub fn inverse(&self) -> Self {
        let [a, b, c, d] = self.addresses;
        Self {
            addresses: match self.is_ipv4() {
                true => [a.rotate_left(32), 0, 0, 0],
                false => [c, d, a, b],
            },
            ports: self.with_ports((self.ports as u32).rotate_left(16)),
        }
    }

    /// The word [`Self::ports`] for other ports of the same protocol and family.
    #[inline(always)]
    pub fn with_ports(&self, ports: u32) -> u64 {
        self.ports & !u64::from(u32::MAX) | u64::from(ports)
    }

    #[inline(always)]
    pub fn source(&self) -> SocketAddr {
        self.inverse().destination()
    }

    #[inline(always)]
    pub fn destination(&self) -> SocketAddr {
        let [first, _, high, low] = self.addresses.map(u64::to_ne_bytes);
        let address = match (self.is_ipv4(), first) {
            (true, [.., a, b, c, d]) => IpAddr::from([a, b, c, d]),
            (false, _) => {
                let [high, low] = [high, low].map(|it| u128::from(u64::from_be_bytes(it)));
                IpAddr::from((high << 64 | low).to_be_bytes())
            }
        };
        let [.., a, b] = (self.ports as u32).to_ne_bytes();
        SocketAddr::new(address, u16::from_be_bytes([a, b]))
    }

    #[inline(always)]
    fn address_sum(&self) -> Sum {
        let [a, b, c, d] = self.addresses.map(|it| Sum::of_array(&it.to_ne_bytes()));
        a + b + c + d
    }
}

/// The derived form compares through memory, and stalls on words that have just been stored.
impl PartialEq for FlowKey {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let ([a, b, c, d], [e, f, g, h]) = (self.addresses, other.addresses);
        (a ^ e) | (b ^ f) | (c ^ g) | (d ^ h) | (self.ports ^ other.ports) == 0
    }
}

impl From<Tuple> for FlowKey {
    fn from(tuple: Tuple) -> Self {
        let ends = [tuple.source, tuple.destination];
        let ports = ends.map(|it| it.port().to_be_bytes());
        let ports = [ports[0][0], ports[0][1], ports[1][0], ports[1][1]];
        let as_ipv6 = |address| match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        match ends.map(|it| it.ip()) {
            [IpAddr::V4(from), IpAddr::V4(to)] => {
                let addresses = [from.octets(), to.octets()];
                Self::new(addresses.as_flattened(), ports, tuple.transport)
            }
            others => Self::new(others.map(as_ipv6).as_flattened(), ports, tuple.transport),
        }
    }
}

impl From<FlowKey> for Tuple {
    fn from(key: FlowKey) -> Self {
        Self {
            transport: match key.is_tcp() {
                true => Transport::Tcp,
                false => Transport::Udp,
            },
            source: key.source(),
            destination: key.destination(),
        }
    }
}

/// What a packet's headers say of its flow.
#[derive(Clone, Copy)]
pub struct FlowHeaders {
    pub key: FlowKey,
    /// `None` for UDP.
    pub segment: Option<Segment>,
}

impl<B: AsRef<[u8]>> IpPacket<B> {
    /// Reads a whole, well-formed TCP or UDP packet without IP options or extension headers. Only
    /// such a packet can be offloaded.
    #[inline(always)]
    pub fn flow(&self) -> Option<FlowHeaders> {
        let bytes = self.bytes();
        if self.is_ipv4() && (bytes[0] != 0x45 || self.fragment_field() != 0) {
            return None;
        }
        self.read_flow(self.protocol(), bytes.get(self.plain_header_len()..)?)
    }

    /// Reads a TCP segment that [`Self::flow`] refuses for its IP options, or as a first fragment.
    #[cold]
    pub fn unusual_tcp_flow(&self) -> Option<FlowHeaders> {
        let bytes = self.bytes();
        let (number, start, offset) = if self.is_ipv4() {
            let start = usize::from(bytes[0] & 0x0f) * 4;
            (self.protocol(), start, self.fragment_field() & 0x1fff)
        } else if self.protocol() == protocol::FRAGMENT {
            let &[next, _, high, low] = bytes.get(V6_HEADER_LEN..)?.first_chunk()?;
            let offset = u16::from_be_bytes([high, low]) >> 3;
            (next, V6_HEADER_LEN + V6_FRAGMENT_HEADER_LEN, offset)
        } else {
            return None;
        };
        (number == protocol::TCP && offset == 0 && start >= V4_HEADER_LEN).then_some(())?;
        self.read_flow(number, bytes.get(start..)?)
    }

    #[inline(always)]
    fn read_flow(&self, number: u8, payload: &[u8]) -> Option<FlowHeaders> {
        let transport = Transport::from_number(number)?;
        let segment = match transport {
            Transport::Tcp => Some(Segment::parse(payload)?),
            Transport::Udp => udp::has_valid_length(payload).then_some(None)?,
        };
        let addresses = match self.is_ipv4() {
            true => self.bytes().get(V4_ADDRESSES..V4_HEADER_LEN)?,
            false => self.bytes().get(V6_ADDRESSES..V6_HEADER_LEN)?,
        };
        let key = FlowKey::new(addresses, *payload.first_chunk()?, transport);
        Some(FlowHeaders { key, segment })
    }

    /// IPv4's "more fragments" flag and fragment offset.
    #[inline(always)]
    fn fragment_field(&self) -> u16 {
        u16::from_be_bytes([self.bytes()[6], self.bytes()[7]]) & 0x3fff
    }

    #[inline(always)]
    fn plain_header_len(&self) -> usize {
        match self.is_ipv4() {
            true => V4_HEADER_LEN,
            false => V6_HEADER_LEN,
        }
    }
}

impl<B: AsRef<[u8]> + AsMut<[u8]>> IpPacket<B> {
    /// Replaces `old`, which [`Self::flow`] has read from this packet, as Linux's NAT does. A wrong
    /// checksum stays wrong, and an absent UDP checksum stays absent.
    #[inline(always)]
    pub fn translate(&mut self, old: &FlowKey, new: &FlowKey) {
        let (is_ipv4, start) = (self.is_ipv4(), self.plain_header_len());
        let (header, payload) = self.bytes_mut().split_at_mut(start);
        let port_sum = |key: &FlowKey| Sum::of_array(&(key.ports as u32).to_ne_bytes());
        let addresses = old.address_sum().negated() + new.address_sum();
        let all = addresses + port_sum(old).negated() + port_sum(new);

        let first = if is_ipv4 { V4_ADDRESSES } else { V6_ADDRESSES };
        for (field, word) in (header[first..].as_chunks_mut().0.iter_mut()).zip(new.addresses) {
            *field = word.to_ne_bytes();
        }
        if is_ipv4 && let Some(field) = header[V4_CHECKSUM..].first_chunk_mut() {
            *field = (Sum::field(*field).negated() + addresses).checksum();
        }
        if let Some(field) = payload.first_chunk_mut() {
            *field = (new.ports as u32).to_ne_bytes();
        }
        let at = match old.is_tcp() {
            true => tcp::CHECKSUM,
            false => udp::CHECKSUM_FIELD,
        };
        if let Some(field) = payload.get_mut(at..).and_then(<[u8]>::first_chunk_mut) {
            let sum = Sum::field(*field).negated() + all;
            if old.is_tcp() {
                *field = sum.checksum();
            } else if *field != [0, 0] {
                *field = sum.nonzero_checksum();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn random_tuple(random: &mut StdRng, is_ipv4: bool, transport: Transport) -> Tuple {
        let mut end = || match is_ipv4 {
            true => SocketAddr::new(random.random::<[u8; 4]>().into(), random.random()),
            false => SocketAddr::new(random.random::<[u8; 16]>().into(), random.random()),
        };
        Tuple {
            transport,
            source: end(),
            destination: end(),
        }
    }

    /// Builds a packet with checksums that are computed in full.
    fn packet(tuple: Tuple, data: &[u8]) -> Vec<u8> {
        let (from, to, number) = (tuple.source, tuple.destination, tuple.transport as u8);
        let mut payload = [from.port(), to.port()].map(u16::to_be_bytes).concat();
        let field = if tuple.transport == Transport::Tcp {
            payload.extend([0, 0, 0, 7, 0, 0, 0, 9, 0x50, 0x18, 1, 0, 0, 0, 0, 0]);
            tcp::CHECKSUM
        } else {
            payload.extend([(8 + data.len() as u16).to_be_bytes(), [0, 0]].concat());
            udp::CHECKSUM_FIELD
        };
        payload.extend(data);
        let len = payload.len() as u16;
        let sum = Sum::pseudo_header(from.ip(), to.ip(), number, len) + Sum::of(&payload);
        payload[field..field + 2].copy_from_slice(&match tuple.transport {
            Transport::Tcp => sum.checksum(),
            Transport::Udp => sum.nonzero_checksum(),
        });
        let mut header = vec![0; V6_HEADER_LEN];
        let start = udp::write_ip_header(&mut header, from.ip(), to.ip(), number, 64).unwrap();
        header.truncate(start);
        if from.is_ipv4() {
            header[2..4].copy_from_slice(&(len + 20).to_be_bytes());
            let checksum = Sum::of(&header).checksum();
            header[10..12].copy_from_slice(&checksum);
        } else {
            header[4..6].copy_from_slice(&len.to_be_bytes());
        }
        [header, payload].concat()
    }

    fn kinds() -> impl Iterator<Item = (bool, Transport)> + Clone {
        let of_family = |ipv4| [(ipv4, Transport::Tcp), (ipv4, Transport::Udp)];
        [true, false].into_iter().flat_map(of_family)
    }

    #[test]
    fn a_translated_packet_equals_one_that_was_built_so() {
        let mut random = StdRng::seed_from_u64(1);
        for (ipv4, transport) in kinds().cycle().take(200_000) {
            let [old, new] = [(); 2].map(|()| random_tuple(&mut random, ipv4, transport));
            let data = random.random::<[u8; 3]>();
            let mut ip = IpPacket::parse(packet(old, &data)).unwrap();
            let key = ip.flow().unwrap().key;
            assert_eq!((key, Tuple::from(key)), (old.into(), old));
            assert_eq!(Tuple::from(key.inverse()), old.inverse());
            ip.translate(&key, &new.into());
            assert_eq!(ip.bytes(), packet(new, &data));
        }
    }

    #[test]
    fn an_absent_udp_checksum_stays_absent() {
        let mut random = StdRng::seed_from_u64(2);
        let [old, new] = [(); 2].map(|()| random_tuple(&mut random, true, Transport::Udp));
        let [before, after] = [old, new].map(|tuple| {
            let mut bytes = packet(tuple, b"data");
            bytes[26..28].fill(0);
            bytes
        });
        let mut ip = IpPacket::parse(before).unwrap();
        ip.translate(&old.into(), &new.into());
        assert_eq!(ip.bytes(), after);
    }

    #[test]
    fn only_the_first_fragment_of_a_segment_is_read_and_never_as_plain() {
        let tuple = random_tuple(&mut StdRng::seed_from_u64(3), true, Transport::Tcp);
        for (field, is_plain, is_read) in [
            (0x4000_u16, true, true),
            (0x2000, false, true),
            (1, false, false),
        ] {
            let mut bytes = packet(tuple, b"data");
            bytes[6..8].copy_from_slice(&field.to_be_bytes());
            let ip = IpPacket::parse(bytes).unwrap();
            assert_eq!(ip.flow().is_some(), is_plain);
            assert_eq!(
                ip.unusual_tcp_flow().map(|it| it.key),
                is_read.then(|| tuple.into())
            );
        }
    }

    #[test]
    fn damaged_packets_are_translated_or_refused() {
        let (mut random, mut read) = (StdRng::seed_from_u64(4), 0);
        for (ipv4, transport) in kinds().cycle().take(50_000) {
            let [old, new] = [(); 2].map(|()| random_tuple(&mut random, ipv4, transport));
            let mut bytes = packet(old, &[0; 9]);
            for _ in 0..3 {
                let at = random.random_range(0..bytes.len());
                bytes[at] = random.next_u32() as u8 >> random.random_range(0..8);
            }
            let Some(mut ip) = IpPacket::parse(&mut bytes) else {
                continue;
            };
            ip.unusual_tcp_flow();
            if let Some(FlowHeaders { key, .. }) = ip.flow() {
                let new = Tuple {
                    transport: Tuple::from(key).transport,
                    ..new
                };
                if key.is_ipv4() == ipv4 {
                    ip.translate(&key, &new.into());
                    assert_eq!(ip.flow().unwrap().key, new.into());
                    read += 1;
                }
            }
        }
        assert!(read > 20_000);
    }
}
