//! What operators are told: which flows are offloaded, and why other packets are not.

use tightwire_dataplane::{Traffic, TunnelId};
use tightwire_packet::Tuple;
use tightwire_ruleset::Objection;

/// Why a packet takes the kernel path on a host with a firewall.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SlowReason {
    /// The flow is short or has just begun, or the rules or routes have just changed.
    NewFlow,
    /// A rule must see each packet.
    Rule,
    /// It is not a whole TCP or UDP packet without IP options.
    Protocol,
    /// This host has sent the packet into the tunnel.
    Local,
    /// The flow has no conntrack entry, or one with a helper or another extension.
    Conntrack,
    /// The input or output device is not accelerated, or is not the flow's usual one.
    Device,
    /// The table is full, or the flow's client has had its share.
    TableFull,
    /// The flow is offloaded, but the packet's route, its size or its peer's outer flow is not.
    Path,
}

impl SlowReason {
    pub const ALL: [Self; 8] = [
        Self::NewFlow,
        Self::Rule,
        Self::Protocol,
        Self::Local,
        Self::Conntrack,
        Self::Device,
        Self::TableFull,
        Self::Path,
    ];

    /// Users rely on these names.
    pub fn name(self) -> &'static str {
        match self {
            Self::NewFlow => "new_flow",
            Self::Rule => "rule",
            Self::Protocol => "protocol",
            Self::Local => "local",
            Self::Conntrack => "conntrack",
            Self::Device => "device",
            Self::TableFull => "table_full",
            Self::Path => "path",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Refusal {
    pub reason: SlowReason,
    /// Present for [`SlowReason::Rule`].
    pub objection: Option<Objection>,
}

impl From<SlowReason> for Refusal {
    fn from(reason: SlowReason) -> Self {
        let objection = None;
        Self { reason, objection }
    }
}

impl From<Objection> for Refusal {
    fn from(objection: Objection) -> Self {
        match objection {
            Objection::NoConntrackEntry => SlowReason::Conntrack.into(),
            _ => Self {
                reason: SlowReason::Rule,
                objection: Some(objection),
            },
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// Whether the host has a firewall, and a port on which flows can be offloaded.
    pub is_active: bool,
    /// What offload lacks on this host, with the cure.
    pub unavailable: Option<String>,
    /// Of all tunnels.
    pub flows: usize,
    pub limit: usize,
    /// By tunnel. A tunnel that has had no sample may be missing.
    pub tunnels: Vec<TunnelSummary>,
}

/// The packets are estimated from samples.
#[derive(Clone, Debug, Default)]
pub struct TunnelSummary {
    pub flows: usize,
    /// Since the start, in the order of [`SlowReason::ALL`].
    pub kernel_packets: [u64; SlowReason::ALL.len()],
    /// The rules that have cost the most packets since the rules last changed, the worst first.
    pub objections: Vec<(Objection, u64)>,
}

#[derive(Clone, Debug)]
pub struct FlowReport {
    pub tunnel: TunnelId,
    /// The second tunnel of a flow between two.
    pub other_tunnel: Option<TunnelId>,
    /// Whether these are a peer's data messages.
    pub is_outer: bool,
    /// The original and the reply direction.
    pub directions: [DirectionReport; 2],
}

#[derive(Clone, Debug)]
pub struct DirectionReport {
    /// As the packets arrive.
    pub tuple: Tuple,
    /// As the packets leave.
    pub translated: Tuple,
    /// Interface indexes. `None` is the tunnel's UDP socket.
    pub input: Option<u32>,
    pub output: Option<u32>,
    /// `None` if the direction is fast.
    pub refusal: Option<Refusal>,
    pub traffic: Traffic,
}
