//! A change to a device's keys, port and peers. `wg set`, a configuration file and the saved state
//! are all applied in this form.

use ipnet::IpNet;
use tightwire_config::Endpoint;
use tightwire_protocol::{PresharedKey, PrivateKey, PublicKey};

/// Here and in [`PeerChange`], `None` leaves a setting as it is.
#[derive(Debug, Default, PartialEq)]
pub struct Change {
    pub private_key: Option<Option<PrivateKey>>,
    /// Zero asks for a random port.
    pub listen_port: Option<u16>,
    /// Zero removes the fwmark.
    pub mark: Option<u32>,
    /// All present peers are removed first, with their sessions and counters.
    pub replaces_peers: bool,
    pub peers: Vec<PeerChange>,
}

#[derive(Debug, PartialEq)]
pub struct PeerChange {
    pub public_key: PublicKey,
    pub removes: bool,
    /// An unknown peer is ignored instead of added.
    pub only_updates: bool,
    pub preshared_key: Option<Option<PresharedKey>>,
    /// `Some(None)` clears the setting, but the peer keeps its current address.
    pub endpoint: Option<Option<Endpoint>>,
    /// The persistent keepalive in seconds. Zero turns it off.
    pub keepalive: Option<u16>,
    pub replaces_prefixes: bool,
    pub prefixes: Vec<PrefixChange>,
}

/// A change to a peer's allowed IPs. The prefix has no host bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PrefixChange {
    /// Another peer that has the prefix loses it.
    Add(IpNet),
    Remove(IpNet),
}

impl PeerChange {
    pub fn new(public_key: PublicKey) -> Self {
        Self {
            public_key,
            removes: false,
            only_updates: false,
            preshared_key: None,
            endpoint: None,
            keepalive: None,
            replaces_prefixes: false,
            prefixes: Vec::new(),
        }
    }

    pub fn removal(public_key: PublicKey) -> Self {
        Self {
            removes: true,
            ..Self::new(public_key)
        }
    }

    pub fn with_prefixes(self, prefixes: &[IpNet]) -> Self {
        Self {
            replaces_prefixes: true,
            prefixes: prefixes
                .iter()
                .map(IpNet::trunc)
                .map(PrefixChange::Add)
                .collect(),
            ..self
        }
    }
}
