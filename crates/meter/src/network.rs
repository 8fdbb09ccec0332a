//! The addresses, keys and routes of a workload, and its packets as bytes.
//!
//! The near hosts are behind one router. Sessions are agreed without handshakes.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;

use ipnet::IpNet;
use tightwire_crypto::Key;
use tightwire_dataplane::{
    Forwarding, ForwardingTable, Lanes, NeighbourUse, NextHop, Path, PeerPath, PeerRef, PortId,
    PortRoute, Target, TunnelId, TunnelSetup,
};
use tightwire_packet::checksum::Sum;
use tightwire_packet::{Ecn, PrefixTable, Transport, Tuple, UdpTemplate, ethernet, tcp};
use tightwire_protocol::{Command, Endpoint, Instant, PeerId, Session};

use crate::workload::PacketSpec;
use crate::{Direction, Workload};

pub(crate) const MTU: usize = 1500;
pub(crate) const TTL: u8 = 64;
/// Ethernet, IPv4 and UDP.
pub(crate) const HEADERS: usize = ethernet::HEADER_LEN + 28;
/// One port serves as both LAN and WAN, which saves frames but no work.
const PORT: PortId = PortId(0);
pub(crate) const DEVICE: u32 = 1;
pub(crate) const MAC: ethernet::Mac = [2; 6];
const NEAR_HOSTS: u32 = 0x0a00_0000;
const FAR_HOSTS: u32 = 0x8000_0000;
const ENDPOINTS: u32 = 0x6440_0000;
const LISTEN_PORT: u16 = 51820;
/// The hosts' ports start above the well-known ones.
const HOST_PORTS: Range<usize> = 1024..65_536;
/// The offsets of the protocol and the checksum in an IPv4 header, and that header's length.
const PROTOCOL: usize = 9;
const IP_CHECKSUM: usize = 10;
const IP_LEN: usize = 20;
const TCP_LEN: usize = 20;
const TCP_CHECKSUM: usize = 16;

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
pub(crate) fn sockets(peer: usize) -> [SocketAddr; 2] {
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
            device: DEVICE,
            ethernet: ethernet::Header::new(MAC, MAC, true),
            mtu,
            is_filtered: self.offloaded.is_some(),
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
                device: DEVICE,
                template: template(ours, theirs, TTL),
                mtu: 1600,
                is_filtered: self.offloaded.is_some(),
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

    /// The tuples with which a flow's packets arrive: those from the far host, and the answers.
    pub(crate) fn tuples(&self, prefix: usize, flow: usize) -> [Tuple; 2] {
        let socket = |address, number: usize| {
            let port = HOST_PORTS.start + number % HOST_PORTS.len();
            SocketAddr::new(ip(address), port as u16)
        };
        let original = Tuple {
            transport: self.offloaded.unwrap_or(Transport::Udp),
            source: SocketAddr::new(ip(far_network(prefix) + 1 + flow as u32 % 250), 443),
            destination: socket(NEAR_HOSTS + 1 + flow as u32, flow),
        };
        let source = match self.offloaded {
            Some(_) => socket(NEAR_HOSTS, prefix + flow),
            None => original.source,
        };
        [original, Tuple { source, ..original }.inverse()]
    }

    /// The length of a plain packet's IP and transport headers.
    pub(crate) fn headers_len(&self) -> usize {
        match self.offloaded {
            Some(Transport::Tcp) => IP_LEN + TCP_LEN,
            _ => HEADERS - ethernet::HEADER_LEN,
        }
    }

    /// Fills an Ethernet frame with a plain packet, as it arrives or as it should leave.
    pub(crate) fn write_plain(
        &self,
        spec: PacketSpec,
        number: usize,
        is_forwarded: bool,
        frame: &mut [u8],
    ) {
        let [original, reply] = self.tuples(spec.prefix, spec.flow);
        let tuple = match (self.direction, is_forwarded) {
            (Direction::Encrypt, false) => reply,
            (Direction::Encrypt, true) => original.inverse(),
            (Direction::Decrypt, false) => original,
            (Direction::Decrypt, true) => reply.inverse(),
        };
        write_packet(
            tuple,
            TTL - u8::from(is_forwarded),
            spec.sequence,
            number,
            frame,
        );
    }
}

/// Fills an Ethernet frame with a packet whose payload starts with its number.
pub(crate) fn write_packet(tuple: Tuple, ttl: u8, sequence: u32, number: usize, frame: &mut [u8]) {
    let (from, to, prefix) = (
        tuple.source,
        tuple.destination,
        (number as u32).to_le_bytes(),
    );
    frame[HEADERS..].fill(number as u8);
    template(from, to, ttl).write(frame, &prefix, Ecn::NotEct, 0);
    if tuple.transport == Transport::Udp {
        return;
    }
    // The datagram becomes a segment with the same ports, which acknowledges nothing new.
    let (ip, segment) = frame[ethernet::HEADER_LEN..].split_at_mut(IP_LEN);
    ip[PROTOCOL] = Transport::Tcp as u8;
    set_checksum(ip, IP_CHECKSUM, Sum::default());
    segment[4..8].copy_from_slice(&sequence.to_be_bytes());
    segment[8..TCP_LEN].copy_from_slice(&[0, 0, 0, 0, 0x50, tcp::ACK, 0xff, 0xff, 0, 0, 0, 0]);
    segment[TCP_LEN..][..prefix.len()].copy_from_slice(&prefix);
    let pseudo_header = Sum::pseudo_header(from.ip(), to.ip(), ip[PROTOCOL], segment.len() as u16);
    set_checksum(segment, TCP_CHECKSUM, pseudo_header);
}

fn set_checksum(bytes: &mut [u8], field: usize, start: Sum) {
    bytes[field..][..2].fill(0);
    let checksum = (start + Sum::of(bytes)).checksum();
    bytes[field..][..2].copy_from_slice(&checksum);
}
