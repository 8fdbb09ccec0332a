//! Network devices.

use std::io;

use netlink_packet_core::Nla;
use netlink_packet_route::RouteNetlinkMessage::{DelLink, GetLink, NewLink, SetLink};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, BondMode, BondPortState, BondXmitHashPolicy, In6AddrGenMode,
    InfoBond, InfoBondPort, InfoData, InfoKind, InfoPortData, InfoVlan, LinkAttribute, LinkFlags,
    LinkInfo, LinkLayerType, LinkMessage, LinkXdp, MiiStatus, Prop, VlanProtocol, XdpAttached,
};
use tightwire_packet::ethernet::Mac;

use super::Netlink;

/// Below this, Linux turns IPv6 off on a device.
pub(crate) const IPV6_MIN_MTU: u32 = 1280;

#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub other_names: Vec<String>,
    pub alias: String,
    pub mtu: u32,
    /// The largest MTU that the device accepts. Zero if it does not say.
    pub max_mtu: u32,
    /// Only an Ethernet device has one.
    pub mac: Option<Mac>,
    pub is_up: bool,
    /// Packets that it has dropped instead of sending them. No event announces a change.
    pub tx_dropped: u64,
    /// The bridge, bond or VRF that it belongs to.
    pub master: Option<u32>,
    /// The device that it is stacked on, if that is in this namespace.
    pub lower: Option<u32>,
    pub kind: LinkKind,
    /// Its bond sends and receives through it.
    pub is_active_member: bool,
    pub has_carrier: bool,
    /// How often the carrier has come or gone.
    pub carrier_changes: u32,
    pub is_promiscuous: bool,
    pub has_xdp_program: bool,
    /// One that can hold packets back. No event announces a change.
    pub has_qdisc: bool,
    /// A multi-queue TUN device that some process has open.
    pub has_open_queues: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    #[default]
    Other,
    /// It has an id if its frames differ from others by nothing but an 802.1Q tag with that id.
    Vlan(Option<u16>),
    Bond {
        /// Each flow keeps to one active member, and all members have the bond's MAC.
        is_by_flow: bool,
        by_ports: bool,
    },
    Bridge,
    Vrf,
    /// An ipvlan or macvlan, which takes some of the frames of the device beneath it.
    Tenant,
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let mut link = Self {
            index: message.header.index,
            is_up: message.header.flags.contains(LinkFlags::Up),
            has_carrier: message.header.flags.contains(LinkFlags::Running),
            ..Self::default()
        };
        let is_ethernet = message.header.link_layer_type == LinkLayerType::Ether;
        let mut lower_is_elsewhere = false;
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::IfAlias(alias) => link.alias = alias,
                LinkAttribute::PropList(properties) => {
                    let name = |it| {
                        if let Prop::AltIfName(name) = it {
                            Some(name)
                        } else {
                            None
                        }
                    };
                    link.other_names = properties.into_iter().filter_map(name).collect();
                }
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::MaxMtu(mtu) => link.max_mtu = mtu,
                LinkAttribute::CarrierChanges(count) => link.carrier_changes = count,
                LinkAttribute::Promiscuity(count) => link.is_promiscuous = count > 0,
                LinkAttribute::Qdisc(kind) => link.has_qdisc = kind != "noqueue" && kind != "noop",
                LinkAttribute::Stats64(stats) => link.tx_dropped = stats.tx_dropped,
                LinkAttribute::Address(mac) if is_ethernet => link.mac = mac.try_into().ok(),
                LinkAttribute::Controller(master) => link.master = Some(master),
                LinkAttribute::Link(index) => link.lower = Some(index),
                LinkAttribute::LinkNetNsId(_) => lower_is_elsewhere = true,
                LinkAttribute::LinkInfo(infos) => infos.iter().for_each(|it| link.read_info(it)),
                LinkAttribute::Xdp(xdp) => {
                    link.has_xdp_program = !xdp.contains(&LinkXdp::Attached(XdpAttached::None));
                }
                _ => {}
            }
        }
        link.lower = link.lower.filter(|_| !lower_is_elsewhere);
        link
    }
}

impl Link {
    /// As it is now. `None` also if Linux cannot be asked.
    pub fn named(name: &str) -> Option<Self> {
        Netlink::open().ok()?.link_named(name).ok()?
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name == name || self.other_names.iter().any(|other| other == name)
    }

    fn read_info(&mut self, info: &LinkInfo) {
        use InfoKind::{Bridge, IpVlan, IpVtap, MacVlan, MacVtap, Vrf};
        match info {
            LinkInfo::Kind(Bridge) => self.kind = LinkKind::Bridge,
            LinkInfo::Kind(Vrf) => self.kind = LinkKind::Vrf,
            LinkInfo::Kind(IpVlan | IpVtap | MacVlan | MacVtap) => self.kind = LinkKind::Tenant,
            LinkInfo::Data(InfoData::Vlan(vlan)) => self.kind = LinkKind::Vlan(plain_id(vlan)),
            LinkInfo::Data(InfoData::Bond(bond)) => self.kind = bond_kind(bond),
            LinkInfo::Data(InfoData::Tun(tun)) => {
                self.has_open_queues = tun.iter().any(counts_queues)
            }
            LinkInfo::PortData(InfoPortData::BondPort(member)) => {
                self.is_active_member = member
                    .contains(&InfoBondPort::BondPortState(BondPortState::Active))
                    && member.contains(&InfoBondPort::MiiStatus(MiiStatus::Up));
            }
            _ => {}
        }
    }
}

/// Whether this is `IFLA_TUN_NUM_QUEUES` or `IFLA_TUN_NUM_DISABLED_QUEUES`, and above zero.
fn counts_queues(attribute: &impl Nla) -> bool {
    let mut value = vec![0; attribute.value_len()];
    attribute.emit_value(&mut value);
    matches!(attribute.kind(), 8 | 9) && value.iter().any(|&byte| byte != 0)
}

fn plain_id(vlan: &[InfoVlan]) -> Option<u16> {
    let sets_priorities = |it: &InfoVlan| matches!(it, InfoVlan::EgressQos(map) if !map.is_empty());
    let is_plain = vlan.contains(&InfoVlan::Protocol(VlanProtocol::Ieee8021Q))
        && !vlan.iter().any(sets_priorities);
    vlan.iter().find_map(|info| match *info {
        // Linux takes a frame with id 0 for one without a tag.
        InfoVlan::Id(id) if is_plain && id != 0 => Some(id),
        _ => None,
    })
}

fn bond_kind(bond: &[InfoBond]) -> LinkKind {
    use BondMode::{ActiveBackup, BalanceXor, Ieee8023Ad};
    use BondXmitHashPolicy::{Encap34, Layer34};
    let has = |info| bond.contains(&info);
    LinkKind::Bond {
        is_by_flow: [ActiveBackup, BalanceXor, Ieee8023Ad]
            .map(InfoBond::Mode)
            .into_iter()
            .any(has),
        by_ports: [Layer34, Encap34]
            .map(InfoBond::XmitHashPolicy)
            .into_iter()
            .any(has),
    }
}

fn message(index: u32, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    (message.header.index, message.attributes) = (index, attributes);
    message
}

impl Netlink {
    pub fn links(&mut self) -> io::Result<Vec<Link>> {
        self.dump(GetLink(LinkMessage::default()), |answer| match answer {
            NewLink(link) => Some(link.into()),
            _ => None,
        })
    }

    pub fn link_named(&mut self, name: &str) -> io::Result<Option<Link>> {
        let request = message(0, vec![LinkAttribute::IfName(name.into())]);
        match self.request(GetLink(request), 0) {
            Ok(Some(NewLink(link))) => Ok(Some(link.into())),
            Err(error) if error.raw_os_error() != Some(libc::ENODEV) => Err(error),
            _ => Ok(None),
        }
    }

    pub(crate) fn set_alias(&mut self, index: u32, alias: &str) -> io::Result<()> {
        let request = message(index, vec![LinkAttribute::IfAlias(alias.into())]);
        self.request(SetLink(request), 0).map(drop)
    }

    /// Like a kernel WireGuard device, it gets no multicast flag and no link-local address, and so
    /// sends nothing of its own accord.
    pub(crate) fn prepare_tunnel(&mut self, index: u32, mtu: u16, queue: u32) -> io::Result<()> {
        // A new TUN device has joined IPv6's all-routers group, and would report that. An MTU
        // too small for IPv6 makes Linux forget it, and the device's IPv6 settings too.
        let settings = vec![
            LinkAttribute::Mtu(IPV6_MIN_MTU - 1),
            LinkAttribute::TxQueueLen(queue),
        ];
        let mut forget = message(index, settings);
        forget.header.change_mask = LinkFlags::Multicast;
        self.request(SetLink(forget), 0)?;
        self.set_tunnel_mtu(index, IPV6_MIN_MTU - 1, mtu)
    }

    /// A device that regains IPv6 has the default settings again, and would get a link-local address.
    pub(crate) fn set_tunnel_mtu(&mut self, index: u32, old: u32, new: u16) -> io::Result<()> {
        self.set_mtu(index, new)?;
        if old >= IPV6_MIN_MTU {
            return Ok(());
        }
        let silent = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        let silent = message(index, vec![LinkAttribute::AfSpecUnspec(vec![silent])]);
        // Fails where the device has no IPv6, and then it is silent anyway.
        let _ = self.request(SetLink(silent), 0);
        Ok(())
    }

    pub(crate) fn set_up(&mut self, index: u32) -> io::Result<()> {
        let mut up = message(index, Vec::new());
        (up.header.flags, up.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        self.request(SetLink(up), 0).map(drop)
    }

    fn set_mtu(&mut self, index: u32, mtu: u16) -> io::Result<()> {
        let request = message(index, vec![LinkAttribute::Mtu(mtu.into())]);
        self.request(SetLink(request), 0).map(drop)
    }

    pub(crate) fn set_carrier(&mut self, index: u32, is_on: bool) -> io::Result<()> {
        let request = message(index, vec![LinkAttribute::Carrier(is_on.into())]);
        self.request(SetLink(request), 0).map(drop)
    }

    pub(crate) fn delete_link(&mut self, index: u32) -> io::Result<()> {
        self.delete(DelLink(message(index, Vec::new())))
    }
}
