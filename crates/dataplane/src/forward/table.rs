//! The routes, next hops and paths to peers, as the control thread has learnt them from Linux.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tightwire_packet::{IpPacket, PrefixTable, UdpTemplate, ethernet};
use tightwire_protocol::Endpoint;

use crate::{Egress, PortId, Routes, TunnelId};

/// How to reach a peer, for as long as it stays at this endpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerPath {
    pub endpoint: Endpoint,
    /// Whether the socket sends from the endpoint's local address. If not, routing picks one.
    pub keeps_source: bool,
    pub path: Path,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Path {
    #[default]
    Socket,
    Port(PortRoute),
    /// Linux would route the encrypted packet into a tunnel, again and again.
    Loop,
}

impl Path {
    #[inline(always)]
    pub(crate) fn port_route(&self) -> Option<&PortRoute> {
        match self {
            Self::Port(route) => Some(route),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortRoute {
    pub port: PortId,
    /// The index of the egress device, which may be a VLAN, bond or bridge above the port.
    pub device: u32,
    pub template: UdpTemplate,
    /// The path MTU. A longer packet goes through the socket, where Linux fragments it.
    pub mtu: u16,
    /// The egress device has a firewall hook.
    pub is_filtered: bool,
    /// NAT translates the outer packets, so they can skip Linux only as an offloaded flow.
    pub is_translated: bool,
}

impl PortRoute {
    /// Whether netfilter acts on the outer packets.
    #[inline(always)]
    pub fn needs_offload(&self) -> bool {
        self.is_filtered | self.is_translated
    }
}

/// What Linux would do with a packet for some address.
#[derive(Clone)]
// A tag of its own is quicker to test than one in a niche.
#[repr(u8)]
pub enum Target {
    NextHop(NextHop),
    /// A connected route, with a target for each neighbour.
    OnLink(Arc<PrefixTable<Target>>),
    Multipath(Arc<Multipath>),
    Tunnel {
        id: TunnelId,
        mtu: u16,
    },
    /// A multipath member whose neighbour Linux must be asked to resolve, since Linux itself may
    /// never choose that member.
    Unresolved(NeighbourUse),
    Local,
    /// Any other route, or one that the fast path cannot be sure of.
    Kernel,
}

/// A resolved neighbour on a port.
#[derive(Clone)]
pub struct NextHop {
    pub port: PortId,
    /// The index of the egress device, which may be a VLAN, bond or bridge above the port.
    pub device: u32,
    pub ethernet: ethernet::Header,
    pub mtu: u16,
    /// The egress device has a firewall hook.
    pub is_filtered: bool,
    pub usage: NeighbourUse,
}

/// Whether the fast path sends to a neighbour. Linux does not see those packets, so it would never
/// probe the neighbour unless the control thread told it.
#[derive(Clone, Default)]
pub struct NeighbourUse(Arc<AtomicBool>);

impl NeighbourUse {
    #[inline(always)]
    pub fn note(&self) {
        // A store for each packet would take the cache line from the other lanes.
        if !self.0.load(Ordering::Relaxed) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    /// Whether there was a packet since the last call.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

/// The members of a multipath route or of a bond. Each flow keeps to one member.
pub struct Multipath {
    /// Each member with the running total of the weights.
    members: Vec<(u32, Target)>,
    by_ports: bool,
}

impl Multipath {
    /// `members` have weights. With `by_ports`, the flows between two hosts are spread too.
    pub fn over(members: impl IntoIterator<Item = (u16, Target)>, by_ports: bool) -> Target {
        let add_up = |sum: &mut u32, (weight, target): (u16, Target)| {
            *sum += u32::from(weight);
            Some((*sum, target))
        };
        let mut members: Vec<_> = members.into_iter().scan(0, add_up).collect();
        match members.len() {
            0 => Target::Kernel,
            1 => members.remove(0).1,
            _ => Target::Multipath(Arc::new(Self { members, by_ports })),
        }
    }

    /// Selects the next hop or tunnel for the packet's flow. An offloaded flow keeps to the member
    /// that Linux has chosen, whose address masquerade may have given it.
    pub(super) fn select(
        &self,
        packet: &IpPacket<impl AsRef<[u8]>>,
        destination: IpAddr,
        wanted: Option<Egress>,
    ) -> Option<&Target> {
        let by_hash = self.pick(packet, 0)?.resolve(packet, destination);
        let is_wanted = |target: &&Target| wanted.is_none() || target.egress() == wanted;
        by_hash.filter(is_wanted).or_else(|| {
            let members = self.members.iter().filter(|_| wanted.is_some());
            let mut hops = members.filter_map(|it| it.1.resolve(packet, destination));
            hops.find(is_wanted)
        })
    }

    fn pick(&self, packet: &IpPacket<impl AsRef<[u8]>>, salt: u32) -> Option<&Target> {
        let total = self.members.last()?.0;
        let share = (u64::from(packet.flow_hash(self.by_ports, salt)) * u64::from(total)) >> 32;
        let index = (self.members).partition_point(|&(sum, _)| u64::from(sum) <= share);
        Some(&self.members.get(index)?.1)
    }
}

/// The kernel's settings for packets that come from a tunnel's device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Forwarding {
    pub ipv4: bool,
    pub ipv6: bool,
    pub rp_filter: bool,
    /// A firewall hook sees what this device forwards, in either direction.
    pub is_filtered: bool,
}

/// An immutable snapshot of the host's routing, for decrypted packets.
#[derive(Default)]
pub struct ForwardingTable {
    pub routes: Arc<Routes>,
    pub targets: Vec<Target>,
    /// The least MTU of those routes into tunnels that have one of their own.
    pub narrowest_route: Option<u16>,
    /// Sources that have routing rules of their own.
    pub policy_sources: Option<PrefixTable<()>>,
    /// A packet between two of these addresses may skip the firewall.
    pub bypass: Arc<PrefixTable<()>>,
    /// By tunnel.
    pub forwarding: Vec<Forwarding>,
}

impl NextHop {
    #[inline(always)]
    pub(super) fn egress(&self) -> Egress {
        Egress::neighbour(self.device, self.ethernet.destination())
    }
}

impl Target {
    fn egress(&self) -> Option<Egress> {
        match self {
            Self::NextHop(hop) => Some(hop.egress()),
            &Self::Tunnel { id, .. } => Some(Egress::tunnel(id)),
            _ => None,
        }
    }

    /// Follows a member of a multipath route to its next hop or tunnel.
    fn resolve(&self, packet: &IpPacket<impl AsRef<[u8]>>, destination: IpAddr) -> Option<&Self> {
        // A bond beneath a multipath route must not get only the flows for one of its members.
        let (mut target, mut salt) = (self, 0);
        loop {
            salt += 1;
            target = match target {
                Self::OnLink(neighbours) => neighbours.lookup(destination)?,
                Self::Multipath(nested) => nested.pick(packet, salt)?,
                Self::Unresolved(usage) => {
                    usage.note();
                    return None;
                }
                last => return Some(last),
            };
        }
    }

    #[inline(always)]
    pub(super) fn leads_into(&self, tunnel: TunnelId) -> bool {
        let is_tunnel = |target: &Self| matches!(target, &Self::Tunnel { id, .. } if id == tunnel);
        match self {
            Self::Multipath(multipath) => multipath
                .members
                .iter()
                .any(|(_, member)| is_tunnel(member)),
            other => is_tunnel(other),
        }
    }
}
