//! Devices, addresses and routes, set by netlink.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage, LinkXdp, State,
};
use netlink_packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use tightwire_host::netlink::Netlink;

use super::Namespace;
use crate::wait_for;

/// A network device in a namespace.
#[derive(Clone)]
pub struct Link {
    pub namespace: Namespace,
    pub name: String,
    pub index: u32,
}

impl Namespace {
    pub fn link(&self, name: &str) -> Result<Link> {
        let found = self
            .describe(link_message([LinkAttribute::IfName(name.into())]))
            .with_context(|| format!("cannot find the device {name}"))?;
        Ok(Link {
            namespace: self.clone(),
            name: name.into(),
            index: found.header.index,
        })
    }

    /// Makes a bridge, and brings it up.
    pub fn add_bridge(&self, name: &str) -> Result<Link> {
        let bridge = self.add_device(name, InfoKind::Bridge)?;
        bridge.set_up()?;
        Ok(bridge)
    }

    pub fn add_device(&self, name: &str, kind: InfoKind) -> Result<Link> {
        let failure = format!("cannot make a {kind} device");
        self.add_link(link_message([
            LinkAttribute::IfName(name.into()),
            LinkAttribute::LinkInfo(vec![LinkInfo::Kind(kind)]),
        ]))
        .context(failure)?;
        self.link(name)
    }

    pub(super) fn add_link(&self, link: LinkMessage) -> Result<()> {
        self.request(Message::NewLink(link), NLM_F_CREATE | NLM_F_EXCL)
            .map(drop)
    }

    fn describe(&self, link: LinkMessage) -> Result<LinkMessage> {
        match self.request(Message::GetLink(link), 0)? {
            Some(Message::NewLink(link)) => Ok(link),
            _ => bail!("the kernel did not describe the device"),
        }
    }

    fn request(&self, message: Message, flags: u16) -> Result<Option<Message>> {
        self.netlink(|netlink| netlink.request(message, flags))
    }

    fn netlink<T: Send>(
        &self,
        work: impl FnOnce(&mut Netlink) -> io::Result<T> + Send,
    ) -> Result<T> {
        self.enter(|| Ok(work(&mut Netlink::open()?)?))
    }
}

impl Link {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// A handle to the same device whose traffic is sent from `cpu` alone.
    pub fn confined_to(&self, cpu: usize) -> Self {
        Self {
            namespace: self.namespace.confined_to(cpu),
            ..self.clone()
        }
    }

    pub fn set_up(&self) -> Result<()> {
        let mut change = self.message([]);
        change.header.flags = LinkFlags::Up;
        change.header.change_mask = LinkFlags::Up;
        self.change(change)
    }

    pub fn set_mtu(&self, mtu: u32) -> Result<()> {
        self.change(self.message([LinkAttribute::Mtu(mtu)]))
    }

    /// Stops a bridge from taking the lowest MAC among its members whenever one joins.
    pub fn keep_mac(&self) -> Result<()> {
        self.change(self.message([LinkAttribute::Address(self.mac()?.into())]))
    }

    /// Returns the device in its new namespace, where it is down and has no addresses.
    pub fn move_to(&self, namespace: &Namespace) -> Result<Link> {
        self.change(self.message([LinkAttribute::NetNsFd(namespace.as_fd().as_raw_fd())]))?;
        namespace.link(&self.name)
    }

    pub fn join_bridge(&self, bridge: &Link) -> Result<()> {
        self.change(self.message([LinkAttribute::Controller(bridge.index)]))
    }

    pub fn add_address(&self, address: IpNet) -> Result<()> {
        let message = Message::NewAddress(self.address_message(address));
        self.apply(message, NLM_F_CREATE | NLM_F_EXCL)
            .with_context(|| format!("cannot add {address} to {}", self.name))?;
        self.wait_for_addresses()
    }

    pub fn remove_address(&self, address: IpNet) -> Result<()> {
        self.apply(Message::DelAddress(self.address_message(address)), 0)
            .with_context(|| format!("cannot remove {address} from {}", self.name))
    }

    /// Routes `prefix` out of this device: through `router`, or else straight to the destination.
    pub fn add_route(&self, prefix: IpNet, router: Option<IpAddr>) -> Result<()> {
        let mut route = RouteMessage::default();
        route.header.address_family = family_of(prefix);
        route.header.destination_prefix_length = prefix.prefix_len();
        route.header.table = RouteHeader::RT_TABLE_MAIN;
        route.header.protocol = RouteProtocol::Static;
        route.header.kind = RouteType::Unicast;
        route.attributes = vec![
            RouteAttribute::Destination(prefix.network().into()),
            RouteAttribute::Oif(self.index),
        ];
        match router {
            Some(router) => route
                .attributes
                .push(RouteAttribute::Gateway(router.into())),
            None => route.header.scope = RouteScope::Link,
        }
        self.apply(Message::NewRoute(route), NLM_F_CREATE | NLM_F_REPLACE)
            .with_context(|| format!("cannot route {prefix} to {}", self.name))
    }

    pub fn mac(&self) -> Result<[u8; 6]> {
        let mac = self.find(|attribute| match attribute {
            LinkAttribute::Address(bytes) => bytes.try_into().ok(),
            _ => None,
        })?;
        mac.with_context(|| format!("{} has no Ethernet address", self.name))
    }

    pub fn mtu(&self) -> Result<u32> {
        let mtu = self.find(|attribute| match attribute {
            LinkAttribute::Mtu(mtu) => Some(mtu),
            _ => None,
        })?;
        mtu.with_context(|| format!("{} has no MTU", self.name))
    }

    pub fn is_veth(&self) -> Result<bool> {
        let veth = LinkInfo::Kind(InfoKind::Veth);
        let found = self.find(|attribute| match attribute {
            LinkAttribute::LinkInfo(info) => info.contains(&veth).then_some(()),
            _ => None,
        })?;
        Ok(found.is_some())
    }

    pub fn has_xdp_program(&self) -> Result<bool> {
        let program = self.find(|attribute| match attribute {
            LinkAttribute::Xdp(xdp) => xdp.into_iter().find(|x| matches!(x, LinkXdp::ProgId(_))),
            _ => None,
        })?;
        Ok(program.is_some())
    }

    /// Waits until the device carries packets. The kernel notices a carrier up to a second late,
    /// and IPv6 resolves no neighbour before that.
    pub fn wait_until_usable(&self) -> Result<()> {
        wait_for(&format!("{} to come up", self.name), || {
            self.find(|attribute| (attribute == LinkAttribute::OperState(State::Up)).then_some(()))
        })?;
        self.wait_for_addresses()
    }

    /// An IPv6 address is tentative for a moment even without duplicate detection.
    fn wait_for_addresses(&self) -> Result<()> {
        wait_for(&format!("the addresses of {}", self.name), || {
            let mut addresses = self.namespace.netlink(Netlink::addresses)?;
            addresses.retain(|address| address.device == self.index && address.is_tentative);
            Ok(addresses.is_empty().then_some(()))
        })
    }

    fn find<T>(&self, pick: impl FnMut(LinkAttribute) -> Option<T>) -> Result<Option<T>> {
        let link = self.namespace.describe(self.message([]))?;
        Ok(link.attributes.into_iter().find_map(pick))
    }

    fn change(&self, change: LinkMessage) -> Result<()> {
        self.apply(Message::SetLink(change), 0)
            .with_context(|| format!("cannot change {}", self.name))
    }

    fn apply(&self, message: Message, flags: u16) -> Result<()> {
        self.namespace.request(message, flags).map(drop)
    }

    fn message(&self, attributes: impl Into<Vec<LinkAttribute>>) -> LinkMessage {
        let mut message = link_message(attributes);
        message.header.index = self.index;
        message
    }

    fn address_message(&self, address: IpNet) -> AddressMessage {
        let mut message = AddressMessage::default();
        message.header.family = family_of(address);
        message.header.prefix_len = address.prefix_len();
        message.header.index = self.index;
        message
            .attributes
            .push(AddressAttribute::Local(address.addr()));
        message
    }
}

pub fn link_message(attributes: impl Into<Vec<LinkAttribute>>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes = attributes.into();
    message
}

fn family_of(prefix: IpNet) -> AddressFamily {
    match prefix {
        IpNet::V4(_) => AddressFamily::Inet,
        IpNet::V6(_) => AddressFamily::Inet6,
    }
}
