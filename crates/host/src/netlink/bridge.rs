//! The settings of bridges and of their ports, and their VLANs.

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use netlink_packet_core::{
    DefaultNla, Emitable, NLA_HEADER_SIZE, NetlinkSerializable, NlasIterator,
};
use netlink_packet_route::link::{
    BridgeBooleanOptionFlags, BridgePortState, InfoBridge, InfoBridgePort, VlanProtocol,
};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::{Channel, Link, Netlink, find_nla};

// From `linux/rtnetlink.h` and `linux/if_bridge.h`. netlink-packet-route lacks these messages.
pub(crate) const RTNLGRP_BRVLAN: u32 = 33;
const RTM_GETVLAN: u16 = 114;
/// The size of `struct br_vlan_msg`, which has the family and, in its second half, the device.
const BR_VLAN_MSG: usize = 8;
const BRIDGE_VLANDB_DUMP_FLAGS: u16 = 1;
const BRIDGE_VLANDB_DUMPF_STATS: u32 = 1;
const BRIDGE_VLANDB_ENTRY: u16 = 1;
const BRIDGE_VLANDB_ENTRY_INFO: u16 = 1;
const BRIDGE_VLANDB_ENTRY_RANGE: u16 = 2;
const BRIDGE_VLANDB_ENTRY_STATE: u16 = 3;
const BRIDGE_VLAN_INFO_PVID: u16 = 1 << 1;
const BRIDGE_VLAN_INFO_UNTAGGED: u16 = 1 << 2;
const BR_STATE_FORWARDING: u8 = 3;

#[derive(Clone, Copy, Debug, Default)]
pub struct BridgeSettings {
    pub filters_vlans: bool,
    /// The bridge's VLANs are 802.1ad.
    pub has_service_vlans: bool,
    /// How long the bridge remembers a silent host. With zero it learns nothing.
    pub ageing_time: Duration,
    /// br_netfilter serves this bridge, whatever the sysctls say.
    pub calls_iptables: bool,
    /// The entries for the bridge's own MACs are in VLAN 0, and hold for all VLANs.
    pub has_shared_local_entries: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct BridgePortSettings {
    /// The port's STP state is forwarding.
    pub is_forwarding: bool,
    pub learns: bool,
    /// The port maps VLANs to tunnel ids.
    pub has_vlan_tunnels: bool,
}

/// Consecutive VLANs of a bridge port, or of the bridge's own device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BridgeVlans {
    pub ids: RangeInclusive<u16>,
    /// Untagged frames enter the bridge in this VLAN.
    pub is_pvid: bool,
    /// Frames leave the bridge without a tag.
    pub is_untagged: bool,
    /// The state that per-VLAN STP or MST has set is forwarding.
    pub is_forwarding: bool,
}

impl BridgeSettings {
    pub(super) fn read(attributes: &[InfoBridge]) -> Self {
        let mut bridge = Self::default();
        for attribute in attributes {
            match attribute {
                &InfoBridge::VlanFiltering(is_on) => bridge.filters_vlans = is_on,
                &InfoBridge::VlanProtocol(protocol) => {
                    bridge.has_service_vlans = protocol != VlanProtocol::Ieee8021Q;
                }
                &InfoBridge::AgeingTime(time) => bridge.ageing_time = from_clock_t(time),
                InfoBridge::NfCallIpTables(true) | InfoBridge::NfCallIp6Tables(true) => {
                    bridge.calls_iptables = true;
                }
                InfoBridge::MultiBoolOpt(options) => {
                    bridge.has_shared_local_entries =
                        (options.value).contains(BridgeBooleanOptionFlags::FdbLocalVlan0);
                }
                _ => {}
            }
        }
        bridge
    }
}

impl BridgePortSettings {
    pub(super) fn read(attributes: &[InfoBridgePort]) -> Self {
        Self {
            is_forwarding: attributes.contains(&InfoBridgePort::State(BridgePortState::Forwarding)),
            learns: attributes.contains(&InfoBridgePort::Learning(true)),
            has_vlan_tunnels: attributes.contains(&InfoBridgePort::VlanTunnel(true)),
        }
    }
}

/// Netlink gives a bridge's times in hundredths of a second.
pub(super) fn from_clock_t(ticks: u32) -> Duration {
    Duration::from_millis(10 * u64::from(ticks))
}

impl Link {
    /// The entry for this VLAN of a bridge or a bridge port, if frames may pass in that VLAN.
    pub fn forwarding_vlan(&self, id: u16) -> Option<&BridgeVlans> {
        (self.bridge_vlans.iter()).find(|it| it.ids.contains(&id) && it.is_forwarding)
    }

    /// For a bridge: the VLAN of its forwarding database for a frame that this host sends with
    /// `tag`. That is zero without VLAN filtering, and `None` if the bridge drops the frame.
    pub fn fdb_vlan(&self, tag: Option<u16>) -> Option<u16> {
        if !self.bridge?.filters_vlans {
            return Some(0);
        }
        let pvid = || Some(*self.bridge_vlans.iter().find(|it| it.is_pvid)?.ids.start());
        tag.or_else(pvid)
            .filter(|&id| self.forwarding_vlan(id).is_some())
    }
}

impl Netlink {
    /// Returns the devices by index. Unlike [`Self::links`], this fills in their bridge VLANs.
    pub fn links_by_index(&mut self) -> io::Result<BTreeMap<u32, Link>> {
        let mut links = BTreeMap::from_iter(self.links()?.into_iter().map(|it| (it.index, it)));
        if (links.values()).any(|link| link.bridge.is_some_and(|it| it.filters_vlans)) {
            let mut channel = Channel::new(NETLINK_ROUTE);
            add_vlans(&mut channel, GetVlans::InRanges, &mut links)?;
            let doubtful = links.values().filter(|it| may_lack_vlans(it));
            for device in Vec::from_iter(doubtful.map(|it| it.index)) {
                links.entry(device).and_modify(|it| it.bridge_vlans.clear());
                match add_vlans(&mut channel, GetVlans::Singly(device), &mut links) {
                    // The device has just left, or left its bridge, and an event follows.
                    Err(error)
                        if matches!(error.raw_os_error(), Some(libc::ENODEV | libc::EINVAL)) => {}
                    outcome => outcome?,
                }
            }
        }
        Ok(links)
    }
}

/// Of a range that starts with the PVID, Linux may report only the PVID.
fn may_lack_vlans(link: &Link) -> bool {
    let has = |id| link.bridge_vlans.iter().any(|it| it.ids.contains(&id));
    (link.bridge_vlans.iter()).any(|it| it.is_pvid && !has(it.ids.end().wrapping_add(1)))
}

fn add_vlans(
    channel: &mut Channel,
    request: GetVlans,
    links: &mut BTreeMap<u32, Link>,
) -> io::Result<()> {
    channel.for_each(request, |message| {
        if let Some((device, vlans)) = read_vlans(message)
            && let Some(link) = links.get_mut(&device)
        {
            link.bridge_vlans.extend(vlans);
        }
    })
}

enum GetVlans {
    /// The VLANs of all bridges and their ports.
    InRanges,
    /// The VLANs of one device. Asking for their statistics keeps Linux from forming ranges.
    Singly(u32),
}

impl NetlinkSerializable for GetVlans {
    fn message_type(&self) -> u16 {
        RTM_GETVLAN
    }

    fn buffer_len(&self) -> usize {
        BR_VLAN_MSG + NLA_HEADER_SIZE + size_of::<u32>()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let (device, flags) = match *self {
            Self::InRanges => (0, 0),
            Self::Singly(device) => (device, BRIDGE_VLANDB_DUMPF_STATS),
        };
        let header = [[libc::AF_BRIDGE as u8, 0, 0, 0], device.to_ne_bytes()];
        buffer[..BR_VLAN_MSG].copy_from_slice(header.as_flattened());
        DefaultNla::new(BRIDGE_VLANDB_DUMP_FLAGS, flags.to_ne_bytes().into())
            .emit(&mut buffer[BR_VLAN_MSG..]);
    }
}

/// Returns the device's index and VLANs. A VLAN that cannot be read is left out, and so to Linux.
fn read_vlans(message: &[u8]) -> Option<(u32, Vec<BridgeVlans>)> {
    let (header, attributes) = message.split_first_chunk::<BR_VLAN_MSG>()?;
    let attributes = NlasIterator::new(attributes).map_while(Result::ok);
    let entries = attributes.filter(|it| it.kind() == BRIDGE_VLANDB_ENTRY);
    let vlans = entries.filter_map(|entry| {
        let length = usize::from(entry.length());
        read_entry(entry.into_inner().get(NLA_HEADER_SIZE..length)?)
    });
    Some((u32::from_ne_bytes(*header.last_chunk()?), vlans.collect()))
}

fn read_entry(entry: &[u8]) -> Option<BridgeVlans> {
    let number = |bytes: &[u8]| bytes.first_chunk().copied().map(u16::from_ne_bytes);
    let info = find_nla(entry, BRIDGE_VLANDB_ENTRY_INFO)?;
    let (flags, first) = (number(info)?, number(info.get(2..)?)?);
    let last = find_nla(entry, BRIDGE_VLANDB_ENTRY_RANGE).map_or(Some(first), number)?;
    (first != 0).then_some(BridgeVlans {
        ids: first..=last,
        is_pvid: flags & BRIDGE_VLAN_INFO_PVID != 0,
        is_untagged: flags & BRIDGE_VLAN_INFO_UNTAGGED != 0,
        is_forwarding: find_nla(entry, BRIDGE_VLANDB_ENTRY_STATE)? == [BR_STATE_FORWARDING],
    })
}

#[cfg(test)]
mod fuzz {
    use tightwire_fuzz::fuzz;

    use super::*;

    fn nla(kind: u16, value: &[u8]) -> Vec<u8> {
        let attribute = DefaultNla::new(kind, value.into());
        let mut bytes = vec![0; attribute.buffer_len()];
        attribute.emit(&mut bytes);
        bytes
    }

    #[test]
    fn bridge_vlans() {
        let info = [BRIDGE_VLAN_INFO_UNTAGGED, 10].map(u16::to_ne_bytes);
        let entry = [
            nla(BRIDGE_VLANDB_ENTRY_INFO, info.as_flattened()),
            nla(BRIDGE_VLANDB_ENTRY_RANGE, &12_u16.to_ne_bytes()),
            nla(BRIDGE_VLANDB_ENTRY_STATE, &[BR_STATE_FORWARDING]),
        ];
        let entry = nla(BRIDGE_VLANDB_ENTRY, &entry.concat());
        let sample = [&[7, 0, 0, 0], &5_u32.to_ne_bytes(), &entry[..]].concat();
        let expected = BridgeVlans {
            ids: 10..=12,
            is_pvid: false,
            is_untagged: true,
            is_forwarding: true,
        };
        assert_eq!(read_vlans(&sample), Some((5, vec![expected])));
        fuzz(10_000, &[sample], |input| {
            let vlans = read_vlans(input).unwrap_or_default().1;
            assert!(vlans.iter().all(|it| !it.ids.contains(&0)));
            !vlans.is_empty()
        });
    }
}
