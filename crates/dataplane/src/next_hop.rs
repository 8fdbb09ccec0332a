//! Where packets go next, as the control thread has learnt it from Linux.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tightwire_packet::{IpPacket, PrefixTable, Probe, UdpTemplate, ethernet};
use tightwire_protocol::Endpoint;

use crate::{PortId, Routes, TunnelId};

/// The way to a peer, for as long as it stays at this endpoint.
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
    /// Linux would route the sealed packet into a tunnel, again and again.
    Loop,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortRoute {
    pub port: PortId,
    pub template: UdpTemplate,
    /// The path MTU. A longer packet goes through the socket, where Linux fragments it.
    pub mtu: u16,
    /// It is only for packets that may [bypass](ForwardingTable::bypass) the firewall.
    pub is_filtered: bool,
}

/// What Linux would do with a packet for some address.
#[derive(Clone)]
// A tag of its own is quicker to test than one in a niche.
#[repr(u8)]
pub enum Target {
    NextHop(NextHop),
    /// Each neighbour on a link has its own.
    OnLink(Arc<PrefixTable<Target>>),
    Multipath(Arc<Multipath>),
    Tunnel {
        id: TunnelId,
        mtu: u16,
    },
    /// A neighbour that Linux must be asked to resolve, since it may choose another itself.
    Unresolved(NeighbourUse),
    Local,
    /// Something else, or we are not sure.
    Kernel,
}

/// A resolved neighbour on a port.
#[derive(Clone)]
pub struct NextHop {
    pub port: PortId,
    pub ethernet: ethernet::Header,
    pub mtu: u16,
    /// It is only for packets that may [bypass](ForwardingTable::bypass) the firewall.
    pub is_filtered: bool,
    pub usage: NeighbourUse,
}

/// Whether packets go to a neighbour. Linux cannot know, and would never check that it is there.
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

/// The members of a multipath route or of a bond. A flow keeps to one.
pub struct Multipath {
    /// Each with the sum of its weight and those before it.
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

    /// The hop or tunnel that the packet's flow comes to.
    fn follow(&self, packet: &IpPacket<&mut [u8]>) -> Option<&Target> {
        // Nested spreads must not all pick their first member for the same flows.
        let mut salt = 0;
        let mut target = self.pick(packet, salt)?;
        loop {
            salt += 1;
            target = match target {
                Target::OnLink(neighbours) => neighbours.lookup(packet.destination())?,
                Target::Multipath(spread) => spread.pick(packet, salt)?,
                Target::Unresolved(usage) => {
                    usage.note();
                    return None;
                }
                last => return Some(last),
            };
        }
    }

    fn pick(&self, packet: &IpPacket<&mut [u8]>, salt: u32) -> Option<&Target> {
        let total = self.members.last()?.0;
        let share = (u64::from(packet.flow_hash(self.by_ports, salt)) * u64::from(total)) >> 32;
        let place = (self.members).partition_point(|&(sum, _)| u64::from(sum) <= share);
        Some(&self.members.get(place)?.1)
    }
}

/// The kernel's settings for packets that come from a tunnel's device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Forwarding {
    pub ipv4: bool,
    pub ipv6: bool,
    pub rp_filter: bool,
    /// The firewall must see what this device forwards, in either direction.
    pub is_filtered: bool,
}

/// An immutable picture of the host's routing, for opened packets.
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

/// Where the lane sends an opened packet itself.
#[derive(Clone, Copy)]
pub enum Onward<'a> {
    NextHop(&'a NextHop),
    Tunnel(TunnelId),
}

#[derive(Clone, Copy)]
pub(crate) struct Way<'a> {
    pub onward: Onward<'a>,
    pub mtu: u16,
    /// Other flows between the same addresses may go elsewhere.
    pub is_spread: bool,
}

/// A packet's source and destination.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub source: Probe,
    pub destination: Probe,
}

impl Ends {
    #[inline(always)]
    pub fn of(packet: &IpPacket<impl AsRef<[u8]>>) -> Self {
        Self {
            source: Probe::new(packet.source()),
            destination: Probe::new(packet.destination()),
        }
    }

    #[inline(always)]
    pub fn cover(&self, packet: &IpPacket<impl AsRef<[u8]>>) -> bool {
        self.source.covers(packet.source()) && self.destination.covers(packet.destination())
    }
}

impl ForwardingTable {
    /// Where a lane would send an opened packet that has come by a port. `None` is to Linux.
    pub fn foresee(&self, from: TunnelId, packet: &IpPacket<&mut [u8]>) -> Option<Onward<'_>> {
        let way = self.find(from, packet, &mut Ends::of(packet))?;
        let is_fit = packet.is_plainly_forwardable() && packet.bytes().len() <= way.mtu.into();
        is_fit.then_some(way.onward)
    }

    /// Where Linux would send this packet, if it is plainly forwardable and fits. `None` leaves it
    /// to Linux.
    #[inline(always)]
    pub(crate) fn find(
        &self,
        from: TunnelId,
        packet: &IpPacket<&mut [u8]>,
        ends: &mut Ends,
    ) -> Option<Way<'_>> {
        let forwarding = self.forwarding.get(usize::from(from.0))?;
        if !self.admits(from, forwarding, ends) {
            return None;
        }
        let mut target = self.target(&mut ends.destination)?;
        if let Target::OnLink(neighbours) = target {
            target = neighbours.probe(&mut ends.destination)?;
        }
        let is_spread = matches!(target, Target::Multipath(_));
        if let Target::Multipath(spread) = target {
            target = spread.follow(packet)?;
        }
        let (onward, mtu, is_filtered) = match target {
            Target::NextHop(hop) => {
                hop.usage.note();
                (Onward::NextHop(hop), hop.mtu, hop.is_filtered)
            }
            &Target::Tunnel { id, mtu } => {
                let is_filtered = self.forwarding.get(usize::from(id.0))?.is_filtered;
                (Onward::Tunnel(id), mtu, is_filtered)
            }
            _ => return None,
        };
        let may_pass = !(is_filtered || forwarding.is_filtered) || self.bypasses(ends);
        may_pass.then_some(Way {
            onward,
            mtu,
            is_spread,
        })
    }

    /// Padding ends at the MTU of a packet's route, which is there to make the outer packet fit.
    #[inline(always)]
    pub(crate) fn route_mtu_below(&self, padded: usize, packet: &[u8]) -> Option<u16> {
        self.narrowest_route.filter(|&mtu| padded > mtu.into())?;
        match *self.target(&mut Probe::new(IpPacket::parse(packet)?.destination()))? {
            Target::Tunnel { mtu, .. } => Some(mtu),
            _ => None,
        }
    }

    #[inline(always)]
    pub(crate) fn bypasses(&self, ends: &mut Ends) -> bool {
        let covers = |address| self.bypass.probe(address).is_some();
        covers(&mut ends.source) && covers(&mut ends.destination)
    }

    /// Whether Linux is sure to accept the packet's source, and to route by its destination.
    #[inline(always)]
    fn admits(&self, from: TunnelId, settings: &Forwarding, ends: &mut Ends) -> bool {
        let has_rule = |address: &mut Probe| {
            (self.policy_sources.as_ref()).is_some_and(|sources| sources.probe(address).is_some())
        };
        if has_rule(&mut ends.source) {
            return false;
        }
        if !ends.source.is_ipv4() {
            return settings.ipv6;
        }
        settings.ipv4
            && match self.target(&mut ends.source) {
                Some(&Target::Tunnel { id, .. }) if id == from && self.policy_sources.is_none() => {
                    true
                }
                None | Some(Target::Local) => false,
                Some(_) if !settings.rp_filter => true,
                // The filter looks for the way of an answer, whose source is our destination.
                Some(back) => back.can_enter(from) && !has_rule(&mut ends.destination),
            }
    }

    #[inline(always)]
    fn target(&self, address: &mut Probe) -> Option<&Target> {
        let place = self.routes.shard(address)?.probe(address);
        let target = place.and_then(|&place| self.targets.get(place as usize));
        Some(target.unwrap_or(&Target::Kernel))
    }
}

impl Target {
    #[inline(always)]
    fn can_enter(&self, tunnel: TunnelId) -> bool {
        let is_tunnel = |target: &Self| matches!(target, &Self::Tunnel { id, .. } if id == tunnel);
        match self {
            Self::Multipath(spread) => spread.members.iter().any(|(_, member)| is_tunnel(member)),
            other => is_tunnel(other),
        }
    }
}
