//! The address plan of both gateways and their surroundings.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use tightwire_tests::UdpPath;
use tightwire_tests::network::{Family, LAN, WAN};

pub type Mac = [u8; 6];

pub const LISTEN_PORT: u16 = 51820;
/// The MTU that the ICMP errors report. No route into the tunnel has this MTU.
pub const LEARNT_MTU: usize = 1400;

// The host parts of the addresses in each network.
pub const GATEWAY: u8 = 1;
pub const ROUTERS: [u8; 2] = [2, 3];
/// The gateway has a second address on the WAN only.
pub const SECOND_ADDRESS: u8 = 9;
pub const HOSTS: [u8; 3] = [10, 11, 12];
/// This host sends only markers.
pub const MARKER: u8 = 250;
pub const BROADCAST: u8 = 255;

/// `198.18.N.0/24` and `2001:db8:N::/64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Net {
    Lan = 1,
    Wan,
    /// The subnet of the tunnel's device.
    Tunnel,
    BehindLan,
    /// Behind both of the LAN's routers, by a multipath route.
    BehindBoth,
    /// Only the default route covers `Internet` and `Endpoints`.
    Internet,
    Endpoints,
    SiteA,
    SiteB,
    /// The allowed IPs of a peer without an endpoint.
    NoEndpoint,
    /// Routed into the tunnel, but among no peer's allowed IPs.
    NoPeer,
    Unreachable,
    Prohibited,
    Blackhole,
    Thrown,
}

impl Net {
    pub fn host(self, family: Family, host: u8) -> IpAddr {
        match family {
            Family::V4 => Ipv4Addr::new(198, 18, self as u8, host).into(),
            Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, self as u16, 0, 0, 0, 0, host.into()).into(),
        }
    }

    /// A host's address with the length of the network's prefix.
    pub fn interface(self, family: Family, host: u8) -> IpNet {
        let length = if family == Family::V4 { 24 } else { 64 };
        IpNet::new_assert(self.host(family, host), length)
    }

    pub fn prefix(self, family: Family) -> IpNet {
        self.interface(family, 0)
    }

    pub fn contains(self, address: IpAddr) -> bool {
        self.prefix(family_of(address)).contains(&address)
    }
}

pub const GATEWAY_ADDRESSES: [(Net, u8); 4] = [
    (Net::Lan, GATEWAY),
    (Net::Wan, GATEWAY),
    (Net::Wan, SECOND_ADDRESS),
    (Net::Tunnel, GATEWAY),
];

pub fn is_gateway(address: IpAddr) -> bool {
    let is_it = |&(net, host): &(Net, u8)| net.host(family_of(address), host) == address;
    GATEWAY_ADDRESSES.iter().any(is_it)
}

pub fn family_of(address: IpAddr) -> Family {
    match address {
        IpAddr::V4(_) => Family::V4,
        IpAddr::V6(_) => Family::V6,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Port {
    Lan,
    Wan,
}

impl Port {
    pub const BOTH: [Self; 2] = [Self::Lan, Self::Wan];

    pub fn name(self) -> &'static str {
        [LAN, WAN][self as usize]
    }

    pub fn net(self) -> Net {
        [Net::Lan, Net::Wan][self as usize]
    }

    /// The MAC for [`GATEWAY`] is a placeholder: the NIC keeps its own, which identifies its cable.
    pub fn mac(self, host: u8) -> Mac {
        [2, 0, 0, 0, self.net() as u8, host]
    }

    pub fn mac_text(self, host: u8) -> String {
        self.mac(host).map(|byte| format!("{byte:02x}")).join(":")
    }
}

/// The peers that the test simulates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Spoke {
    A,
    B,
}

impl Spoke {
    pub const BOTH: [Self; 2] = [Self::A, Self::B];

    pub fn site(self) -> Net {
        [Net::SiteA, Net::SiteB][self as usize]
    }

    pub fn first_path(self, endpoint_port: u16) -> UdpPath {
        let family = Family::BOTH[self as usize];
        UdpPath {
            from: (Net::Endpoints.host(family, HOSTS[0]), 40000).into(),
            to: (Net::Wan.host(family, GATEWAY), endpoint_port).into(),
        }
    }
}
