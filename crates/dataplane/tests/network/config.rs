//! What the operators have written down. A gateway learns of a change when it reloads or starts.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use tightwire_protocol::{PresharedKey, PrivateKey, PublicKey};

use crate::chance::Chance;
use crate::plan::{FIRST_PORT, wan_address};
use crate::wire::Family;

/// All gateways are each other's peers, but the two spokes may talk by way of the hub.
pub const HUB: usize = 0;
pub const SPOKES: [usize; 2] = [1, 2];

pub struct Site {
    pub key: PrivateKey,
    pub public_key: PublicKey,
    /// Outside its NAT. Its name resolves to this.
    pub address: SocketAddr,
    pub keepalive: Option<Duration>,
    /// A site that it has struck from its peers.
    pub omits: Option<usize>,
}

pub struct Config {
    pub outer: Family,
    pub sites: Vec<Site>,
    pub is_relayed: bool,
    preshared_keys: BTreeMap<[usize; 2], PresharedKey>,
}

impl Config {
    pub fn new(chance: &mut Chance) -> Config {
        let outer = chance.pick(&Family::BOTH);
        let count = chance.pick(&[3, 3, 4]);
        let site = |number| {
            let key = PrivateKey::from_bytes(chance.secret());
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

    /// The peer among whose allowed IPs `from` has the subnets of `to`.
    pub fn next_hop(&self, from: usize, to: usize) -> usize {
        match self.is_relayed && are_spokes(from, to) {
            true => HUB,
            false => to,
        }
    }

    pub fn preshared_key(&self, one: usize, other: usize) -> Option<PresharedKey> {
        self.preshared_keys.get(&link(one, other)).cloned()
    }

    pub fn set_preshared_key(&mut self, one: usize, other: usize, key: [u8; 32]) {
        (self.preshared_keys).insert(link(one, other), PresharedKey::from_bytes(key));
    }
}

pub fn are_spokes(one: usize, other: usize) -> bool {
    link(one, other) == SPOKES
}

/// Two of them share each IP address.
pub fn public_address(number: usize, outer: Family) -> SocketAddr {
    let port = FIRST_PORT + number as u16;
    SocketAddr::new(wan_address(100 + number / 2, outer), port)
}

fn link(one: usize, other: usize) -> [usize; 2] {
    [one.min(other), one.max(other)]
}
