//! The IP addresses of devices.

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
    /// Duplicate address detection is still running or has failed, so the address is not usable.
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
            // On a point-to-point link, `IFA_ADDRESS` is the peer's and `IFA_LOCAL` is ours.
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
        self.dump(GetAddress(AddressMessage::default()), |reply| match reply {
            NewAddress(address) => Address::read(address),
            _ => None,
        })
    }

    /// Skips duplicate address detection, which cannot work on a tunnel's device.
    pub(crate) fn add_address(&mut self, device: u32, net: IpNet) -> io::Result<()> {
        let mut request = message(device, net);
        (request.header.flags).set(AddressHeaderFlags::Nodad, net.addr().is_ipv6());
        self.change(NewAddress(request), NLM_F_CREATE | NLM_F_REPLACE)
    }

    pub(crate) fn delete_address(&mut self, device: u32, net: IpNet) -> io::Result<()> {
        self.delete(DelAddress(message(device, net)))
    }
}
