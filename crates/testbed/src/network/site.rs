//! Sites, each a host behind a gateway, and the network between them.
//!
//! ```text
//! host ----------- lan0 gateway wan0 ----------- router, or another site's gateway
//! ```
//!
//! Site `n` has these addresses, all reserved for documentation:
//!
//! | Where | IPv4 | IPv6 | Ends in |
//! |---|---|---|---|
//! | LAN | `198.51.100.(32n)/27` | `2001:db8:a:n::/64` | gateway 1, host 10 |
//! | WAN | `203.0.113.(32n)/27` | `2001:db8:f:n::/64` | router 1, gateway 2 |
//! | tunnel device | `192.0.2.(32n)/32` | `2001:db8:e:n::/128` | gateway 1 |

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Result, ensure};
use ipnet::IpNet;

use super::{Cabling, Link, Namespace};

/// The name of a gateway's port towards its host.
pub const LAN: &str = "lan0";
/// The name of a gateway's port towards the other sites.
pub const WAN: &str = "wan0";

/// Each site takes a /27 out of a /24.
const MAX_SITES: u8 = 8;
/// The host part of a router's address, on a LAN and on a WAN link.
pub const ROUTER: u8 = 1;
/// The host part of a gateway's address on its WAN link.
pub const WAN_GATEWAY: u8 = 2;
const HOST: u8 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    /// Returns the argument that belongs to this family.
    pub fn pick<T>(self, ipv4: T, ipv6: T) -> T {
        match self {
            Self::V4 => ipv4,
            Self::V6 => ipv6,
        }
    }

    /// The prefix of a default route.
    pub fn everything(self) -> IpNet {
        match self {
            Self::V4 => IpNet::V4(Default::default()),
            Self::V6 => IpNet::V6(Default::default()),
        }
    }
}

/// An address, and the namespace that has it.
#[derive(Clone)]
pub struct Host {
    pub namespace: Namespace,
    pub address: IpAddr,
}

/// A host behind a gateway that forwards, but has no tunnel yet.
pub struct Site {
    pub number: u8,
    pub host: Namespace,
    pub gateway: Namespace,
    /// The host's only device.
    pub host_link: Link,
}

impl Site {
    /// Site `number`, whose gateway is not yet joined to any other.
    pub fn new(number: u8, cabling: &dyn Cabling) -> Result<Self> {
        let (host, gateway) = (Namespace::new()?, Namespace::new()?);
        let [host_link, lan] = cabling.connect([(&host, "eth0"), (&gateway, LAN)])?;
        Self::with_lan(number, host_link, &lan)
    }

    pub fn with_lan(number: u8, host_link: Link, lan: &Link) -> Result<Self> {
        ensure!(
            number < MAX_SITES,
            "there are addresses for {MAX_SITES} sites"
        );
        let site = Self {
            number,
            host: host_link.namespace.clone(),
            gateway: lan.namespace.clone(),
            host_link,
        };
        site.gateway.forward()?;
        for family in Family::BOTH {
            let router = site.lan_address(family, ROUTER);
            lan.add_address(router)?;
            site.host_link.add_address(site.lan_address(family, HOST))?;
            site.host_link
                .add_route(family.everything(), Some(router.addr()))?;
        }
        Ok(site)
    }

    /// Joins the two gateways with one cable.
    pub fn join(&self, other: &Site, cabling: &dyn Cabling) -> Result<()> {
        let [near, far] = cabling.connect([(&self.gateway, WAN), (&other.gateway, WAN)])?;
        for family in Family::BOTH {
            for (link, local, remote) in [(&near, self, other), (&far, other, self)] {
                link.add_address(local.wan_address(family, WAN_GATEWAY))?;
                link.add_route(remote.wan_address(family, 0), None)?;
            }
        }
        Ok(())
    }

    /// The host on the LAN.
    pub fn host(&self, family: Family) -> Host {
        Host {
            namespace: self.host.clone(),
            address: self.lan_address(family, HOST).addr(),
        }
    }

    /// The gateway itself, as seen through the tunnel.
    pub fn inside(&self, family: Family) -> Host {
        let address = self.address(family, [192, 0, 2], 0xe, 1).addr();
        Host {
            namespace: self.gateway.clone(),
            address,
        }
    }

    /// The gateway itself, as seen from the WAN.
    pub fn outside(&self, family: Family) -> Host {
        let address = self.wan_address(family, WAN_GATEWAY).addr();
        Host {
            namespace: self.gateway.clone(),
            address,
        }
    }

    /// What another site reaches through a tunnel to this one.
    pub fn prefixes(&self) -> Vec<IpNet> {
        let of = |family| {
            [
                self.lan_address(family, 0),
                self.inside(family).address.into(),
            ]
        };
        Family::BOTH.into_iter().flat_map(of).collect()
    }

    /// The LAN's address that ends in `host`, which is below 31.
    pub fn lan_address(&self, family: Family, host: u8) -> IpNet {
        self.address(family, [198, 51, 100], 0xa, host)
    }

    /// The WAN link's address that ends in `host`, which is below 31.
    pub fn wan_address(&self, family: Family, host: u8) -> IpNet {
        self.address(family, [203, 0, 113], 0xf, host)
    }

    /// Gives the gateway's WAN port the address that ends in `host`, and a default route.
    pub fn address_wan(&self, family: Family, host: u8) -> Result<()> {
        let wan = self.gateway.link(WAN)?;
        wan.add_address(self.wan_address(family, host))?;
        wan.add_route(
            family.everything(),
            Some(self.wan_address(family, ROUTER).addr()),
        )
    }

    fn address(&self, family: Family, [a, b, c]: [u8; 3], block: u16, host: u8) -> IpNet {
        match family {
            Family::V4 => {
                IpNet::new_assert(Ipv4Addr::new(a, b, c, 32 * self.number + host).into(), 27)
            }
            Family::V6 => {
                let (site, host) = (self.number.into(), host.into());
                IpNet::new_assert(
                    Ipv6Addr::new(0x2001, 0xdb8, block, site, 0, 0, 0, host).into(),
                    64,
                )
            }
        }
    }
}
