//! Finds the devices that a port covers, and the NICs beneath them.
//!
//! A port may name a NIC, a bond or a VLAN. It covers that device and the devices above it.

use std::collections::BTreeMap;

use tightwire_host::netlink::{Link, LinkKind};

type Links = BTreeMap<u32, Link>;

/// A layer-3 device, with the devices beneath it.
pub struct Stack<'a> {
    pub device: &'a Link,
    pub vlan: Option<u16>,
    /// The bond or NIC beneath a VLAN, and otherwise the device itself.
    pub base: &'a Link,
    pub nics: Vec<&'a Link>,
}

/// The devices that one port covers.
#[derive(Default)]
pub struct Port<'a> {
    pub stacks: Vec<Stack<'a>>,
    /// The NICs that the port covers. If the port names a member of a bond, the bond has more.
    pub nics: Vec<&'a Link>,
    /// Why one of the port's devices cannot be accelerated.
    pub refusal: Option<String>,
}

impl<'a> Port<'a> {
    pub fn find(links: &'a Links, name: &str) -> Self {
        let Some(named) = links.values().find(|link| link.is_named(name)) else {
            let refusal = Some(format!("{} does not exist", name.escape_debug()));
            return Self {
                refusal,
                ..Self::default()
            };
        };
        let base = bond_of(links, named).unwrap_or(named);
        let mut port = Self::default();
        // There may be thousands of VLANs, so collect once the few links that each must check.
        let is_member = |link: &Link| {
            let master = link.master.and_then(|index| links.get(&index));
            master.is_some_and(|it| matches!(it.kind, LinkKind::Bond { .. } | LinkKind::Other))
        };
        let is_relevant = |link: &&Link| link.kind == LinkKind::MacOrIpVlan || is_member(link);
        let others: Vec<_> = links.values().filter(is_relevant).collect();
        for device in [base].into_iter().chain(vlans_on(links, base)) {
            match Stack::of(links, &others, device) {
                Ok(stack) => port.stacks.push(stack),
                Err(why) => drop(port.refusal.get_or_insert(why)),
            }
        }
        port.nics = match port.stacks.first() {
            Some(_) if base.index != named.index => vec![named],
            Some(stack) => stack.nics.clone(),
            None => Vec::new(),
        };
        port
    }
}

impl<'a> Stack<'a> {
    /// Fails with the reason why the fast path could not act exactly as Linux does. `others` has
    /// the host's ipvlans and macvlans, and the devices that belong to a bond or to another NIC.
    fn of(links: &'a Links, others: &[&'a Link], device: &'a Link) -> Result<Self, String> {
        let refuse = |link: &Link, why: &str| Err(format!("{} {why}", link.name.escape_debug()));
        if let Some(master) = device.master.and_then(|index| links.get(&index)) {
            let why = match master.kind {
                LinkKind::Bridge => "is in a bridge, and bridges are not accelerated",
                LinkKind::Vrf => "is in a VRF, and VRFs are not accelerated",
                _ => "belongs to a kind of device that is not accelerated",
            };
            return refuse(device, why);
        }
        let is_upper =
            |it: &&&Link| it.kind == LinkKind::MacOrIpVlan && it.lower == Some(device.index);
        if (others.iter().filter(is_upper)).any(|upper| upper.mac == device.mac) {
            let why = "shares its MAC with an ipvlan or macvlan, so XDP cannot tell them apart";
            return refuse(device, why);
        }
        let lower = device.lower.and_then(|index| links.get(&index));
        let (base, vlan) = match (device.kind, lower) {
            (LinkKind::Vlan(None), _) => {
                return refuse(device, "is not a plain 802.1Q VLAN without priorities");
            }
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
                LinkKind::Bridge => "is a bridge, and bridges are not accelerated",
                LinkKind::Vrf => "is a VRF, and VRFs are not accelerated",
                _ => "is a kind of stacked device that is not accelerated",
            };
            return refuse(nic, why);
        }
        let has_program = |link: &&Link| link.kind != LinkKind::Other && link.has_xdp_program;
        if let Some(link) = [device, base].into_iter().find(has_program) {
            return refuse(link, "has another XDP program, which must see its frames");
        }
        if nics.is_empty() {
            return refuse(base, "is a bond without members");
        }
        Ok(Self {
            device,
            vlan,
            base,
            nics,
        })
    }

    /// The devices that the stack's packets pass. A device may be listed twice.
    pub(crate) fn layers(&self) -> impl Iterator<Item = u32> {
        let links = [&self.device, &self.base].into_iter().chain(&self.nics);
        links.map(|link| link.index)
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

fn bond_of<'a>(links: &'a Links, member: &Link) -> Option<&'a Link> {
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
