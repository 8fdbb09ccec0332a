//! Finds the VLANs, ipvlans and macvlans in other network namespaces that sit on our devices.
//!
//! Linux lists no upper device across namespaces, so each namespace that has an id in ours is read.
//! A namespace gets that id when a device is moved there or a veth leads there.

use std::collections::{BTreeMap, BTreeSet};

use netlink_packet_route::RouteNetlinkMessage::{GetLink, GetNsId, NewLink, NewNsId};
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use tightwire_packet::ethernet::Mac;

use super::{Link, LinkKind, Netlink};

/// Further namespaces are not read.
const MAX_NAMESPACES: usize = 4096;

/// A device's namespace id and its index there. `None` is our own namespace.
type DeviceId = (Option<i32>, u32);

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ForeignUppers {
    /// Our devices that carry a VLAN of another namespace, or whose veth peer carries any VLAN or
    /// is bridged to a possible trunk.
    pub vlan_trunks: BTreeSet<u32>,
    /// Our devices that carry a VLAN of another namespace, each with that VLAN's id if it is plain.
    pub vlans: BTreeSet<(u32, Option<u16>)>,
    /// Our devices that carry an ipvlan or macvlan, each with that upper device's MAC.
    pub upper_macs: BTreeSet<(u32, Mac)>,
}

/// A device of any namespace.
struct Stacked {
    kind: LinkKind,
    mac: Option<Mac>,
    /// The lower device, or a veth's peer.
    lower: Option<DeviceId>,
    /// The index of the device's bridge or bond, in the device's namespace.
    master: Option<u32>,
}

impl ForeignUppers {
    /// `ours` has this namespace's devices. A namespace that cannot be read is skipped.
    pub fn find(ours: &BTreeMap<u32, Link>) -> Self {
        let own = |link: &Link| Stacked {
            kind: link.kind,
            mac: link.mac,
            lower: link.lower.map(|index| (None, index)),
            master: link.master,
        };
        let mut all = BTreeMap::from_iter(ours.values().map(|it| ((None, it.index), own(it))));
        if let Ok(mut netlink) = Netlink::open() {
            all.extend(netlink.foreign_devices());
        }
        Self::among(&all)
    }

    fn among(all: &BTreeMap<DeviceId, Stacked>) -> Self {
        let mut found = Self::default();
        let if_ours = |(namespace, index): DeviceId| namespace.is_none().then_some(index);
        // A bridge's NICs, bonds and taps may bring tagged frames, which the bridge forwards as is.
        let uplinks = all.iter().filter(|(_, device)| device.lower.is_none());
        let trunked = uplinks.filter_map(|(&(namespace, _), it)| Some((namespace, it.master?)));
        let trunked = BTreeSet::from_iter(trunked);
        for (&(namespace, _), device) in all {
            let Some(lower) = device.lower else { continue };
            if (device.master).is_some_and(|bridge| trunked.contains(&(namespace, bridge))) {
                let veth = if_ours(lower).filter(|_| device.kind == LinkKind::Other);
                found.vlan_trunks.extend(veth);
            }
            let beneath = if_ours(lower).filter(|_| namespace.is_some());
            match device.kind {
                LinkKind::MacOrIpVlan => found.upper_macs.extend(beneath.zip(device.mac)),
                LinkKind::Vlan(id) => {
                    found.vlans.extend(beneath.map(|device| (device, id)));
                    let veth = all.get(&lower).filter(|it| it.kind == LinkKind::Other);
                    let peer = veth.and_then(|it| if_ours(it.lower?));
                    found.vlan_trunks.extend(beneath.into_iter().chain(peer));
                }
                _ => {}
            }
        }
        found
    }
}

impl Netlink {
    fn foreign_devices(&mut self) -> Vec<(DeviceId, Stacked)> {
        let ids = self.dump(GetNsId(NsidMessage::default()), namespace_id);
        let mut messages = Vec::new();
        for id in ids.unwrap_or_default().into_iter().take(MAX_NAMESPACES) {
            let mut request = LinkMessage::default();
            request.attributes.push(LinkAttribute::IfNetnsId(id));
            let links = self.dump(GetLink(request), |reply| match reply {
                NewLink(link) => Some((id, link)),
                _ => None,
            });
            messages.extend(links.unwrap_or_default());
        }
        // Requested last, since Linux gives our namespace an id only once a reply above names it.
        let mut request = NsidMessage::default();
        let thread = rustix::thread::gettid().as_raw_pid().cast_unsigned();
        request.attributes.push(NsidAttribute::Pid(thread));
        let reply = self.request(GetNsId(request), 0);
        let own = reply.ok().flatten().and_then(namespace_id);
        messages.retain(|&(id, _)| Some(id) != own);
        let read = |(id, message)| read_device(id, message, own);
        messages.into_iter().map(read).collect()
    }
}

pub(super) fn namespace_id(reply: netlink_packet_route::RouteNetlinkMessage) -> Option<i32> {
    let NewNsId(message) = reply else {
        return None;
    };
    message.attributes.iter().find_map(|it| match *it {
        NsidAttribute::Id(id) if id >= 0 => Some(id),
        _ => None,
    })
}

/// `id` is the id of the device's namespace, and `own` is the id of ours.
fn read_device(id: i32, message: LinkMessage, own: Option<i32>) -> (DeviceId, Stacked) {
    let (mut lower, mut lower_id) = (None, id);
    for attribute in &message.attributes {
        match *attribute {
            LinkAttribute::Link(index) => lower = Some(index),
            LinkAttribute::LinkNetNsId(other) => lower_id = other,
            _ => {}
        }
    }
    let namespace = Some(lower_id).filter(|&it| Some(it) != own);
    let link = Link::from(message);
    let device = Stacked {
        kind: link.kind,
        mac: link.mac,
        lower: lower.map(|index| (namespace, index)),
        master: link.master,
    };
    ((Some(id), link.index), device)
}
