//! A copy of a device's settings and counters, for `wg show` and for saving.

use std::net::SocketAddr;
use std::time::Duration;

use tightwire_config as config;
use tightwire_protocol::PrivateKey;

#[derive(Clone, Default)]
pub struct Snapshot {
    pub private_key: Option<PrivateKey>,
    pub listen_port: u16,
    pub mark: Option<u32>,
    pub peers: Vec<PeerSnapshot>,
}

#[derive(Clone)]
pub struct PeerSnapshot {
    pub settings: config::Peer,
    /// The peer's current address, which roaming or DNS may have changed.
    pub endpoint: Option<SocketAddr>,
    /// Unix time, or zero for never.
    pub latest_handshake: Duration,
    pub rx_bytes: u64,
    pub tx_bytes: u64,
}
