//! The names and addresses of the two sites.
//!
//! Each tunnel joins one subnet of either site. The subnet's upper half belongs to a second peer, which has
//! no endpoint and never speaks.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use tightwire_dataplane::{PortId, TunnelId};
use tightwire_protocol::{PeerId, PrivateKey};

use crate::wire::{Family, Packet};

pub const A: usize = 0;
pub const B: usize = 1;
pub const LAN: PortId = PortId(0);
pub const WAN: PortId = PortId(1);
pub const LAN_DEVICE: u32 = 2;
pub const WAN_DEVICE: u32 = 3;
pub const TUNNEL: TunnelId = TunnelId(0);
pub const SILENT_PEER: PeerId = PeerId(0);
pub const PEER: PeerId = PeerId(1);
/// This address is among the peer's allowed IPs in every tunnel, at both sites.
pub const ANYWHERE: IpAddr = IpAddr::V4(Ipv4Addr::new(172, 31, 0, 1));
pub const MTU: usize = 1420;
pub const FIRST_PORT: u16 = 51820;
pub const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const HOST_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
pub const ROUTER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 3];

pub fn private_key(side: usize, tunnel: TunnelId) -> PrivateKey {
    PrivateKey::from_bytes([1 + side as u8 + 2 * tunnel.0 as u8; 32])
}

pub fn wan_address(side: usize, family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(192, 0, 2, side as u8 + 1).into(),
        Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, side as u16 + 1).into(),
    }
}

pub fn host(side: usize, tunnel: TunnelId, family: Family, number: u8) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(10, side as u8, tunnel.0 as u8, number).into(),
        Family::V6 => {
            Ipv6Addr::new(0xfd00, side as u16, tunnel.0, 0, 0, 0, 0, number.into()).into()
        }
    }
}

/// The subnet from host `first` to host 255.
pub fn subnet(side: usize, tunnel: TunnelId, family: Family, first: u8) -> IpNet {
    let first_host = IpNet::from(host(side, tunnel, family, first));
    let len = first_host.prefix_len() - 8 + first.leading_ones() as u8;
    IpNet::new(first_host.addr(), len).unwrap()
}

/// A packet of `len` bytes from a host of `side` to one of the other, whose payload depends on
/// `number`.
pub fn packet(side: usize, tunnel: TunnelId, family: Family, len: usize, number: usize) -> Packet {
    let from = SocketAddr::new(host(side, tunnel, family, 10), 1000);
    let to = SocketAddr::new(host(1 - side, tunnel, family, 10), 2000);
    let words =
        (0..).flat_map(|at: u32| (at.wrapping_mul(0x0101_0101) ^ number as u32).to_le_bytes());
    Packet::new(
        from,
        to,
        words.take(len - family.header_len() - 8).collect(),
    )
}

/// Distinct packets of both families and many lengths, for the first tunnel.
pub fn packets(side: usize, count: usize) -> Vec<Packet> {
    let nth = |n: usize| packet(side, TUNNEL, Family::BOTH[n % 2], 52 + n * 37 % 1369, n);
    (0..count).map(nth).collect()
}

/// One ordinary packet for the first tunnel.
pub fn small(side: usize, family: Family) -> Packet {
    packet(side, TUNNEL, family, 100, 0)
}
