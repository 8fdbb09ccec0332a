//! A tunnel's status, as `show` reports it. The field names are JSON keys that users rely on.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::health::Health;
use super::rule::RuleLocation;

/// The keys of [`Offload::kernel_packets`] that commands act on.
pub const RULE_REASON: &str = "rule";
pub const TABLE_FULL_REASON: &str = "table_full";

/// The peers that a status lists. On a large hub, they are nearly all of its cost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerFilter {
    All,
    /// All peers, each with only the first of its [addresses](Peer::addresses).
    Brief,
    /// Like `Brief`, without the peers whose counters are zero.
    Counted,
    /// The peers that do not answer, or lose packets.
    Failing,
    /// The peers that have this name, public key or address.
    Matching(String),
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    /// A 0.1.0 gateway omits this field.
    pub health: Option<Health>,
    /// The absolute path of the tunnel's file. A tunnel of `tightwire device` has none.
    pub file: Option<String>,
    /// `None` until the tunnel has a private key.
    pub public_key: Option<String>,
    pub listen_port: u16,
    pub fwmark: Option<u32>,
    pub mtu: u16,
    /// `None` unless the tunnel is a member of a multipath link.
    pub multipath: Option<Liveness>,
    /// The tunnel is silent until the host has its source address.
    pub standby: bool,
    /// The device is in another network namespace than the gateway. A 0.1.0 gateway omits this field.
    #[serde(default)]
    pub device_moved: bool,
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
    /// Those of known peers come first, and then the latest. A 0.1.0 gateway omits this field.
    #[serde(default)]
    pub refused_handshakes: Vec<RefusedHandshake>,
    pub peers: Vec<Peer>,
}

/// One caller's failing handshakes.
#[derive(Clone, Serialize, Deserialize)]
pub struct RefusedHandshake {
    /// The cause as a fixed word, and then as a clause with its cure.
    pub cause: String,
    pub reason: String,
    pub cure: String,
    pub from: SocketAddr,
    pub public_key: Option<String>,
    /// The key is that of a peer.
    pub is_peer: bool,
    pub name: Option<String>,
    pub count: u64,
    /// Unix time.
    pub latest: u64,
}

impl RefusedHandshake {
    /// The caller's address, and who it is as far as we know. The name is not escaped.
    pub fn caller(&self) -> String {
        match (&self.public_key, &self.name) {
            (_, Some(name)) => format!("peer {name} at {}", self.from),
            (Some(key), _) if self.is_peer => format!("peer {key} at {}", self.from),
            (Some(key), _) => format!("{}, key {key}", self.from),
            (None, _) => self.from.to_string(),
        }
    }
}

impl Status {
    pub fn refusal_of(&self, peer: &Peer) -> Option<&RefusedHandshake> {
        let mut of_peers = self.refused_handshakes.iter().take_while(|it| it.is_peer);
        of_peers.find(|it| it.public_key.as_ref() == Some(&peer.public_key))
    }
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

#[derive(Default, Serialize, Deserialize)]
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
    /// The Unix time at which the peer was found not to answer, while we have traffic for it.
    pub silent_since: Option<u64>,
    /// The round trip of the latest handshake that could be timed.
    pub rtt_ms: Option<f64>,
    /// `None` unless the peer has sent data since it was last idle.
    pub loss: Option<Loss>,
}

impl Peer {
    /// The peer's name, or else its public key. The name is not escaped.
    pub fn title(&self) -> &str {
        let name = self.name.as_deref().filter(|name| !name.is_empty());
        name.unwrap_or(&self.public_key)
    }

    /// The single addresses among the allowed IPs, which are usually the peer's own in the tunnel,
    /// and then the networks.
    pub fn addresses(&self) -> impl Iterator<Item = String> {
        let (all, is_host) = (|| self.allowed_ips.iter(), |it: &&IpNet| is_host(it));
        let hosts = all().filter(is_host).map(|it| it.addr().to_string());
        hosts.chain(all().filter(move |it| !is_host(it)).map(IpNet::to_string))
    }

    pub fn recent_loss(&self) -> Option<f64> {
        self.loss?.recent_share()
    }
}

pub fn is_host(prefix: &IpNet) -> bool {
    prefix.prefix_len() == prefix.max_prefix_len()
}

/// The data messages that a peer has sent, by their counters, and those that have arrived.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Loss {
    pub expected: u64,
    pub received: u64,
    /// The same for about the last minute.
    pub recent_expected: u64,
    pub recent_lost: u64,
    /// `None` if the peer has sent nothing in that time.
    pub recent_percent: Option<f64>,
}

impl Loss {
    /// From 0 to 1.
    pub fn recent_share(&self) -> Option<f64> {
        (self.recent_expected > 0).then(|| self.recent_lost as f64 / self.recent_expected as f64)
    }
}
