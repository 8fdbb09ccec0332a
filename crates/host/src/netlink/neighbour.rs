//! The neighbour table: ARP and ND entries.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::RouteNetlinkMessage::{GetNeighbour, NewNeighbour};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use tightwire_packet::ethernet::Mac;

use super::{Netlink, family_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NeighbourId {
    pub device: u32,
    pub address: IpAddr,
}

/// A resolved entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub mac: Mac,
    /// The entry is `NUD_STALE`, so Linux would probe the neighbour upon its next use.
    pub is_stale: bool,
}

impl Neighbour {
    /// Returns the entry's id, and the entry itself if it is resolved.
    pub fn read(message: NeighbourMessage) -> Option<(NeighbourId, Option<Self>)> {
        let header = message.header;
        if header.flags.contains(NeighbourFlags::Proxy) {
            return None;
        }
        let (mut address, mut mac) = (None, None);
        for attribute in message.attributes {
            match attribute {
                NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => {
                    address = Some(v4.into())
                }
                NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => {
                    address = Some(v6.into())
                }
                // The kernel includes the MAC only if the entry is `NUD_VALID`.
                NeighbourAttribute::LinkLayerAddress(bytes) => mac = Mac::try_from(bytes).ok(),
                _ => {}
            }
        }
        let id = NeighbourId {
            device: header.ifindex,
            address: address?,
        };
        let is_stale = header.state == NeighbourState::Stale;
        Some((id, mac.map(|mac| Self { mac, is_stale })))
    }
}

impl Netlink {
    pub fn neighbours(&mut self) -> io::Result<Vec<(NeighbourId, Neighbour)>> {
        self.dump(GetNeighbour(NeighbourMessage::default()), |reply| {
            let NewNeighbour(message) = reply else {
                return None;
            };
            let (id, neighbour) = Neighbour::read(message)?;
            Some((id, neighbour?))
        })
    }

    /// Makes Linux resolve or probe the neighbour (`NTF_USE`). This unpins a permanent entry.
    pub(crate) fn use_neighbour(&mut self, id: NeighbourId) -> io::Result<()> {
        let mut message = NeighbourMessage::default();
        message.header.family = family_of(id.address);
        (message.header.ifindex, message.header.flags) = (id.device, NeighbourFlags::Use);
        message.attributes = vec![NeighbourAttribute::Destination(match id.address {
            IpAddr::V4(address) => NeighbourAddress::Inet(address),
            IpAddr::V6(address) => NeighbourAddress::Inet6(address),
        })];
        self.change(NewNeighbour(message), NLM_F_CREATE)
    }
}
