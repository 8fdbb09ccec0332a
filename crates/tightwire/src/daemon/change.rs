//! A change to a running tunnel's keys, port and peers. `wg`, a file and the state from before a
//! crash all speak through it.

use ipnet::IpNet;
use tightwire_config::Endpoint;
use tightwire_protocol::{PresharedKey, PrivateKey, PublicKey};

/// Here and in [`PeerChange`], `None` leaves a setting as it is.
#[derive(Debug, Default, PartialEq)]
pub struct Change {
    pub private_key: Option<Option<PrivateKey>>,
    /// Zero is any.
    pub listen_port: Option<u16>,
    /// Zero is none.
    pub mark: Option<u32>,
    /// All peers go first, with their sessions and counters.
    pub replaces_peers: bool,
    pub peers: Vec<PeerChange>,
}

#[derive(Debug, PartialEq)]
pub struct PeerChange {
    pub public_key: PublicKey,
    pub removes: bool,
    /// It adds no peer.
    pub only_updates: bool,
    pub preshared_key: Option<Option<PresharedKey>>,
    /// Clearing it leaves the peer where it is.
    pub endpoint: Option<Option<Endpoint>>,
    /// Seconds. Zero is off.
    pub keepalive: Option<u16>,
    pub replaces_prefixes: bool,
    pub prefixes: Vec<PrefixChange>,
}

/// Without host bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PrefixChange {
    /// A peer that has it loses it.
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
