//! The address plan and the settings. A gateway sees a change when it reloads or starts.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use tightwire_config::{Endpoint, Peer, Tunnel};
use tightwire_dataplane::{PortId, TunnelId};
use tightwire_engine_rig::{Family, wan_address};
use tightwire_protocol::{PresharedKey, PrivateKey, PublicKey};

use crate::random::Random;

pub const LAN: PortId = PortId(0);
pub const WAN: PortId = PortId(1);
pub const TUNNEL: TunnelId = TunnelId(0);
pub const MTU: usize = 1420;
pub const FIRST_PORT: u16 = 51820;
/// The number of the first site's floating WAN address.
pub const FLOATING: usize = 50;

/// All gateways are each other's peers, but the two spokes may talk through the hub.
pub const HUB: usize = 0;
pub const SPOKES: [usize; 2] = [1, 2];

pub struct Site {
    pub key: PrivateKey,
    pub public_key: PublicKey,
    /// Its address outside its NAT, to which its host name resolves.
    pub address: SocketAddr,
    pub keepalive: Option<u16>,
    /// A site that it has removed from its peers.
    pub omits: Option<usize>,
}

pub struct Config {
    pub outer: Family,
    pub sites: Vec<Site>,
    pub is_relayed: bool,
    preshared_keys: BTreeMap<[usize; 2], PresharedKey>,
}

impl Config {
    pub fn new(random: &mut Random) -> Config {
        let outer = random.pick(&Family::BOTH);
        let count = random.pick(&[3, 3, 4]);
        let site = |number| {
            let key = PrivateKey::from_bytes(random.secret());
            Site {
                public_key: key.public_key(),
                key,
                address: public_address(number, outer),
                keepalive: None,
                omits: None,
            }
        };
        Config {
            outer,
            sites: (0..count).map(site).collect(),
            is_relayed: false,
            preshared_keys: BTreeMap::new(),
        }
    }

    pub fn site_at(&self, address: SocketAddr) -> Option<usize> {
        self.sites.iter().position(|site| site.address == address)
    }

    /// The peer of `from` whose allowed IPs have the subnets of `to`.
    pub fn next_hop(&self, from: usize, to: usize) -> usize {
        match self.is_relayed && are_spokes(from, to) {
            true => HUB,
            false => to,
        }
    }

    /// The `old` file of this site, with the current keys and peers.
    pub fn file(&self, here: usize, old: Tunnel) -> Tunnel {
        let own = &self.sites[here];
        let others = || (0..self.sites.len()).filter(|&site| site != here);
        let peer = |site: usize| Peer {
            name: None,
            public_key: self.sites[site].public_key,
            preshared_key: self.preshared_keys.get(&link(here, site)).cloned(),
            endpoint: Some(Endpoint::Name {
                host: site.to_string(),
                port: FIRST_PORT,
            }),
            allowed_ips: (others().filter(|&to| self.next_hop(here, to) == site))
                .flat_map(|to| Family::BOTH.map(|family| subnet(to, family)))
                .collect(),
            persistent_keepalive: own.keepalive,
        };
        Tunnel {
            private_key: Some(own.key.clone()),
            peers: others()
                .filter(|&it| own.omits != Some(it))
                .map(peer)
                .collect(),
            ..old
        }
    }

    pub fn set_preshared_key(&mut self, one: usize, other: usize, key: [u8; 32]) {
        (self.preshared_keys).insert(link(one, other), PresharedKey::from_bytes(key));
    }
}

pub fn are_spokes(one: usize, other: usize) -> bool {
    link(one, other) == SPOKES
}

/// Two consecutive numbers share an IP address, and differ in the port.
pub fn public_address(number: usize, outer: Family) -> SocketAddr {
    let port = FIRST_PORT + number as u16;
    SocketAddr::new(wan_address(100 + number / 2, outer), port)
}

/// The host on the site's LAN that sends and receives its packets.
pub fn lan_host(site: usize, family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(10, site as u8, 0, 10).into(),
        Family::V6 => Ipv6Addr::new(0xfd00, site as u16, 0, 0, 0, 0, 0, 10).into(),
    }
}

pub fn subnet(site: usize, family: Family) -> IpNet {
    let host = IpNet::from(lan_host(site, family));
    IpNet::new_assert(host.addr(), host.prefix_len() - 8).trunc()
}

fn link(one: usize, other: usize) -> [usize; 2] {
    [one.min(other), one.max(other)]
}
