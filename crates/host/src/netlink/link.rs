//! Reads and changes network devices.

use std::io;

use netlink_packet_core::Nla;
use netlink_packet_route::RouteNetlinkMessage::{DelLink, GetLink, NewLink, SetLink};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, BondMode, BondPortState, BondXmitHashPolicy, In6AddrGenMode,
    InfoBond, InfoBondPort, InfoData, InfoKind, InfoPortData, InfoVlan, LinkAttribute, LinkFlags,
    LinkInfo, LinkLayerType, LinkMessage, LinkXdp, MiiStatus, Prop, VlanProtocol, XdpAttached,
};
use tightwire_packet::ethernet::Mac;

use super::{BridgePortSettings, BridgeSettings, BridgeVlans, Netlink, nla_value};

const IFLA_TUN_NUM_QUEUES: u16 = 8;
const IFLA_TUN_NUM_DISABLED_QUEUES: u16 = 9;
/// Below this, Linux turns IPv6 off on a device.
pub(crate) const IPV6_MIN_MTU: u32 = 1280;

#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub other_names: Vec<String>,
    pub alias: String,
    pub mtu: u32,
    /// The largest MTU that the device accepts, or zero if the driver does not report it.
    pub max_mtu: u32,
    /// `None` unless the device is Ethernet.
    pub mac: Option<Mac>,
    pub is_up: bool,
    /// The device's count of packets dropped on transmit. No event announces a change.
    pub tx_dropped: u64,
    /// The bridge, bond or VRF that the device belongs to.
    pub master: Option<u32>,
    /// The device that this one is stacked on, if both are in the same namespace.
    pub lower: Option<u32>,
    pub kind: LinkKind,
    /// The device is a bond member through which the bond sends and receives.
    pub is_active_member: bool,
    pub has_carrier: bool,
    /// How often the carrier has come or gone.
    pub carrier_changes: u32,
    pub is_promiscuous: bool,
    pub has_xdp_program: bool,
    /// The device has a qdisc that can queue packets. No event announces a change.
    pub has_qdisc: bool,
    /// The device is a multi-queue TUN device that some process has open.
    pub has_open_queues: bool,
    /// The device is neither a NIC nor a veth. It may be a tap or a VXLAN, for instance.
    pub is_software: bool,
    /// Present if the device is a bridge.
    pub bridge: Option<BridgeSettings>,
    /// Present if the device is a member of a bridge.
    pub bridge_port: Option<BridgePortSettings>,
    /// The VLANs of a bridge or of its member. Only [`Netlink::links_by_index`] reads them.
    pub bridge_vlans: Vec<BridgeVlans>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    #[default]
    Other,
    /// Has the VLAN id, unless the VLAN does more than add a plain 802.1Q tag.
    Vlan(Option<u16>),
    Bond {
        /// Each flow stays on one active member, and all members have the bond's MAC.
        is_by_flow: bool,
        /// The transmit hash includes the TCP and UDP ports.
        by_ports: bool,
    },
    Bridge,
    Vrf,
    /// An ipvlan or macvlan, which takes some of its lower device's frames.
    MacOrIpVlan,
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
        let mut is_lower_foreign = false;
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::IfAlias(alias) => link.alias = alias,
                LinkAttribute::PropList(properties) => {
                    let name = |property| match property {
                        Prop::AltIfName(name) => Some(name),
                        _ => None,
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
                LinkAttribute::LinkNetNsId(_) => is_lower_foreign = true,
                LinkAttribute::LinkInfo(infos) => infos.iter().for_each(|it| link.read_info(it)),
                LinkAttribute::Xdp(xdp) => {
                    link.has_xdp_program = !xdp.contains(&LinkXdp::Attached(XdpAttached::None));
                }
                _ => {}
            }
        }
        link.lower = link.lower.filter(|_| !is_lower_foreign);
        link
    }
}

impl Link {
    /// Reads the device's current state. Returns `None` also if netlink fails.
    pub fn named(name: &str) -> Option<Self> {
        Netlink::open().ok()?.link_named(name).ok()?
    }

    /// Whether Linux says that no device has this index. Returns false if netlink fails.
    pub fn is_gone(index: u32) -> bool {
        Netlink::open().is_ok_and(|mut netlink| matches!(netlink.link_at(index), Ok(None)))
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name == name || self.other_names.iter().any(|other| other == name)
    }

    fn read_info(&mut self, info: &LinkInfo) {
        use InfoKind::{Bridge, IpVlan, IpVtap, MacVlan, MacVtap, Veth, Vrf};
        self.is_software |= matches!(info, LinkInfo::Kind(kind) if *kind != Veth);
        match info {
            LinkInfo::Kind(Bridge) => self.kind = LinkKind::Bridge,
            LinkInfo::Kind(Vrf) => self.kind = LinkKind::Vrf,
            LinkInfo::Kind(IpVlan | IpVtap | MacVlan | MacVtap) => {
                self.kind = LinkKind::MacOrIpVlan
            }
            LinkInfo::Data(InfoData::Vlan(vlan)) => self.kind = LinkKind::Vlan(plain_id(vlan)),
            LinkInfo::Data(InfoData::Bond(bond)) => self.kind = bond_kind(bond),
            LinkInfo::Data(InfoData::Bridge(bridge)) => {
                self.bridge = Some(BridgeSettings::read(bridge));
            }
            LinkInfo::PortData(InfoPortData::BridgePort(port)) => {
                self.bridge_port = Some(BridgePortSettings::read(port));
            }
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

/// Whether the attribute is a count of TUN queues above zero.
fn counts_queues(attribute: &impl Nla) -> bool {
    [IFLA_TUN_NUM_QUEUES, IFLA_TUN_NUM_DISABLED_QUEUES].contains(&attribute.kind())
        && nla_value(attribute).iter().any(|&byte| byte != 0)
}

fn plain_id(vlan: &[InfoVlan]) -> Option<u16> {
    let sets_priorities = |it: &InfoVlan| matches!(it, InfoVlan::EgressQos(map) if !map.is_empty());
    let is_plain = vlan.contains(&InfoVlan::Protocol(VlanProtocol::Ieee8021Q))
        && !vlan.iter().any(sets_priorities);
    vlan.iter().find_map(|info| match *info {
        // Linux treats a frame with VLAN id 0 as untagged.
        InfoVlan::Id(id) if is_plain && id != 0 => Some(id),
        _ => None,
    })
}

fn bond_kind(bond: &[InfoBond]) -> LinkKind {
    use BondMode::{ActiveBackup, BalanceXor, Ieee8023Ad};
    use BondXmitHashPolicy::{Encap34, Layer34};
    let has_mode = |mode| bond.contains(&InfoBond::Mode(mode));
    let has_policy = |policy| bond.contains(&InfoBond::XmitHashPolicy(policy));
    LinkKind::Bond {
        is_by_flow: has_mode(ActiveBackup) || has_mode(BalanceXor) || has_mode(Ieee8023Ad),
        by_ports: has_policy(Layer34) || has_policy(Encap34),
    }
}

fn message(index: u32, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    (message.header.index, message.attributes) = (index, attributes);
    message
}

impl Netlink {
    pub fn links(&mut self) -> io::Result<Vec<Link>> {
        self.dump(GetLink(LinkMessage::default()), |reply| match reply {
            NewLink(link) => Some(link.into()),
            _ => None,
        })
    }

    pub fn link_named(&mut self, name: &str) -> io::Result<Option<Link>> {
        self.link(message(0, vec![LinkAttribute::IfName(name.into())]))
    }

    pub(crate) fn link_at(&mut self, index: u32) -> io::Result<Option<Link>> {
        self.link(message(index, Vec::new()))
    }

    pub(super) fn link(&mut self, request: LinkMessage) -> io::Result<Option<Link>> {
        match self.request(GetLink(request), 0) {
            Ok(Some(NewLink(link))) => Ok(Some(link.into())),
            Err(error) if error.raw_os_error() != Some(libc::ENODEV) => Err(error),
            _ => Ok(None),
        }
    }

    pub(crate) fn set_alias(&mut self, index: u32, alias: &str) -> io::Result<()> {
        self.set_attribute(index, LinkAttribute::IfAlias(alias.into()))
    }

    /// Like a kernel WireGuard device, the tunnel's device gets no multicast flag and no link-local
    /// address, and so originates no packets.
    pub(crate) fn prepare_tunnel(&mut self, index: u32, mtu: u16, queue: u32) -> io::Result<()> {
        // A new TUN device has joined IPv6's all-routers group, and would send an MLD report. An
        // MTU too small for IPv6 makes Linux drop the membership and the device's IPv6 settings.
        let settings = vec![
            LinkAttribute::Mtu(IPV6_MIN_MTU - 1),
            LinkAttribute::TxQueueLen(queue),
        ];
        let mut forget = message(index, settings);
        forget.header.change_mask = LinkFlags::Multicast;
        self.request(SetLink(forget), 0)?;
        self.set_tunnel_mtu(index, IPV6_MIN_MTU - 1, mtu)
    }

    pub(crate) fn set_mtu(&mut self, index: u32, mtu: u32) -> io::Result<()> {
        self.set_attribute(index, LinkAttribute::Mtu(mtu))
    }

    /// Sets the MTU. A device that regains IPv6 by that is kept from getting a link-local address.
    pub(crate) fn set_tunnel_mtu(&mut self, index: u32, old: u32, new: u16) -> io::Result<()> {
        self.set_mtu(index, new.into())?;
        if old >= IPV6_MIN_MTU {
            return Ok(());
        }
        let no_address = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        // This fails if the device has no IPv6, and then it gets no such address anyway.
        let _ = self.set_attribute(index, LinkAttribute::AfSpecUnspec(vec![no_address]));
        Ok(())
    }

    pub(crate) fn set_up(&mut self, index: u32) -> io::Result<()> {
        let mut up = message(index, Vec::new());
        (up.header.flags, up.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        self.change(SetLink(up), 0)
    }

    fn set_attribute(&mut self, index: u32, attribute: LinkAttribute) -> io::Result<()> {
        self.change(SetLink(message(index, vec![attribute])), 0)
    }

    pub(crate) fn set_carrier(&mut self, index: u32, is_on: bool) -> io::Result<()> {
        self.set_attribute(index, LinkAttribute::Carrier(is_on.into()))
    }

    pub(crate) fn delete_link(&mut self, index: u32) -> io::Result<()> {
        self.delete(DelLink(message(index, Vec::new())))
    }
}
