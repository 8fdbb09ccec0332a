//! Works out how a routed packet crosses a bridge, and why some members are left to Linux.
//!
//! The fast path does only what a bridge does with a frame for this host or from it. It takes a
//! frame if the port and VLAN are forwarding, the destination is a local entry of the forwarding
//! database, and the source is known on that port. It sends to a destination that is known.

use std::collections::{BTreeMap, BTreeSet};

use tightwire_host::netlink::{FdbKey, Link, LinkKind};
use tightwire_host::routing::Fdb;
use tightwire_host::sysctl::{self, BridgeNetfilter};
use tightwire_xdp_abi::BridgePort;

use super::reasons::Reasons;
use super::stack::{
    Host, Links, Port, Stack, is_virtual_member, members_of, nics_beneath, vlans_on,
};

/// The part of a stack that a bridge adds.
#[derive(Clone)]
pub struct Bridged<'a> {
    pub bridge: &'a Link,
    /// The stack's NIC or bond, or a VLAN on either.
    pub member: &'a Link,
    /// As in [`FdbKey`].
    pub fdb_vlan: u16,
    /// On a VLAN-aware bridge, the frames of a port's PVID may come with its tag or without.
    pub received_tags: Vec<Option<u16>>,
}

impl<'a> Bridged<'a> {
    /// Puts `device` on top of a member's stack. The device is the bridge, or the VLAN `tag` on it.
    /// Returns `None` unless its frames can leave through the member, with at most one tag.
    pub(super) fn stack(
        device: &'a Link,
        tag: Option<u16>,
        bridge: &'a Link,
        lower: &Stack<'a>,
    ) -> Option<Stack<'a>> {
        let member = lower.device;
        let port = member.bridge_port?;
        if !bridge.is_up || !member.is_up || !port.is_forwarding || port.has_vlan_tunnels {
            return None;
        }
        let fdb_vlan = bridge.fdb_vlan(tag)?;
        let (sent, received) = match fdb_vlan {
            0 => (tag, vec![tag]),
            id => {
                let (own, ports) = (bridge.forwarding_vlan(id)?, member.forwarding_vlan(id)?);
                let tags = [Some(id)].into_iter().chain(ports.is_pvid.then_some(None));
                // The bridge's own entry decides whether a frame goes up with its tag.
                let received = tags.filter(|_| own.is_untagged == tag.is_none());
                (Some(id).filter(|_| !ports.is_untagged), received.collect())
            }
        };
        let on_wire = |inner| match (lower.vlan, inner) {
            (Some(_), Some(_)) => None,
            (outer, inner) => Some(outer.or(inner)),
        };
        Some(Stack {
            device,
            vlan: on_wire(sent)?,
            bridged: Some(Self {
                bridge,
                member,
                fdb_vlan,
                received_tags: received.into_iter().filter_map(on_wire).collect(),
            }),
            ..lower.clone()
        })
    }

    pub(super) fn xdp_port(&self) -> BridgePort {
        BridgePort {
            member: self.member.index,
            vlan: self.fdb_vlan.into(),
        }
    }

    /// Whether the bridge hands the frames for the device's MAC to this host, and floods none.
    pub(super) fn delivers_to(&self, device: &Link, fdb: &Fdb) -> bool {
        let (bridge, vlan) = (self.bridge.index, self.fdb_vlan);
        (device.mac).is_some_and(|mac| fdb.is_local(FdbKey { bridge, vlan, mac }))
    }

    /// The tag that the bridge sees on a frame that has come to the NIC with `tag`.
    pub(super) fn inner_tag(&self, tag: Option<u16>) -> Option<u16> {
        tag.filter(|_| !matches!(self.member.kind, LinkKind::Vlan(_)))
    }

    /// Whether br_netfilter runs the prerouting rules for such a frame with another input device
    /// than `device`. Offload would then judge the wrong rules.
    pub(super) fn hides_device(
        &self,
        device: &Link,
        tag: Option<u16>,
        netfilter: Option<BridgeNetfilter>,
    ) -> bool {
        let is_tagged = self.inner_tag(tag).is_some();
        netfilter.is_some_and(|it| {
            let is_called =
                it.calls_iptables || self.bridge.bridge.is_some_and(|it| it.calls_iptables);
            let shows_vlan = is_tagged && it.passes_vlan_device;
            let is_vlan = device.index != self.bridge.index;
            is_called && (!is_tagged || it.filters_tagged) && shows_vlan != is_vlan
        })
    }
}

/// Whether a bridge expects tagged frames from this NIC or bond. `trunks` are the devices with VLANs
/// in other namespaces.
pub(super) fn expects_tags(links: &Links, trunks: &BTreeSet<u32>, base: &Link) -> bool {
    let master = base.master.and_then(|index| links.get(&index));
    master.is_some_and(|bridge| match bridge.bridge {
        None => false,
        Some(it) if it.filters_vlans => base.bridge_vlans.iter().any(|it| !it.is_pvid),
        Some(_) => trunks.contains(&bridge.index) || vlans_on(links, bridge).next().is_some(),
    })
}

/// What all ports' notes on their bridges are made from.
pub(crate) struct BridgeFacts<'a> {
    links: &'a Links,
    fdb: &'a Fdb,
    /// The NICs of all ports, by index.
    covered: BTreeMap<u32, &'a Link>,
    pub netfilter: Option<BridgeNetfilter>,
}

impl<'a> BridgeFacts<'a> {
    pub fn new(links: &'a Links, fdb: &'a Fdb, ports: &[String]) -> Self {
        let has_bridge = links.values().any(|it| it.kind == LinkKind::Bridge);
        let ports = if has_bridge { ports } else { &[] };
        Self {
            links,
            fdb,
            covered: nics_beneath(links, ports),
            netfilter: has_bridge.then(sysctl::bridge_netfilter).flatten(),
        }
    }

    /// Says which members and devices of the port's bridges are left to Linux, and why.
    pub fn notes(&self, port: &Port) -> Vec<String> {
        if port.bridges.is_empty() {
            return Vec::new();
        }
        let (host, mut reasons) = (Host::new(self.links), Reasons::default());
        for bridge in &port.bridges {
            for member in members_of(self.links, bridge) {
                reasons.add(&member.name, self.of_member(&host, bridge, member));
            }
        }
        for stack in &port.stacks {
            reasons.add(&stack.device.name, self.of_stack(stack).map(String::from));
        }
        reasons.into_clauses()
    }

    fn of_member(&self, host: &Host<'a>, bridge: &Link, member: &'a Link) -> Option<String> {
        let (settings, port) = (bridge.bridge?, member.bridge_port?);
        let is_covered = |nic: &&Link| self.covered.contains_key(&nic.index);
        let why = match host.stack(member) {
            _ if is_virtual_member(member) && !is_covered(&member) => {
                "taps, tunnels and other virtual members of a bridge take the kernel path"
            }
            Err(why) => return Some(format!("this member takes the kernel path, since {why}")),
            Ok(stack) if !stack.nics.iter().any(is_covered) => {
                "members of the bridge that are not among the `ports` take the kernel path"
            }
            // A member without a carrier has its own reason.
            Ok(_) if !port.is_forwarding && member.has_carrier => {
                "the bridge port's STP state is not forwarding, so its frames are left to Linux"
            }
            Ok(_) if port.has_vlan_tunnels => {
                "bridge ports with `vlan_tunnel` take the kernel path"
            }
            Ok(_) if !port.learns || settings.ageing_time.is_zero() => {
                "the bridge does not learn here, so hosts without a static entry take the kernel \
                 path"
            }
            Ok(stack) if stack.vlan.is_some() && self.tags_frames(bridge, member) => {
                "frames with a second VLAN tag take the kernel path"
            }
            Ok(_)
                if settings.filters_vlans
                    && member.bridge_vlans.iter().any(|it| !it.is_forwarding)
                    && member.has_carrier =>
            {
                "the frames of VLANs whose STP state is not forwarding are left to Linux"
            }
            Ok(_) => return None,
        };
        Some(why.into())
    }

    fn tags_frames(&self, bridge: &Link, member: &Link) -> bool {
        expects_tags(self.links, &BTreeSet::new(), member)
            || bridge.bridge.is_some_and(|it| it.filters_vlans)
                && member.bridge_vlans.iter().any(|it| !it.is_untagged)
    }

    fn of_stack(&self, stack: &Stack) -> Option<&'static str> {
        let (bridged, device) = (stack.bridged.as_ref()?, stack.device);
        let is_hidden = |&tag: &Option<u16>| bridged.hides_device(device, tag, self.netfilter);
        if !bridged.delivers_to(device, self.fdb) {
            Some(
                "the bridge has no local entry for this MAC and floods its frames, so they take \
                 the kernel path",
            )
        } else if bridged.received_tags.iter().any(is_hidden) {
            Some(
                "br_netfilter shows the rules some of this VLAN's frames on another device, so \
                 behind a firewall those take the kernel path",
            )
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use tightwire_host::netlink::{BridgePortSettings, BridgeSettings, BridgeVlans};

    use super::*;

    const BRIDGE: u32 = 1;
    const NIC: u32 = 2;

    /// A VLAN is written as its id, with `p` for PVID, `u` for untagged and `b` for blocking.
    fn vlans(words: &str) -> Vec<BridgeVlans> {
        let vlan = |word: &str| {
            let id = word.trim_end_matches(char::is_alphabetic).parse().unwrap();
            BridgeVlans {
                ids: id..=id,
                is_pvid: word.contains('p'),
                is_untagged: word.contains('u'),
                is_forwarding: !word.contains('b'),
            }
        };
        words.split_whitespace().map(vlan).collect()
    }

    fn link(index: u32, name: &str, kind: LinkKind, lower: Option<u32>) -> (u32, Link) {
        let link = Link {
            index,
            name: name.into(),
            kind,
            lower,
            mac: Some([2; 6]),
            is_up: true,
            ..Link::default()
        };
        (index, link)
    }

    /// br0 and br0.10 over eth0, or over eth0.7. The bridge filters VLANs if it has any.
    fn host(own: &str, ports: &str, member: u32) -> Links {
        let mut links = Links::from([
            link(BRIDGE, "br0", LinkKind::Bridge, None),
            link(NIC, "eth0", LinkKind::Other, None),
            link(3, "br0.10", LinkKind::Vlan(Some(10)), Some(BRIDGE)),
            link(4, "eth0.7", LinkKind::Vlan(Some(7)), Some(NIC)),
        ]);
        let bridge = links.get_mut(&BRIDGE).unwrap();
        bridge.bridge_vlans = vlans(own);
        bridge.bridge = Some(BridgeSettings {
            filters_vlans: !own.is_empty(),
            ..BridgeSettings::default()
        });
        let member = links.get_mut(&member).unwrap();
        (member.master, member.bridge_vlans) = (Some(BRIDGE), vlans(ports));
        member.bridge_port = Some(BridgePortSettings {
            is_forwarding: true,
            ..BridgePortSettings::default()
        });
        links
    }

    /// Each stack's device, the tag that it sends, and those that it receives. 0 is no tag.
    fn tags(links: &Links, port: &str) -> String {
        let describe = |stack: &Stack| {
            let received = stack.received_tags().iter().map(|it| it.unwrap_or(0));
            let (name, sent) = (&stack.device.name, stack.vlan.unwrap_or(0));
            format!("{name} {sent} {:?}", Vec::from_iter(received))
        };
        Vec::from_iter(Port::find(links, port).stacks.iter().map(describe)).join(", ")
    }

    #[test]
    fn frames_have_the_tags_that_the_bridge_would_give_and_take() {
        for (own, ports, member, expected) in [
            ("", "", NIC, "br0 0 [0], br0.10 10 [10]"),
            ("1pu 10", "1pu 10", NIC, "br0 0 [1, 0], br0.10 10 [10]"),
            ("1pu 10", "10pu", NIC, "br0.10 0 [10, 0]"),
            ("1pu 10", "1u 10p", NIC, "br0 0 [1], br0.10 10 [10, 0]"),
            ("1pu", "1pu 10", NIC, "br0 0 [1, 0]"),
            ("10pu", "10", NIC, "br0 10 [10], br0.10 10 []"),
            ("10p", "10", NIC, "br0 10 [], br0.10 10 [10]"),
            ("1pu 10", "1pub 10", NIC, "br0.10 10 [10]"),
            ("1pu 10b", "1pu 10", NIC, "br0 0 [1, 0]"),
            ("", "", 4, "br0 7 [7]"),
            ("1pu 10", "1 10pu", 4, "br0.10 7 [7]"),
        ] {
            let links = host(own, ports, member);
            assert_eq!(tags(&links, "br0"), expected, "{own:?} and {ports:?}");
        }
    }

    #[test]
    fn a_port_covers_what_is_above_the_device_that_it_names() {
        let mut links = host("", "", NIC);
        assert_eq!(tags(&links, "br0.10"), "br0.10 10 [10]");
        assert_eq!(
            tags(&links, "eth0"),
            "br0 0 [0], br0.10 10 [10], eth0.7 7 [7]"
        );
        links.get_mut(&NIC).unwrap().bridge_port = Some(BridgePortSettings::default());
        assert_eq!(tags(&links, "br0"), "");
        assert_eq!(Port::find(&links, "br0").nics.len(), 1);
    }

    #[test]
    fn br_netfilter_hides_a_vlan_whose_frames_it_sees_before_the_vlan_does() {
        let links = host("1pu 10", "1 10pu", NIC);
        let port = Port::find(&links, "br0");
        let hidden = |filters_tagged, passes_vlan_device| {
            let netfilter = Some(BridgeNetfilter {
                calls_iptables: true,
                filters_tagged,
                passes_vlan_device,
            });
            [(0, Some(1)), (1, Some(10)), (1, None)].map(|(stack, tag)| {
                let stack = &port.stacks[stack];
                (stack.bridged.as_ref().unwrap()).hides_device(stack.device, tag, netfilter)
            })
        };
        assert_eq!(hidden(false, false), [false, false, true]);
        assert_eq!(hidden(true, false), [false, true, true]);
        assert_eq!(hidden(true, true), [true, false, true]);
    }
}
