//! Which devices a port stands for, and which NICs lie beneath them.
//!
//! A port may name any layer of NIC, bond and VLAN. It stands for that layer and those above it.

use std::collections::BTreeMap;

use tightwire_host::netlink::{Link, LinkKind};

type Links = BTreeMap<u32, Link>;

/// A device that routes lead through, with all beneath it.
pub struct Stack<'a> {
    pub device: &'a Link,
    pub vlan: Option<u16>,
    /// The bond or NIC beneath a VLAN, and otherwise the device itself.
    pub base: &'a Link,
    pub nics: Vec<&'a Link>,
}

/// What there is of one port.
#[derive(Default)]
pub struct Port<'a> {
    pub stacks: Vec<Stack<'a>>,
    /// Those that the port stands for. A bond may have more.
    pub nics: Vec<&'a Link>,
    /// Why a device that it stands for has no stack.
    pub refusal: Option<String>,
}

impl<'a> Port<'a> {
    pub fn find(links: &'a Links, name: &str) -> Self {
        let Some(named) = links.values().find(|link| link.is_named(name)) else {
            let refusal = Some("the device is gone".into());
            return Self {
                refusal,
                ..Self::default()
            };
        };
        let base = bond_of(links, named).unwrap_or(named);
        let mut port = Self::default();
        // There may be thousands of VLANs, so each looks only at these few.
        let is_member = |link: &Link| {
            let master = link.master.and_then(|index| links.get(&index));
            master.is_some_and(|it| matches!(it.kind, LinkKind::Bond { .. } | LinkKind::Other))
        };
        let others = links
            .values()
            .filter(|link| link.kind == LinkKind::Tenant || is_member(link));
        let others: Vec<_> = others.collect();
        for device in [base].into_iter().chain(vlans_on(links, base)) {
            match Stack::of(links, &others, device) {
                Ok(stack) => port.stacks.push(stack),
                Err(why) => {
                    let subject = if device.index == named.index {
                        "it"
                    } else {
                        &device.name
                    };
                    let subject = subject.escape_debug();
                    (port.refusal).get_or_insert_with(|| format!("{subject} {why}"));
                }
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
    /// Fails with what keeps the fast path from doing exactly as Linux would. `others` has the
    /// host's tenants, and the devices that belong to a bond or to another NIC.
    fn of(links: &'a Links, others: &[&'a Link], device: &'a Link) -> Result<Self, &'static str> {
        match device
            .master
            .and_then(|it| links.get(&it))
            .map(|it| it.kind)
        {
            None => {}
            Some(LinkKind::Bridge) => {
                return Err("is in a bridge, which only Linux can switch for");
            }
            Some(LinkKind::Vrf) => return Err("is in a VRF, which only Linux can route for"),
            Some(_) => return Err("belongs to another device, which only Linux can work"),
        }
        let mut on_it = others
            .iter()
            .filter(|it| it.kind == LinkKind::Tenant && it.lower == Some(device.index));
        if on_it.any(|tenant| tenant.mac == device.mac) {
            return Err(
                "shares its MAC with an ipvlan or macvlan, which only Linux can tell apart",
            );
        }
        let (base, vlan) = match device.kind {
            LinkKind::Vlan(None) => return Err("is not a plain 802.1Q VLAN without priorities"),
            LinkKind::Vlan(id) => {
                let lower = device.lower.and_then(|index| links.get(&index));
                (lower.ok_or("is a VLAN on another namespace's device")?, id)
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
                return Err("needs a bond mode other than active-backup, balance-xor and 802.3ad");
            }
            _ if bond_of(links, base).is_some() => return Err("is a VLAN on one member of a bond"),
            _ => vec![base],
        };
        for nic in &nics {
            match nic.kind {
                // hv_netvsc passes the program on to its VF, whose queues have no sockets.
                LinkKind::Other if others.iter().any(|it| it.master == Some(nic.index)) => {
                    return Err(
                        "gets its frames through a device beneath it that is not accelerated, \
                         such as the VF of Azure's accelerated networking",
                    );
                }
                LinkKind::Other if nic.mac.is_some() => {}
                LinkKind::Other => return Err("is not an Ethernet device, as PPPoE is not"),
                LinkKind::Bridge => return Err("needs a bridge, which only Linux can switch for"),
                LinkKind::Vrf => return Err("is a VRF, which only Linux can route for"),
                _ => return Err("is stacked in a way that only Linux can work"),
            }
        }
        let is_above_nics = |link: &Link| link.kind != LinkKind::Other;
        if [device, base]
            .into_iter()
            .any(|it| is_above_nics(it) && it.has_xdp_program)
        {
            return Err("is under another XDP program, which must see its frames");
        }
        if nics.is_empty() {
            return Err("needs a bond that has no members");
        }
        Ok(Self {
            device,
            vlan,
            base,
            nics,
        })
    }

    /// Those that its packets pass, some of them twice.
    pub(crate) fn layers(&self) -> impl Iterator<Item = u32> {
        let links = [self.device, self.base]
            .into_iter()
            .chain(self.nics.iter().copied());
        links.map(|link| link.index)
    }

    /// The NICs that send and receive for it now.
    pub(crate) fn active_nics(&self) -> impl Iterator<Item = &'a Link> {
        let is_active =
            |nic: &&Link| nic.index == self.base.index || nic.is_active_member && nic.has_carrier;
        let is_up = |nic: &&Link| nic.is_up && self.base.is_up && self.device.is_up;
        self.nics.iter().copied().filter(is_active).filter(is_up)
    }
}

/// By device.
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
