//! The devices between a gateway's NICs and its addresses.

use super::addresses::{HOSTS, MARKER, Port, ROUTERS};

const BRIDGE: &str = "br0";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Nics,
    /// Each port has a VLAN.
    Vlans,
    /// Each NIC is the only member of a bridge, which takes the port's name.
    Bridges,
    /// One bridge has both ports and all addresses, so it also switches between the ports.
    OneBridge,
    /// One VLAN-aware bridge has a bond over each port. The LAN is untagged, and the WAN tagged.
    VlanAwareBridge,
}

impl Layout {
    /// The gateway's device that has the port's addresses.
    pub fn device(self, port: Port) -> String {
        match self {
            Self::Nics | Self::Vlans | Self::Bridges => self.far_device(port),
            Self::OneBridge => BRIDGE.into(),
            Self::VlanAwareBridge => format!("{BRIDGE}.{}", vlan(port)),
        }
    }

    /// The device at the other end of the cable on which the test sends and captures.
    pub fn far_device(self, port: Port) -> String {
        match self.is_tagged(port) {
            true => format!("{}.{}", port.name(), vlan(port)),
            false => port.name().into(),
        }
    }

    fn is_tagged(self, port: Port) -> bool {
        self == Self::Vlans || self == Self::VlanAwareBridge && port == Port::Wan
    }

    /// Lines for `ip` at the other ends of the cables.
    pub fn far_links(self) -> Vec<String> {
        let mut lines = Vec::new();
        for port in Port::BOTH {
            let name = port.name();
            // The NICs would otherwise drop frames for other MACs.
            lines.push(format!("link set {name} promisc on"));
            lines.push(format!("address flush dev {name} scope link"));
            if self.is_tagged(port) {
                let kind = format!("link {name} type vlan id {}", vlan(port));
                lines.extend(add(&self.far_device(port), &kind));
            }
        }
        lines
    }

    /// Lines for `ip` on the gateway. ICMP redirects have rate limits that no sysctl lifts, so the
    /// ports must send none. For IPv6, having no link-local address achieves that.
    pub fn links(self) -> Vec<String> {
        let mut lines = match self {
            Self::Vlans => self.far_links(),
            Self::Bridges => Vec::new(),
            _ => Self::Nics.far_links(),
        };
        // A bridge that snoops would join multicast groups, and report that.
        let bridge = "type bridge mcast_snooping 0";
        match self {
            Self::OneBridge => lines.extend(add(BRIDGE, bridge)),
            Self::VlanAwareBridge => {
                lines.extend(add(BRIDGE, &format!("{bridge} vlan_filtering 1")))
            }
            _ => {}
        }
        for port in Port::BOTH {
            let (name, device, member) = (port.name(), self.device(port), self.member(port));
            match self {
                Self::Nics | Self::Vlans => {}
                Self::Bridges => {
                    lines.push(format!("link set {name} down"));
                    lines.push(format!("link set {name} name {member} addrgenmode none"));
                    lines.extend(add(&device, bridge));
                    lines.push(format!("link set {member} master {device} up"));
                }
                Self::OneBridge => lines.push(format!("link set {name} master {device}")),
                Self::VlanAwareBridge => {
                    lines.extend(add(&member, "type bond mode balance-xor"));
                    lines.push(format!("link set {name} down"));
                    lines.push(format!("link set {name} addrgenmode none"));
                    lines.push(format!("link set {name} master {member}"));
                    lines.push(format!("link set {member} master {BRIDGE}"));
                    let kind = format!("link {BRIDGE} type vlan id {}", vlan(port));
                    lines.extend(add(&device, &kind));
                }
            }
        }
        lines
    }

    /// Lines for `bridge` on the gateway. The first router is learnt from its frames, and the last
    /// host stays unknown, so that its frames are flooded.
    pub fn bridging(self) -> Vec<String> {
        let mut lines = Vec::new();
        for port in Port::BOTH {
            let (member, id) = (self.member(port), vlan(port));
            let in_vlan = match self {
                Self::Nics | Self::Vlans => break,
                Self::Bridges | Self::OneBridge => String::new(),
                Self::VlanAwareBridge => {
                    let flags = if self.is_tagged(port) {
                        ""
                    } else {
                        "pvid untagged"
                    };
                    lines.push(format!("vlan delete vid 1 dev {member}"));
                    lines.push(format!("vlan add vid {id} dev {member} {flags}"));
                    lines.push(format!("vlan add vid {id} dev {BRIDGE} self"));
                    format!("vlan {id}")
                }
            };
            for host in [ROUTERS[1], HOSTS[0], HOSTS[1], MARKER] {
                let mac = port.mac_text(host);
                lines.push(format!(
                    "fdb add {mac} dev {member} master static {in_vlan}"
                ));
            }
        }
        lines
    }

    fn member(self, port: Port) -> String {
        match self {
            Self::Bridges => format!("nic{}", vlan(port)),
            Self::VlanAwareBridge => format!("bond{}", vlan(port)),
            _ => port.name().into(),
        }
    }
}

fn vlan(port: Port) -> u16 {
    [10, 20][port as usize]
}

fn add(device: &str, kind: &str) -> [String; 3] {
    [
        format!("link add {device} {kind}"),
        format!("link set {device} addrgenmode none"),
        format!("link set {device} up"),
    ]
}
