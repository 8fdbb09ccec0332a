//! VLANs, ipvlans and macvlans in other network namespaces that get frames from our devices.
//!
//! Linux lists no upper device across namespaces, so each namespace that has an id in ours is read.
//! A namespace gets that id when a device is moved there or a veth leads there.

use std::collections::{BTreeMap, BTreeSet};

use netlink_packet_route::RouteNetlinkMessage::{GetLink, GetNsId, NewLink, NewNsId};
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use tightwire_packet::ethernet::Mac;

use super::{Link, LinkKind, Netlink};

/// The most namespaces that are read.
const MAX_NAMESPACES: usize = 4096;

/// A device's namespace, by its id in ours, and its index there. `None` is our own namespace.
type Place = (Option<i32>, u32);

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Elsewhere {
    /// Our devices that carry a VLAN of another namespace, or whose veth peer carries any VLAN or
    /// is bridged to a possible trunk.
    pub vlan_carriers: BTreeSet<u32>,
    /// Our devices beneath an ipvlan or macvlan, each with the MAC of that.
    pub tenants: BTreeSet<(u32, Mac)>,
}

/// A device of any namespace.
struct Stacked {
    kind: LinkKind,
    mac: Option<Mac>,
    /// The device beneath it, or its peer.
    lower: Option<Place>,
    /// The index of its bridge or bond, in its own namespace.
    master: Option<u32>,
}

impl Elsewhere {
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
            all.extend(netlink.devices_elsewhere());
        }
        Self::among(&all)
    }

    fn among(all: &BTreeMap<Place, Stacked>) -> Self {
        let mut found = Self::default();
        let if_ours = |(namespace, index): Place| namespace.is_none().then_some(index);
        // A bridge's NICs, bonds and taps may bring tagged frames, which it forwards as they are.
        let uplinks = all.iter().filter(|(_, device)| device.lower.is_none());
        let trunked = uplinks.filter_map(|(&(namespace, _), it)| Some((namespace, it.master?)));
        let trunked = BTreeSet::from_iter(trunked);
        for (&(namespace, _), device) in all {
            let Some(lower) = device.lower else { continue };
            if (device.master).is_some_and(|bridge| trunked.contains(&(namespace, bridge))) {
                let veth = if_ours(lower).filter(|_| device.kind == LinkKind::Other);
                found.vlan_carriers.extend(veth);
            }
            let beneath = if_ours(lower).filter(|_| namespace.is_some());
            match device.kind {
                LinkKind::Tenant => found.tenants.extend(beneath.zip(device.mac)),
                LinkKind::Vlan(_) => {
                    let veth = all.get(&lower).filter(|it| it.kind == LinkKind::Other);
                    let peer = veth.and_then(|it| if_ours(it.lower?));
                    found.vlan_carriers.extend(beneath.into_iter().chain(peer));
                }
                _ => {}
            }
        }
        found
    }
}

impl Netlink {
    fn devices_elsewhere(&mut self) -> Vec<(Place, Stacked)> {
        let ids = self.dump(GetNsId(NsidMessage::default()), namespace_id);
        let mut messages = Vec::new();
        for id in ids.unwrap_or_default().into_iter().take(MAX_NAMESPACES) {
            let mut request = LinkMessage::default();
            request.attributes.push(LinkAttribute::IfNetnsId(id));
            let links = self.dump(GetLink(request), |answer| match answer {
                NewLink(link) => Some((id, link)),
                _ => None,
            });
            messages.extend(links.unwrap_or_default());
        }
        // Asked last: Linux gives our namespace an id only when one of those answers names it.
        let mut request = NsidMessage::default();
        let thread = rustix::thread::gettid().as_raw_pid().cast_unsigned();
        request.attributes.push(NsidAttribute::Pid(thread));
        let answer = self.request(GetNsId(request), 0);
        let own = answer.ok().flatten().and_then(namespace_id);
        messages.retain(|&(id, _)| Some(id) != own);
        let read = |(id, message)| read_device(id, message, own);
        messages.into_iter().map(read).collect()
    }
}

fn namespace_id(answer: netlink_packet_route::RouteNetlinkMessage) -> Option<i32> {
    let NewNsId(message) = answer else {
        return None;
    };
    message.attributes.iter().find_map(|it| match *it {
        NsidAttribute::Id(id) if id >= 0 => Some(id),
        _ => None,
    })
}

/// `id` is that of the device's namespace, and `own` that of ours.
fn read_device(id: i32, message: LinkMessage, own: Option<i32>) -> (Place, Stacked) {
    let (mut lower, mut lower_id) = (None, id);
    for attribute in &message.attributes {
        match *attribute {
            LinkAttribute::Link(index) => lower = Some(index),
            LinkAttribute::LinkNetNsId(other) => lower_id = other,
            _ => {}
        }
    }
    let namespace = Some(lower_id).filter(|&it| Some(it) != own);
    let Link {
        index,
        kind,
        mac,
        master,
        ..
    } = message.into();
    let lower = lower.map(|index| (namespace, index));
    (
        (Some(id), index),
        Stacked {
            kind,
            mac,
            lower,
            master,
        },
    )
}
