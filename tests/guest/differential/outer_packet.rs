//! The outer packet around a peer's message.

use tightwire_tests::UdpPath;
use tightwire_tests::network::Family;

use super::addresses::{BROADCAST, HOSTS, Net, Port};
use super::framing::Framing;
use super::wire::{self, DESTINATION_OPTIONS, HOP_BY_HOP, Header, UDP, set_word, word};

const LINK_MTU: usize = 1500;

#[derive(Clone, Copy)]
pub struct OuterPacket {
    pub path: UdpPath,
    pub tos: u8,
    pub id: u16,
    pub framing: Framing,
    pub anomaly: Option<OuterAnomaly>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OuterAnomaly {
    Ttl(u8),
    Options,
    HopByHop,
    Fragments,
    ReversedFragments,
    BadHeaderChecksum,
    CutShort,
    BytesAfterDatagram,
    UdpLength(u16),
    NoUdpChecksum,
    BadUdpChecksum,
    LoopbackSource,
    MulticastSource,
    /// The source is an address that is routed to the other port.
    LanSource,
    ToBroadcast,
    ToOtherPort,
    ToOtherHost,
    Twice,
    /// One bit is flipped in the message's byte at this offset.
    Flipped(usize),
    MessageLength(usize),
}

impl OuterAnomaly {
    pub const ALL: &[(&str, Self)] = &[
        ("outer TTL 0", Self::Ttl(0)),
        ("outer TTL 1", Self::Ttl(1)),
        ("outer options", Self::Options),
        ("outer hop-by-hop header", Self::HopByHop),
        ("outer fragments", Self::Fragments),
        ("outer fragments in reverse", Self::ReversedFragments),
        ("bad outer header checksum", Self::BadHeaderChecksum),
        ("outer packet cut short", Self::CutShort),
        ("bytes after the datagram", Self::BytesAfterDatagram),
        ("UDP length 0", Self::UdpLength(0)),
        ("UDP length 7", Self::UdpLength(7)),
        ("UDP length too high", Self::UdpLength(2000)),
        ("no outer UDP checksum", Self::NoUdpChecksum),
        ("bad outer UDP checksum", Self::BadUdpChecksum),
        ("outer source is loopback", Self::LoopbackSource),
        ("outer source is multicast", Self::MulticastSource),
        ("outer source is on the LAN", Self::LanSource),
        ("message to a broadcast address", Self::ToBroadcast),
        ("message to another port", Self::ToOtherPort),
        ("message to another host", Self::ToOtherHost),
        ("replay", Self::Twice),
        ("other message type", Self::Flipped(0)),
        ("reserved byte", Self::Flipped(2)),
        ("unknown index", Self::Flipped(5)),
        ("other counter", Self::Flipped(12)),
        ("forged text", Self::Flipped(20)),
        ("message of 3 bytes", Self::MessageLength(3)),
        ("message without a tag", Self::MessageLength(31)),
    ];
}

impl OuterPacket {
    pub fn usual(path: UdpPath) -> Self {
        Self {
            path,
            tos: 0,
            id: 0,
            framing: Framing::USUAL,
            anomaly: None,
        }
    }

    /// The frames for the WAN.
    pub fn wrap(&self, message: Vec<u8>) -> Vec<Vec<u8>> {
        let header = self.header();
        let datagram = self.datagram(&header, message);
        let is_split = matches!(
            self.anomaly,
            Some(OuterAnomaly::Fragments | OuterAnomaly::ReversedFragments)
        );
        let mut packets = if is_split {
            header.fragments(&datagram, 48)
        } else if header.len() + datagram.len() > LINK_MTU {
            header.fragments(&datagram, 1232)
        } else {
            vec![header.packet(&datagram)]
        };
        match self.anomaly {
            Some(OuterAnomaly::ReversedFragments) => packets.reverse(),
            Some(OuterAnomaly::BadHeaderChecksum) if header.family() == Family::V4 => {
                packets[0][10] ^= 1
            }
            Some(OuterAnomaly::CutShort) => drop(packets[0].pop()),
            Some(OuterAnomaly::Twice) => packets.extend_from_within(..),
            _ => {}
        }
        let frame = |packet: &Vec<u8>| self.framing.frame(Port::Wan, header.family(), packet);
        packets.iter().map(frame).collect()
    }

    fn header(&self) -> Header {
        let mut header = Header::new(self.path.from.ip(), self.path.to.ip(), UDP);
        (header.tos, header.id) = (self.tos, self.id);
        let family = header.family();
        let of_family = |texts: [&str; 2]| texts[family as usize].parse().unwrap();
        match (self.anomaly, family) {
            (Some(OuterAnomaly::Ttl(ttl)), _) => header.ttl = ttl,
            (Some(OuterAnomaly::Options | OuterAnomaly::HopByHop), Family::V4) => {
                header.options = &[1, 1, 1, 0]
            }
            (Some(OuterAnomaly::Options), _) => {
                header.options = &[DESTINATION_OPTIONS, 0, 1, 4, 0, 0, 0, 0]
            }
            (Some(OuterAnomaly::HopByHop), _) => {
                header.options = &[HOP_BY_HOP, 0, 1, 4, 0, 0, 0, 0]
            }
            (Some(OuterAnomaly::LoopbackSource), _) => {
                header.source = of_family(["127.0.0.1", "::1"])
            }
            (Some(OuterAnomaly::MulticastSource), _) => {
                header.source = of_family(["224.0.0.1", "ff02::1"])
            }
            (Some(OuterAnomaly::LanSource), _) => header.source = Net::Lan.host(family, HOSTS[0]),
            (Some(OuterAnomaly::ToBroadcast), Family::V4) => {
                header.destination = Net::Wan.host(family, BROADCAST);
            }
            (Some(OuterAnomaly::ToOtherHost), _) => {
                header.destination = Net::Lan.host(family, HOSTS[0])
            }
            _ => {}
        }
        header
    }

    fn datagram(&self, header: &Header, mut message: Vec<u8>) -> Vec<u8> {
        match self.anomaly {
            Some(OuterAnomaly::Flipped(at)) => message[at] ^= 1,
            Some(OuterAnomaly::MessageLength(length)) => message.truncate(length),
            // These messages come out again, whole or quoted, and the two gateways' session keys
            // differ.
            Some(OuterAnomaly::ToOtherPort | OuterAnomaly::ToOtherHost) => message[4..].fill(0xcc),
            _ => {}
        }
        let port = self.path.to.port() + u16::from(self.anomaly == Some(OuterAnomaly::ToOtherPort));
        let mut datagram = header.udp(self.path.from.port(), port, &message);
        match self.anomaly {
            Some(OuterAnomaly::BytesAfterDatagram) => datagram.extend(wire::words(&[0xeeee; 3])),
            Some(OuterAnomaly::UdpLength(length)) => {
                set_word(&mut datagram, 4, length);
                header.set_checksum(&mut datagram);
            }
            Some(OuterAnomaly::NoUdpChecksum) => set_word(&mut datagram, 6, 0),
            Some(OuterAnomaly::BadUdpChecksum) => {
                let wrong = if word(&datagram, 6) == 1 { 2 } else { 1 };
                set_word(&mut datagram, 6, wrong);
            }
            _ => {}
        }
        datagram
    }
}
