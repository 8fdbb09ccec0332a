//! A tunnel's status, as `show` reports it. The field names are JSON keys that users rely on.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::rule::RuleLocation;

/// The keys of [`Offload::kernel_packets`] that commands act on.
pub const RULE_REASON: &str = "rule";
pub const TABLE_FULL_REASON: &str = "table_full";

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    /// `None` until the tunnel has a private key.
    pub public_key: Option<String>,
    pub listen_port: u16,
    pub fwmark: Option<u32>,
    pub mtu: u16,
    /// `None` unless the tunnel is a member of a multipath link.
    pub multipath: Option<Liveness>,
    /// The tunnel is silent until the host has its source address.
    pub standby: bool,
    /// Current faults, each with its cure. They are repeated here because the log may be broken.
    pub warnings: Vec<String>,
    /// The first configured routes that the kernel lacks. A 0.1.0 gateway omits this field.
    #[serde(default)]
    pub missing_routes: Vec<IpNet>,
    /// The first configured addresses that the device lacks. A 0.1.0 gateway omits this field.
    #[serde(default)]
    pub missing_addresses: Vec<IpNet>,
    pub threading: String,
    pub lanes: usize,
    pub workers: usize,
    pub threads: Vec<Thread>,
    pub peer_moves: u64,
    pub busy_poll: bool,
    pub interrupts: Vec<Interrupt>,
    pub frame_pools: Vec<FramePool>,
    pub crypto: String,
    pub ports: Vec<Port>,
    pub frames: Frames,
    pub packets: Packets,
    /// A gateway from before flow offload omits this field.
    #[serde(default)]
    pub offload: Offload,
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

/// A lane or a worker, with its totals for all tunnels of the process.
#[derive(Serialize, Deserialize)]
pub struct Thread {
    pub name: String,
    /// Empty if the thread has the process's affinity.
    pub cpus: Vec<usize>,
    pub busy_seconds: f64,
    pub packets: u64,
    pub handed_over: u64,
    pub batches_helped: u64,
}

/// A NIC interrupt that the gateway has pinned to a CPU.
#[derive(Serialize, Deserialize)]
pub struct Interrupt {
    pub nic: String,
    pub queue: u32,
    pub irq: u32,
    pub cpu: usize,
}

/// A UMEM, which a group of queues shares.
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
    /// The port takes the kernel path because that path is faster.
    pub kernel_path_chosen: bool,
    pub queues: u32,
    /// One count for each queue.
    pub rx_packets: Vec<u64>,
    /// For each queue, the packets lost before the lane could receive them.
    pub rx_overflows: Vec<u64>,
    /// Packets that the link dropped after the lane had sent them.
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

impl Packets {
    pub fn total(&self) -> u64 {
        self.fast.total().saturating_add(self.kernel.total())
    }
}

impl Directions {
    pub fn total(&self) -> u64 {
        self.encrypted.saturating_add(self.decrypted)
    }
}

/// The tunnels of a process share the table of flows, but each has its own estimates.
#[derive(Default, Serialize, Deserialize)]
pub struct Offload {
    /// The host has rules or conntrack, and flows can be offloaded past them.
    pub active: bool,
    /// Why no flow can be offloaded, although the host has rules or conntrack.
    pub unavailable: Option<String>,
    pub flows: usize,
    pub limit: usize,
    /// The packets on the kernel path by reason, estimated from samples.
    pub kernel_packets: BTreeMap<String, u64>,
    /// The rules that have cost the most packets since the rules last changed, the costliest first.
    pub rules: Vec<SlowRule>,
}

#[derive(Serialize, Deserialize)]
pub struct SlowRule {
    /// A sentence that names the rule, and says why it must see each packet.
    pub rule: String,
    pub packets: u64,
    #[serde(flatten)]
    pub location: RuleLocation,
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
    /// The lane that owns the peer, or `None` if all lanes share it.
    pub lane: Option<usize>,
    /// Packets from the peer whose source was outside its allowed IPs.
    pub source_not_allowed: u64,
    pub last_refused_source: Option<IpAddr>,
}
