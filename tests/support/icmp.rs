//! The ICMP errors that a host gets back.

use std::net::IpAddr;

use crate::Tunnel;
use crate::checks::{payload_for, ping};
use crate::network::Family;
use crate::rig::{Network, ip};
use crate::traffic::{IpPacket, Tap};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    HostUnreachable,
    TooBig { mtu: usize },
    TimeExceeded,
}

#[derive(Debug)]
pub struct IcmpError {
    pub kind: Kind,
    pub source: IpAddr,
    pub quoted: IpPacket,
}

impl IcmpError {
    /// Waits for the next ICMP error that `tap` captures.
    pub fn next(tap: &Tap) -> Self {
        tap.gather(1, Self::parse).unwrap().swap_remove(0)
    }

    pub fn parse(packet: IpPacket) -> Option<Self> {
        let (&[kind, code, _, _, rest @ ..], quoted) = packet.payload().split_first_chunk::<8>()?;
        let kind = match (packet.protocol(), kind, code) {
            (IpPacket::ICMP, 3, 1) | (IpPacket::ICMPV6, 1, 3) => Kind::HostUnreachable,
            (IpPacket::ICMP, 3, 4) | (IpPacket::ICMPV6, 2, 0) => Kind::TooBig {
                mtu: u32::from_be_bytes(rest) as usize,
            },
            (IpPacket::ICMP, 11, 0) | (IpPacket::ICMPV6, 3, 0) => Kind::TimeExceeded,
            _ => return None,
        };
        Some(Self {
            kind,
            source: packet.source(),
            quoted: IpPacket(quoted.to_vec()),
        })
    }
}

/// The near host sends `size` bytes that may not be fragmented, and learns the tunnel's MTU.
pub fn assert_too_big(network: &Network, family: Family, size: usize) {
    let (near, far) = network.hosts(family);
    let tap = network.lan_tap();
    let length = payload_for(size, family).to_string();
    assert!(
        !ping(&near, &far, &["-M", "do", "-s", &length])
            .status
            .success()
    );

    let is_part_of_it = |packet: &IpPacket| {
        packet.length() == size && packet.destination() == far.address
            || IcmpError::parse(packet.clone()).is_some()
    };
    let packets = tap.gather(2, |packet| Some(packet).filter(is_part_of_it));
    let [sent, answer] = packets.unwrap().try_into().unwrap();
    let error = IcmpError::parse(answer).unwrap();
    assert_eq!(error.kind, Kind::TooBig { mtu: Tunnel::MTU });
    assert!(error.quoted.payload().len() >= 8, "{error:?}");
    assert!(sent.0.starts_with(&error.quoted.0), "{error:?}");
    let route = ip(&near.namespace, &format!("route get {}", far.address));
    assert!(route.contains("mtu 1420"), "{route}");
}
