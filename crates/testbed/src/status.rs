//! The output of `tightwire show --json`, read as any user's program would read it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
pub struct Status {
    pub name: String,
    pub public_key: String,
    pub listen_port: u16,
    pub warnings: Vec<String>,
    pub threading: String,
    pub lanes: usize,
    pub workers: usize,
    pub threads: Vec<ThreadStatus>,
    pub peer_moves: u64,
    pub busy_poll: bool,
    pub interrupts: Vec<Interrupt>,
    pub frame_pools: Vec<FramePool>,
    pub crypto: String,
    pub ports: Vec<PortStatus>,
    pub frames: Frames,
    pub packets: Packets,
    /// Benchmarks also run releases from before flow offload.
    #[serde(default)]
    pub offload: OffloadStatus,
    pub handshakes: Handshakes,
    pub drops: BTreeMap<String, u64>,
    pub peers: Vec<PeerStatus>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ThreadStatus {
    pub name: String,
    pub cpus: Vec<usize>,
    pub busy_seconds: f64,
    pub packets: u64,
    pub handed_over: u64,
    pub batches_helped: u64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Interrupt {
    pub irq: u32,
    pub cpu: usize,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct FramePool {
    pub bytes: usize,
    pub huge_pages: bool,
    pub node: Option<usize>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct PortStatus {
    pub name: String,
    pub path: String,
    pub reason: Option<String>,
    pub kernel_path_chosen: bool,
    pub queues: u32,
    /// This and `rx_overflows` have an entry for each receive queue.
    pub rx_packets: Vec<u64>,
    pub rx_overflows: Vec<u64>,
    pub tx_drops: u64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Frames {
    pub total: usize,
    pub free: usize,
    pub receiving: usize,
    pub with_drivers: usize,
    pub processing: usize,
    pub sending: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Packets {
    pub fast: Counts,
    pub kernel: Counts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Counts {
    pub encrypted: u64,
    pub decrypted: u64,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct OffloadStatus {
    pub active: bool,
    pub unavailable: Option<String>,
    pub flows: usize,
    pub limit: usize,
    pub kernel_packets: BTreeMap<String, u64>,
    pub rules: Vec<SlowRule>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct SlowRule {
    pub rule: String,
    pub packets: u64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Handshakes {
    pub initiations_sent: u64,
    pub initiations_received: u64,
    pub responses_sent: u64,
    pub responses_received: u64,
    pub cookies_sent: u64,
    pub cookies_received: u64,
    pub completed: u64,
}

#[derive(Clone, Debug, Deserialize)]
pub struct PeerStatus {
    pub public_key: String,
    pub endpoint: Option<SocketAddr>,
    pub allowed_ips: Vec<String>,
    pub latest_handshake: u64,
    pub rx_bytes: u64,
    pub tx_bytes: u64,
    pub lane: Option<usize>,
    pub source_not_allowed: u64,
    pub last_refused_source: Option<IpAddr>,
}

impl Status {
    pub fn port(&self, name: &str) -> Result<&PortStatus> {
        let port = self.ports.iter().find(|port| port.name == name);
        port.with_context(|| format!("the gateway lists no port {name}"))
    }

    /// The drop counters that have moved since `earlier`, and by how much.
    pub fn drops_since(&self, earlier: &Status) -> BTreeMap<&str, u64> {
        let before = |cause| earlier.drops.get(cause).copied().unwrap_or(0);
        self.drops
            .iter()
            .map(|(cause, count)| (cause.as_str(), count - before(cause)))
            .filter(|&(_, count)| count > 0)
            .collect()
    }
}

impl PortStatus {
    /// Returns an empty string if the port gives no reason.
    pub fn reason(&self) -> &str {
        self.reason.as_deref().unwrap_or_default()
    }
}

impl Packets {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            fast: self.fast.since(earlier.fast),
            kernel: self.kernel.since(earlier.kernel),
        }
    }

    /// The fraction of all packets that took the fast path.
    pub(crate) fn fast_share(self) -> f64 {
        let all = self.fast.total() + self.kernel.total();
        self.fast.total() as f64 / all.max(1) as f64
    }
}

impl Counts {
    pub fn total(self) -> u64 {
        self.encrypted + self.decrypted
    }

    fn since(self, earlier: Self) -> Self {
        Self {
            encrypted: self.encrypted - earlier.encrypted,
            decrypted: self.decrypted - earlier.decrypted,
        }
    }
}
