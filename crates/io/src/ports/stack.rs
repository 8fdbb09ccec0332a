//! Finds the devices that a port covers, and the NICs beneath them.
//!
//! A port may name a NIC, a bond, a VLAN or a bridge. It covers that device and the devices above it.

use std::collections::BTreeMap;
use std::slice;

use tightwire_host::netlink::{Link, LinkKind};

use super::bridge::Bridged;

pub(super) type Links = BTreeMap<u32, Link>;

const NOT_A_PLAIN_VLAN: &str = "is not a plain 802.1Q VLAN without priorities";
const STACKED: &str = "is a kind of stacked device that is not accelerated";

/// A layer-3 device, with the devices beneath it. A bridge has one stack for each member.
#[derive(Clone)]
pub struct Stack<'a> {
    pub device: &'a Link,
    /// The tag of the frames that the NICs send.
    pub vlan: Option<u16>,
    /// The bond, or else the NIC.
    pub base: &'a Link,
    pub nics: Vec<&'a Link>,
    pub bridged: Option<Bridged<'a>>,
}

/// The devices that one port covers.
#[derive(Default)]
pub struct Port<'a> {
    pub stacks: Vec<Stack<'a>>,
    /// The NICs that the port covers. If the port names a member of a bond, the bond has more.
    pub nics: Vec<&'a Link>,
    /// The bridges among the port's devices, or beneath them.
    pub bridges: Vec<&'a Link>,
    /// Why one of the port's devices cannot be accelerated.
    pub refusal: Option<String>,
}

/// The host's devices.
pub(super) struct Host<'a> {
    pub links: &'a Links,
    /// The ipvlans and macvlans, and the devices that belong to a bond or to another NIC. There may
    /// be thousands of VLANs, so the few links that each must check are collected once.
    others: Vec<&'a Link>,
}

impl<'a> Port<'a> {
    pub fn find(links: &'a Links, name: &str) -> Self {
        let mut port = Self::default();
        let Some(named) = links.values().find(|link| link.is_named(name)) else {
            port.refusal = Some(format!("{} does not exist", name.escape_debug()));
            return port;
        };
        let host = Host::new(links);
        match bridge_at(links, named) {
            Some(bridge) => port.add_bridge(&host, bridge, named),
            None => port.add_nic_or_bond(&host, named),
        }
        port
    }

    /// `named` is the bridge, or a VLAN on it.
    fn add_bridge(&mut self, host: &Host<'a>, bridge: &'a Link, named: &'a Link) {
        let members = members_of(host.links, bridge).filter(|it| !is_virtual_member(it));
        let members: Vec<_> = members.filter_map(|it| host.stack(it).ok()).collect();
        if self.add_bridged(host, bridge, named, &members) {
            self.nics = members.into_iter().flat_map(|it| it.nics).collect();
            self.nics.sort_by_key(|it| it.index);
            self.nics.dedup_by_key(|it| it.index);
            if self.nics.is_empty() {
                self.refuse(
                    bridge,
                    "is a bridge without a member that can be accelerated",
                );
            }
        }
    }

    /// `named` may also be a VLAN on either.
    fn add_nic_or_bond(&mut self, host: &Host<'a>, named: &'a Link) {
        let base = bond_of(host.links, named).unwrap_or(named);
        for device in [base].into_iter().chain(vlans_on(host.links, base)) {
            let master = device.master.and_then(|index| host.links.get(&index));
            let bridge = master.filter(|it| it.kind == LinkKind::Bridge);
            let checked = bridge.map_or_else(|| host.check_layer_3(device), |_| Ok(()));
            let stack = match checked.and_then(|()| host.stack(device)) {
                Ok(stack) => stack,
                Err(why) => {
                    self.refusal.get_or_insert(why);
                    continue;
                }
            };
            let nics = match base.index == named.index {
                true => stack.nics.clone(),
                false => vec![named],
            };
            match bridge {
                Some(bridge)
                    if !self.add_bridged(host, bridge, bridge, slice::from_ref(&stack)) =>
                {
                    continue;
                }
                Some(_) => {}
                None => self.stacks.push(stack),
            }
            self.nics = nics;
        }
    }

    /// Adds the stacks of `top` and of the VLANs on it, through each of `members`. `top` is the
    /// bridge, or a VLAN on it. Returns whether any of these devices can be accelerated.
    fn add_bridged(
        &mut self,
        host: &Host<'a>,
        bridge: &'a Link,
        top: &'a Link,
        members: &[Stack<'a>],
    ) -> bool {
        let settings = bridge.bridge.unwrap_or_default();
        if settings.filters_vlans && settings.has_service_vlans {
            self.refuse(
                bridge,
                "is an 802.1ad bridge, and those are not accelerated",
            );
            return false;
        }
        let mut has_device = false;
        for device in [top].into_iter().chain(vlans_on(host.links, top)) {
            match host.check_on_bridge(device, bridge) {
                Ok(tag) => {
                    let stack = |member| Bridged::stack(device, tag, bridge, member);
                    self.stacks.extend(members.iter().filter_map(stack));
                    has_device = true;
                }
                Err(why) => drop(self.refusal.get_or_insert(why)),
            }
        }
        self.bridges.extend(has_device.then_some(bridge));
        has_device
    }

    fn refuse(&mut self, link: &Link, why: &str) {
        self.refusal = self.refusal.take().or(refuse::<()>(link, why).err());
    }
}

fn refuse<T>(link: &Link, why: &str) -> Result<T, String> {
    Err(format!("{} {why}", link.name.escape_debug()))
}

/// Each method fails with the reason why the fast path could not act exactly as Linux does.
impl<'a> Host<'a> {
    pub fn new(links: &'a Links) -> Self {
        let is_member = |link: &Link| {
            let master = link.master.and_then(|index| links.get(&index));
            master.is_some_and(|it| matches!(it.kind, LinkKind::Bond { .. } | LinkKind::Other))
        };
        let is_relevant = |link: &&Link| link.kind == LinkKind::MacOrIpVlan || is_member(link);
        let others = links.values().filter(is_relevant).collect();
        Self { links, others }
    }

    /// Checks that the frames for the device's MAC go on to the host's own IP stack.
    fn check_layer_3(&self, device: &Link) -> Result<(), String> {
        if let Some(master) = device.master.and_then(|index| self.links.get(&index)) {
            let why = match master.kind {
                LinkKind::Bridge => "is in a second bridge, and that is not accelerated",
                LinkKind::Vrf => "is in a VRF, and VRFs are not accelerated",
                _ => "belongs to a kind of device that is not accelerated",
            };
            return refuse(device, why);
        }
        let is_upper =
            |it: &&&Link| it.kind == LinkKind::MacOrIpVlan && it.lower == Some(device.index);
        if (self.others.iter().filter(is_upper)).any(|upper| upper.mac == device.mac) {
            let why = "shares its MAC with an ipvlan or macvlan, so XDP cannot tell them apart";
            return refuse(device, why);
        }
        Ok(())
    }

    /// For the bridge itself or a VLAN above it. Returns the tag that the device gives its frames.
    fn check_on_bridge(&self, device: &Link, bridge: &Link) -> Result<Option<u16>, String> {
        self.check_layer_3(device)?;
        check_programs([device, bridge])?;
        match device.kind {
            LinkKind::Vlan(None) => refuse(device, NOT_A_PLAIN_VLAN),
            LinkKind::Vlan(_) if device.lower != Some(bridge.index) => refuse(device, STACKED),
            LinkKind::Vlan(id) => Ok(id),
            _ => Ok(None),
        }
    }

    /// Finds the NICs beneath a NIC, a bond or a VLAN on either.
    pub fn stack(&self, device: &'a Link) -> Result<Stack<'a>, String> {
        let (links, others) = (self.links, &self.others);
        let lower = device.lower.and_then(|index| links.get(&index));
        let (base, vlan) = match (device.kind, lower) {
            (LinkKind::Vlan(None), _) => return refuse(device, NOT_A_PLAIN_VLAN),
            (LinkKind::Vlan(id), Some(lower)) => (lower, id),
            (LinkKind::Vlan(_), None) => {
                return refuse(device, "is a VLAN on a device in another namespace");
            }
            _ => (device, None),
        };
        let nics = match base.kind {
            LinkKind::Bond {
                is_by_flow: true, ..
            } => {
                let is_member = |link: &&Link| link.master == Some(base.index);
                others.iter().copied().filter(is_member).collect()
            }
            LinkKind::Bond { .. } => {
                let why = "needs the bond mode active-backup, balance-xor or 802.3ad";
                return refuse(base, why);
            }
            _ if bond_of(links, base).is_some() => {
                return refuse(device, "is a VLAN on a single member of a bond");
            }
            _ => vec![base],
        };
        for nic in &nics {
            let why = match nic.kind {
                // hv_netvsc passes the program on to its VF, whose queues have no sockets.
                LinkKind::Other if others.iter().any(|it| it.master == Some(nic.index)) => {
                    "gets its frames through a lower device that is not accelerated, such as the \
                     VF of Azure's accelerated networking"
                }
                LinkKind::Other if nic.mac.is_some() => continue,
                LinkKind::Other => "is not Ethernet; PPPoE and tunnel devices are not accelerated",
                LinkKind::Bridge => {
                    "is a bridge beneath a second bridge, and that is not accelerated"
                }
                LinkKind::Vrf => "is a VRF, and VRFs are not accelerated",
                _ => STACKED,
            };
            return refuse(nic, why);
        }
        check_programs([device, base])?;
        if nics.is_empty() {
            return refuse(base, "is a bond without members");
        }
        Ok(Stack {
            device,
            vlan,
            base,
            nics,
            bridged: None,
        })
    }
}

/// A NIC needs no check, since it holds only one XDP program.
fn check_programs(links: [&Link; 2]) -> Result<(), String> {
    let has_program = |link: &&Link| link.kind != LinkKind::Other && link.has_xdp_program;
    (links.into_iter().find(has_program)).map_or(Ok(()), |link| {
        refuse(link, "has another XDP program, which must see its frames")
    })
}

impl<'a> Stack<'a> {
    /// The devices that the stack's packets pass. A device may be listed twice.
    pub(crate) fn layers(&self) -> impl Iterator<Item = u32> {
        let bridge = self.bridged.as_ref().map(|it| it.bridge.index);
        (self.lower_layers().chain(bridge)).chain([self.device.index])
    }

    /// The layers that differ among the stacks of one bridge.
    pub(crate) fn lower_layers(&self) -> impl Iterator<Item = u32> {
        let member = self.bridged.as_ref().map(|it| &it.member);
        let links = member.into_iter().chain([&self.base]).chain(&self.nics);
        links.map(|link| link.index)
    }

    /// The tags with which the device's frames arrive at the NICs.
    pub(crate) fn received_tags(&self) -> &[Option<u16>] {
        match &self.bridged {
            Some(bridged) => &bridged.received_tags,
            None => slice::from_ref(&self.vlan),
        }
    }

    /// The NICs that currently send and receive for the device.
    pub(crate) fn active_nics(&self) -> impl Iterator<Item = &'a Link> {
        let is_active =
            |nic: &&Link| nic.index == self.base.index || nic.is_active_member && nic.has_carrier;
        let is_up = |nic: &&Link| nic.is_up && self.base.is_up && self.device.is_up;
        self.nics.iter().copied().filter(is_active).filter(is_up)
    }
}

/// Returns the NICs of these ports, by interface index.
pub(crate) fn nics_beneath<'a>(links: &'a Links, ports: &[String]) -> BTreeMap<u32, &'a Link> {
    let nics = ports.iter().flat_map(|name| Port::find(links, name).nics);
    nics.map(|nic| (nic.index, nic)).collect()
}

pub(crate) fn vlans_on<'a>(
    links: &'a Links,
    base: &Link,
) -> impl Iterator<Item = &'a Link> + use<'a> {
    let base = Some(base.index);
    let is_on_it = move |link: &&Link| matches!(link.kind, LinkKind::Vlan(_)) && link.lower == base;
    links.values().filter(is_on_it)
}

pub(super) fn members_of<'a>(
    links: &'a Links,
    bridge: &Link,
) -> impl Iterator<Item = &'a Link> + use<'a> {
    let bridge = Some(bridge.index);
    links.values().filter(move |link| link.master == bridge)
}

/// Whether a port that names a bridge leaves this member out. A guest's tap, for instance, passes
/// GSO packets, and all NICs would be bound again whenever a guest starts.
pub(super) fn is_virtual_member(member: &Link) -> bool {
    member.kind == LinkKind::Other && member.is_software
}

/// The device itself if it is a bridge, or else the bridge that it is a VLAN on.
fn bridge_at<'a>(links: &'a Links, device: &'a Link) -> Option<&'a Link> {
    let bridge = match device.kind {
        LinkKind::Vlan(_) => links.get(&device.lower?)?,
        _ => device,
    };
    (bridge.kind == LinkKind::Bridge).then_some(bridge)
}

pub(super) fn bond_of<'a>(links: &'a Links, member: &Link) -> Option<&'a Link> {
    let master = links.get(&member.master?)?;
    matches!(master.kind, LinkKind::Bond { .. }).then_some(master)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nic_is_left_to_linux_while_it_has_a_vf_beneath_it() {
        let nic = |index, name: &str, master| {
            let link = Link {
                index,
                name: name.into(),
                master,
                mac: Some([2; 6]),
                ..Link::default()
            };
            (index, link)
        };
        let mut links = Links::from([nic(2, "eth0", None), nic(3, "enP1s1", Some(2))]);
        for name in ["eth0", "enP1s1"] {
            let port = Port::find(&links, name);
            assert!(port.nics.is_empty() && port.refusal.is_some());
        }
        assert!(Port::find(&links, "eth0").refusal.unwrap().contains("VF"));

        links.remove(&3);
        let port = Port::find(&links, "eth0");
        assert_eq!((port.nics.len(), port.refusal), (1, None));
    }
}
