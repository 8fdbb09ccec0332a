//! Which packets a gateway gets.

use std::fmt;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde::Serialize;
use tightwire_packet::Transport;

/// Short, medium and full IP packets, in the ratio 7:4:1.
pub const IMIX: [usize; 12] = [48, 48, 48, 48, 48, 48, 48, 576, 576, 576, 576, 1420];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Encrypt,
    Decrypt,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Encrypt, Self::Decrypt];
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Encrypt => "encrypt",
            Self::Decrypt => "decrypt",
        })
    }
}

/// Each packet's length, prefix and flow are drawn at random.
#[derive(Clone, Debug)]
pub struct Workload {
    pub direction: Direction,
    /// The lengths of the IPv4 packets, from 32 to 1500.
    pub lengths: Vec<usize>,
    /// The flows for each prefix. They differ in both addresses and a port.
    pub flows: usize,
    pub tunnels: usize,
    /// The peers of all tunnels together, assigned to the tunnels round-robin.
    pub peers: usize,
    /// Scattered /24s, assigned to the peers round-robin. Each is an allowed IP and a route.
    pub prefixes: usize,
    /// The share of all packets that the first prefix gets beyond its own.
    pub heavy_share: f64,
    /// The queues of each port. By default there is one for each lane.
    pub queues: Option<usize>,
    /// The protocol of the flows, if the host has rules. Each flow is then offloaded, and its far
    /// host masqueraded. TCP needs lengths from 44.
    pub offloaded: Option<Transport>,
}

/// One packet of a workload.
#[derive(Clone, Copy)]
pub(crate) struct PacketSpec {
    pub len: usize,
    pub prefix: usize,
    pub peer: usize,
    pub flow: usize,
    /// TCP's sequence number.
    pub sequence: u32,
}

impl Workload {
    /// One flow through one tunnel.
    pub fn new(direction: Direction, lengths: &[usize]) -> Self {
        Self {
            direction,
            lengths: lengths.to_vec(),
            flows: 1,
            tunnels: 1,
            peers: 1,
            prefixes: 1,
            heavy_share: 0.0,
            queues: None,
            offloaded: None,
        }
    }

    pub fn with_flows(self, flows: usize) -> Self {
        Self { flows, ..self }
    }

    pub fn masqueraded(self, transport: Transport) -> Self {
        let offloaded = Some(transport);
        Self { offloaded, ..self }
    }

    /// Each tunnel has one peer and one prefix.
    pub fn with_tunnels(self, tunnels: usize) -> Self {
        Self {
            tunnels,
            ..self.with_peers(tunnels, tunnels)
        }
    }

    pub fn with_peers(self, peers: usize, prefixes: usize) -> Self {
        Self {
            peers,
            prefixes,
            ..self
        }
    }

    pub(crate) fn random_packet(&self, random: &mut StdRng, sequence: u32) -> PacketSpec {
        let prefix = match random.random_bool(self.heavy_share) {
            true => 0,
            false => random.random_range(0..self.prefixes),
        };
        PacketSpec {
            len: *self.lengths.choose(random).expect("there is a length"),
            prefix,
            peer: prefix % self.peers,
            flow: random.random_range(0..self.flows),
            sequence,
        }
    }

    /// The queue that a NIC's RSS would choose. All of a peer's data messages have the same addresses and ports.
    pub(crate) fn queue(&self, spec: PacketSpec, queues: usize) -> usize {
        let flow = match self.direction {
            Direction::Encrypt => spec.prefix * self.flows + spec.flow,
            Direction::Decrypt => spec.peer,
        };
        let hash = (flow as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        ((hash * queues as u64) >> 32) as usize
    }
}
