//! What `show` reports. The fields' names are JSON that users rely on.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    /// None until the tunnel has a private key.
    pub public_key: Option<String>,
    pub listen_port: u16,
    pub fwmark: Option<u32>,
    pub mtu: u16,
    /// None unless it is a member of a multipath link.
    pub multipath: Option<Liveness>,
    #[serde(default)]
    pub standby: bool,
    /// What is amiss now, each with its cure. The log may be unable to tell.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// The first of the prefixes that the file routes into the device, and Linux does not.
    #[serde(default)]
    pub missing_routes: Vec<IpNet>,
    #[serde(default)]
    pub missing_addresses: Vec<IpNet>,
    pub threading: String,
    /// A gateway of an earlier release reports none, and no threads.
    #[serde(default)]
    pub lanes: usize,
    pub workers: usize,
    #[serde(default)]
    pub threads: Vec<Thread>,
    #[serde(default)]
    pub peer_moves: u64,
    #[serde(default)]
    pub busy_poll: bool,
    #[serde(default)]
    pub interrupts: Vec<Interrupt>,
    #[serde(default)]
    pub frame_pools: Vec<FramePool>,
    pub crypto: String,
    pub ports: Vec<Port>,
    /// A gateway of an earlier release, which may still run, reports none.
    pub frames: Option<Frames>,
    pub packets: Packets,
    pub handshakes: BTreeMap<String, u64>,
    pub drops: BTreeMap<String, u64>,
    pub peers: Vec<Peer>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Liveness {
    Alive,
    Dead,
}

/// A lane or a worker, and what it has done for all tunnels of the process.
#[derive(Serialize, Deserialize)]
pub struct Thread {
    pub name: String,
    /// Empty if it has those of the process.
    #[serde(default)]
    pub cpus: Vec<usize>,
    pub busy_seconds: f64,
    pub packets: u64,
    pub handed_over: u64,
    pub batches_helped: u64,
}

/// One that the gateway has placed.
#[derive(Serialize, Deserialize)]
pub struct Interrupt {
    pub nic: String,
    pub queue: u32,
    pub irq: u32,
    pub cpu: usize,
}

/// The frames that a group of queues shares.
#[derive(Serialize, Deserialize)]
pub struct FramePool {
    pub bytes: usize,
    pub huge_pages: bool,
    pub node: Option<usize>,
}

/// The tunnels of a process share its ports, and so these counters.
#[derive(Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub path: String,
    pub reason: Option<String>,
    /// It has the kernel path since that is the faster one.
    #[serde(default)]
    pub kernel_path_chosen: bool,
    pub queues: u32,
    /// By queue.
    pub rx_packets: Vec<u64>,
    /// By queue: lost before the lane saw them.
    pub rx_overflows: Vec<u64>,
    /// Dropped by the link, after the lane had sent them.
    pub tx_drops: u64,
}

/// Where the process's frames are. The parts add up to `total`.
#[derive(Serialize, Deserialize)]
pub struct Frames {
    pub total: usize,
    pub free: usize,
    pub receiving: usize,
    pub with_drivers: usize,
    pub processing: usize,
    pub sending: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Packets {
    pub fast: Directions,
    pub kernel: Directions,
}

#[derive(Serialize, Deserialize)]
pub struct Directions {
    pub encrypted: u64,
    pub decrypted: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Peer {
    pub name: Option<String>,
    pub public_key: String,
    pub endpoint: Option<SocketAddr>,
    pub allowed_ips: Vec<IpNet>,
    /// Unix time, or zero for never.
    pub latest_handshake: u64,
    pub rx_bytes: u64,
    pub tx_bytes: u64,
    pub persistent_keepalive: Option<u16>,
    /// None if all lanes share it.
    pub lane: Option<usize>,
    /// Its packets from outside its allowed IPs. A gateway of an earlier release reports none.
    #[serde(default)]
    pub source_not_allowed: u64,
    pub last_refused_source: Option<IpAddr>,
}
