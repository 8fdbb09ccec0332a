//! The addresses, keys and routes of a workload, and its packets as bytes.
//!
//! The near hosts are behind one router. Sessions are agreed without handshakes.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use tightwire_crypto::Key;
use tightwire_dataplane::{
    Forwarding, ForwardingTable, Lanes, NeighbourUse, NextHop, Path, PeerPath, PeerRef, PortId,
    PortRoute, Target, TunnelId, TunnelSetup,
};
use tightwire_packet::{Ecn, PrefixTable, UdpTemplate, ethernet};
use tightwire_protocol::{Command, Endpoint, Instant, PeerId, Session};

use crate::workload::PacketSpec;
use crate::{Direction, Workload};

pub(crate) const MTU: usize = 1500;
pub(crate) const TTL: u8 = 64;
/// Ethernet, IPv4 and UDP.
pub(crate) const HEADERS: usize = ethernet::HEADER_LEN + 28;
/// One port serves as both LAN and WAN, which saves frames but no work.
const PORT: PortId = PortId(0);
const MAC: ethernet::Mac = [2; 6];
const NEAR_HOSTS: u32 = 0x0a00_0000;
const FAR_HOSTS: u32 = 0x8000_0000;
const ENDPOINTS: u32 = 0x6440_0000;
const LISTEN_PORT: u16 = 51820;

/// A peer's end of its session.
pub(crate) struct RemotePeer {
    /// The key for the messages that the peer receives.
    pub opening: Key,
    pub sealing: Key,
    pub next_counter: u64,
}

fn ip(bits: u32) -> IpAddr {
    Ipv4Addr::from_bits(bits).into()
}

/// An odd factor maps distinct numbers to distinct ones.
fn scatter(number: usize) -> u32 {
    (number as u32).wrapping_mul(0x9e37_79b1)
}

fn far_network(prefix: usize) -> u32 {
    FAR_HOSTS | scatter(prefix) << 10 >> 2
}

fn key(peer: usize, direction: Direction) -> [u8; 32] {
    let mut key = [direction as u8 + 1; 32];
    key[..8].copy_from_slice(&(peer as u64).to_le_bytes());
    key
}

/// Our socket address and the peer's.
fn sockets(peer: usize) -> [SocketAddr; 2] {
    [0, peer as u32 + 1].map(|host| SocketAddr::new(ip(ENDPOINTS + host), LISTEN_PORT))
}

fn template(from: SocketAddr, to: SocketAddr, ttl: u8) -> UdpTemplate {
    UdpTemplate::new((MAC, from), (MAC, to), ttl).expect("both are IPv4")
}

/// The index in the messages that the peer sends. The messages to it have the peer's number.
pub(crate) fn local_index(peer: usize) -> u32 {
    scatter(peer)
}

/// Writes the outer headers of a message from the peer.
pub(crate) fn write_outer(peer: usize, header: &[u8; 16], frame: &mut [u8]) {
    let [ours, theirs] = sockets(peer);
    template(theirs, ours, TTL).write(frame, header, Ecn::NotEct, 0);
}

impl RemotePeer {
    pub fn new(peer: usize) -> Self {
        Self {
            opening: Key::new(&key(peer, Direction::Encrypt)),
            sealing: Key::new(&key(peer, Direction::Decrypt)),
            next_counter: 0,
        }
    }
}

impl Workload {
    pub(crate) fn tunnel_of(&self, peer: usize) -> TunnelId {
        TunnelId((peer % self.tunnels) as u16)
    }

    fn peer_id(&self, peer: usize) -> PeerId {
        PeerId((peer / self.tunnels) as u32)
    }

    /// Each prefix with its peer.
    fn networks(&self) -> impl Iterator<Item = (IpNet, usize)> {
        let network = |prefix| IpNet::new_assert(ip(far_network(prefix)), 24);
        (0..self.prefixes).map(move |prefix| (network(prefix), prefix % self.peers))
    }

    pub(crate) fn tunnel_setups(&self) -> Vec<TunnelSetup> {
        let setup = |tunnel: usize| {
            let own = self
                .networks()
                .filter(|(_, it)| it % self.tunnels == tunnel);
            TunnelSetup {
                mtu: MTU as u16,
                clamp_mss: false,
                peers: (self.peers - tunnel).div_ceil(self.tunnels),
                allowed_ips: own.map(|(net, peer)| (net, self.peer_id(peer))).collect(),
            }
        };
        (0..self.tunnels).map(setup).collect()
    }

    pub(crate) fn forwarding_table(&self) -> ForwardingTable {
        let mtu = MTU as u16;
        let tunnels = (0..self.tunnels).map(|it| Target::Tunnel {
            id: self.tunnel_of(it),
            mtu,
        });
        let router = Target::NextHop(NextHop {
            port: PORT,
            device: 1,
            ethernet: ethernet::Header::new(MAC, MAC, true),
            mtu,
            is_filtered: false,
            usage: NeighbourUse::default(),
        });
        let far = (self.networks()).map(|(net, peer)| (net, self.tunnel_of(peer).0.into()));
        let near = (IpNet::new_assert(ip(NEAR_HOSTS), 8), self.tunnels as u32);
        let table: PrefixTable<u32> = far.chain([near]).collect();
        let forwarding = Forwarding {
            ipv4: true,
            rp_filter: true,
            ..Forwarding::default()
        };
        ForwardingTable {
            routes: Arc::new([(IpNet::default(), Arc::new(table))].into_iter().collect()),
            targets: tunnels.chain([router]).collect(),
            forwarding: vec![forwarding; self.tunnels],
            ..ForwardingTable::default()
        }
    }

    /// Sends the lanes all that the control thread would for a peer.
    pub(crate) fn connect(&self, lanes: &Lanes, now: Instant, peer: usize) {
        let (tunnel, id, [ours, theirs]) =
            (self.tunnel_of(peer), self.peer_id(peer), sockets(peer));
        let endpoint = Endpoint::new(theirs, Some(ours.ip()));
        let path = PeerPath {
            endpoint,
            keeps_source: true,
            path: Path::Port(PortRoute {
                port: PORT,
                device: 1,
                template: template(ours, theirs, TTL),
                mtu: 1600,
                is_filtered: false,
                is_translated: false,
            }),
        };
        let locate = Command::SetEndpoint {
            endpoint,
            learnt: now,
            tell_peer: false,
        };
        let keys = Direction::BOTH.map(|direction| key(peer, direction));
        let session = Session::agreed(now, keys, local_index(peer), peer as u32);
        let id = PeerRef::new(tunnel, id);
        lanes.command(id, locate);
        lanes.set_path(id, path);
        lanes.command(id, Command::Install(session));
    }

    /// Fills an Ethernet frame with a plain packet, whose payload starts with its number.
    pub(crate) fn write_plain(&self, spec: PacketSpec, number: usize, ttl: u8, frame: &mut [u8]) {
        let flow = spec.flow as u32;
        let near = SocketAddr::new(ip(NEAR_HOSTS + 1 + flow), 1024 + flow as u16);
        let far = SocketAddr::new(ip(far_network(spec.prefix) + 1 + flow % 250), 443);
        let template = match self.direction {
            Direction::Encrypt => template(near, far, ttl),
            Direction::Decrypt => template(far, near, ttl),
        };
        frame[HEADERS..].fill(number as u8);
        template.write(frame, &(number as u32).to_le_bytes(), Ecn::NotEct, 0);
    }
}
