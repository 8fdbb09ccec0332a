//! The addresses of the two sites, all reserved for documentation.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use ipnet::IpNet;
use tightwire_tests::network::{Family, Host, Link};

pub type Mac = [u8; 6];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    /// The side whose gateway is measured.
    Near,
    Far,
}

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::Near => Self::Far,
            Self::Far => Self::Near,
        }
    }

    pub fn prefix(self) -> IpNet {
        self.on_lan(0)
    }

    pub fn host(self) -> IpAddr {
        self.on_lan(10).addr()
    }

    /// The gateway's address on the WAN, with the tunnel's port.
    pub fn endpoint(self) -> SocketAddr {
        ([203, 0, 113, 1 + self as u8], 51820).into()
    }

    /// Makes the namespace of `link` this side's host.
    pub fn set_up_host(self, link: &Link) -> Result<Host> {
        bring_up(link, self.on_lan(10))?;
        link.add_route(Family::V4.everything(), Some(self.on_lan(1).addr()))?;
        // Otherwise TCP would remember the reordering that it saw with the previous contender.
        link.namespace().sysctl("ipv4/tcp_no_metrics_save", "1")?;
        Ok(Host {
            namespace: link.namespace().clone(),
            address: self.host(),
        })
    }

    /// Makes the namespace of these ports this side's gateway. It has no route to the other side.
    pub fn set_up_gateway(self, lan: &Link, wan: &Link) -> Result<()> {
        lan.namespace().forward()?;
        bring_up(lan, self.on_lan(1))?;
        bring_up(wan, IpNet::new_assert(self.endpoint().ip(), 27))
    }

    fn on_lan(self, host: u8) -> IpNet {
        IpNet::new_assert([198, 51, 100, 32 * self as u8 + host].into(), 27)
    }
}

fn bring_up(link: &Link, address: IpNet) -> Result<()> {
    link.set_up()?;
    link.add_address(address)
}
