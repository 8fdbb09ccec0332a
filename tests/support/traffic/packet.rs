//! Captured IP packets of any protocol. Like [`UdpFrame`], this shares no code with the gateway.
//!
//! [`UdpFrame`]: super::UdpFrame

use std::net::IpAddr;

use anyhow::Result;

use super::frame::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, array, checksum, octets};
use super::{Tap, UdpFrame};
use crate::wait_for;

const ETHERNET_HEADER: usize = 14;
const FRAGMENT_HEADER: u8 = 44;

/// The bytes after the Ethernet header, which hold at least an IP header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IpPacket(pub Vec<u8>);

impl IpPacket {
    pub const ICMP: u8 = 1;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ICMPV6: u8 = 58;

    pub(crate) fn in_frame(frame: &[u8]) -> Option<Self> {
        let header = match array(frame, 12)? {
            ETHERTYPE_IPV4 => 20,
            ETHERTYPE_IPV6 => 40,
            _ => return None,
        };
        let packet = &frame[ETHERNET_HEADER..];
        (packet.len() >= header).then(|| Self(packet.to_vec()))
    }

    /// A datagram between any two addresses of one family, to the discard port.
    pub fn udp(source: IpAddr, destination: IpAddr, payload: &[u8]) -> Self {
        let frame = UdpFrame {
            destination_mac: [0; 6],
            source_mac: [0; 6],
            source: (source, 4444).into(),
            destination: (destination, 9).into(),
            ttl: 64,
            payload: payload.to_vec(),
        };
        Self(frame.to_bytes().split_off(ETHERNET_HEADER))
    }

    /// A packet around `segment`, whose checksum is filled in.
    pub fn tcp(source: IpAddr, destination: IpAddr, segment: &[u8]) -> Self {
        let mut packet = Self::udp(source, destination, &[]).with_payload(Self::TCP, segment);
        let (sum, at) = (packet.transport_checksum(), packet.header().len() + 16);
        packet.0[at..at + 2].copy_from_slice(&sum);
        packet
    }

    /// The two fragments of a packet whose payload is cut at `offset`, a multiple of 8.
    pub fn fragments(&self, offset: u16) -> [Self; 2] {
        let (first, second) = self.payload().split_at(offset.into());
        let id: [u8; 2] = rand::random();
        [(first, 0, 1), (second, offset, 0)].map(|(part, offset, more): (_, u16, u16)| {
            if !self.is_ipv4() {
                let [high, low] = (offset | more).to_be_bytes();
                let header = [self.protocol(), 0, high, low, 0, 0, id[0], id[1]];
                return self.with_payload(FRAGMENT_HEADER, &[&header, part].concat());
            }
            let mut fragment = self.with_payload(self.protocol(), part);
            fragment.0[4..6].copy_from_slice(&id);
            fragment.0[6..8].copy_from_slice(&(more << 13 | (offset / 8)).to_be_bytes());
            fragment.finish_header();
            fragment
        })
    }

    pub fn set_ttl(&mut self, ttl: u8) {
        let at = self.by_family(8, 7);
        self.0[at] = ttl;
        self.finish_header();
    }

    pub fn to_frame(&self, source_mac: [u8; 6], destination_mac: [u8; 6]) -> Vec<u8> {
        let ethertype = self.by_family(ETHERTYPE_IPV4, ETHERTYPE_IPV6);
        [&destination_mac[..], &source_mac, &ethertype, &self.0].concat()
    }

    pub fn source(&self) -> IpAddr {
        self.address(self.by_family(12, 8))
    }

    pub fn destination(&self) -> IpAddr {
        self.address(self.by_family(16, 24))
    }

    /// For IPv6, this is the first next header.
    pub fn protocol(&self) -> u8 {
        self.0[self.by_family(9, 6)]
    }

    /// DSCP and ECN.
    pub fn tos(&self) -> u8 {
        (self.word(0) >> self.by_family(0, 4)) as u8
    }

    pub fn set_tos(&mut self, tos: u8) {
        let shift = self.by_family(0, 4);
        let word = self.word(0) & !(0xff << shift) | u16::from(tos) << shift;
        self.0[..2].copy_from_slice(&word.to_be_bytes());
        self.finish_header();
    }

    pub fn has_dont_fragment(&self) -> bool {
        self.is_ipv4() && self.word(6) & 0x4000 != 0
    }

    pub fn is_fragment(&self) -> bool {
        self.by_family(
            self.word(6) & 0x3fff != 0,
            self.protocol() == FRAGMENT_HEADER,
        )
    }

    /// The total length that the header states.
    pub fn length(&self) -> usize {
        self.by_family(self.word(2).into(), 40 + usize::from(self.word(4)))
    }

    /// The payload, as far as it was captured.
    pub fn payload(&self) -> &[u8] {
        &self.0[self.header().len()..self.length().min(self.0.len())]
    }

    /// Verifies the IPv4 header checksum, and the TCP or UDP checksum.
    pub fn has_valid_checksums(&self) -> bool {
        self.transport_checksum() == [0, 0]
            && (!self.is_ipv4() || checksum(self.header()) == [0, 0])
    }

    fn transport_checksum(&self) -> [u8; 2] {
        let addresses = [self.source(), self.destination()].map(octets).concat();
        let length = (self.payload().len() as u16).to_be_bytes();
        let summed = [
            &addresses,
            &[0, self.protocol()][..],
            &length,
            self.payload(),
        ]
        .concat();
        checksum(&summed)
    }

    fn with_payload(&self, protocol: u8, payload: &[u8]) -> Self {
        let mut packet = Self([self.header(), payload].concat());
        let (at, length) = self.by_family((2, packet.0.len()), (4, payload.len()));
        packet.0[at..at + 2].copy_from_slice(&(length as u16).to_be_bytes());
        packet.0[self.by_family(9, 6)] = protocol;
        packet.finish_header();
        packet
    }

    fn finish_header(&mut self) {
        if self.is_ipv4() {
            self.0[10..12].fill(0);
            let sum = checksum(self.header());
            self.0[10..12].copy_from_slice(&sum);
        }
    }

    fn is_ipv4(&self) -> bool {
        self.0[0] >> 4 == 4
    }

    fn by_family<T>(&self, ipv4: T, ipv6: T) -> T {
        if self.is_ipv4() { ipv4 } else { ipv6 }
    }

    fn header(&self) -> &[u8] {
        &self.0[..self.by_family(usize::from(self.0[0] & 0xf) * 4, 40)]
    }

    fn word(&self, at: usize) -> u16 {
        u16::from_be_bytes([self.0[at], self.0[at + 1]])
    }

    fn address(&self, at: usize) -> IpAddr {
        let address = match self.is_ipv4() {
            true => array::<4>(&self.0, at).map(IpAddr::from),
            false => array::<16>(&self.0, at).map(IpAddr::from),
        };
        address.expect("the header is whole")
    }
}

impl Tap {
    /// Collects what `pick` returns for the captured packets, and waits for at least `count` items.
    pub fn gather<T>(
        &self,
        count: usize,
        mut pick: impl FnMut(IpPacket) -> Option<T>,
    ) -> Result<Vec<T>> {
        let mut picked = Vec::new();
        wait_for(&format!("{count} of the expected packets"), || {
            let frames = self.drain()?;
            let packets = frames.iter().filter_map(|frame| IpPacket::in_frame(frame));
            picked.extend(packets.filter_map(&mut pick));
            Ok((picked.len() >= count).then_some(()))
        })?;
        Ok(picked)
    }

    /// Waits for the first packet that is `wanted`, and discards the others captured so far.
    pub fn first(&self, mut wanted: impl FnMut(&IpPacket) -> bool) -> Result<IpPacket> {
        let mut packets = self.gather(1, |packet| wanted(&packet).then_some(packet))?;
        Ok(packets.swap_remove(0))
    }
}
