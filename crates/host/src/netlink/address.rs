//! The addresses of devices.

use std::io;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage::{DelAddress, GetAddress, NewAddress};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};

use super::{Netlink, PROTOCOL, family_of};

#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub device: u32,
    pub net: IpNet,
    /// Not yet usable, or never: duplicate address detection has not passed.
    pub is_tentative: bool,
    pub is_ours: bool,
}

impl Address {
    pub fn read(message: AddressMessage) -> Option<Self> {
        let (mut local, mut address, mut is_ours) = (None, None, false);
        for attribute in message.attributes {
            match attribute {
                AddressAttribute::Local(value) => local = Some(value),
                AddressAttribute::Address(value) => address = Some(value),
                AddressAttribute::Protocol(protocol) => is_ours = protocol == PROTOCOL.into(),
                _ => {}
            }
        }
        let header = message.header;
        Some(Self {
            device: header.index,
            // Where there are two, the second is that of the other end.
            net: IpNet::new(local.or(address)?, header.prefix_len).ok()?,
            is_tentative: header.flags.contains(AddressHeaderFlags::Tentative),
            is_ours,
        })
    }
}

fn message(device: u32, net: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family_of(net.addr());
    (message.header.index, message.header.prefix_len) = (device, net.prefix_len());
    message.attributes = vec![
        AddressAttribute::Local(net.addr()),
        AddressAttribute::Address(net.addr()),
        AddressAttribute::Protocol(PROTOCOL.into()),
    ];
    message
}

impl Netlink {
    pub fn addresses(&mut self) -> io::Result<Vec<Address>> {
        self.dump(
            GetAddress(AddressMessage::default()),
            |answer| match answer {
                NewAddress(address) => Address::read(address),
                _ => None,
            },
        )
    }

    /// For a tunnel's device, on which no duplicate could be detected.
    pub(crate) fn add_address(&mut self, device: u32, net: IpNet) -> io::Result<()> {
        let mut request = message(device, net);
        request
            .header
            .flags
            .set(AddressHeaderFlags::Nodad, net.addr().is_ipv6());
        self.request(NewAddress(request), NLM_F_CREATE | NLM_F_REPLACE)
            .map(drop)
    }

    pub(crate) fn delete_address(&mut self, device: u32, net: IpNet) -> io::Result<()> {
        self.delete(DelAddress(message(device, net)))
    }
}
