//! A tunnel on the control thread: the protocol's control half, joined to its sockets and its lane.

use std::net::SocketAddr;
use std::time::Duration;

use ipnet::IpNet;
use rand::RngExt;
use tightwire_config as config;
use tightwire_engine::{Lanes, TunnelId, Update};
use tightwire_linux::clock;
use tightwire_linux::netlink::{Flow, Netlink};
use tightwire_linux::provision::{Defences, Plan};
use tightwire_linux::udp::{self, Sockets};
use tightwire_protocol::limits::HANDSHAKE_QUEUE_LEN;
use tightwire_protocol::{
    self as protocol, Action, Endpoint, Instant, PeerConfig, PeerId, PublicKey,
};

use super::overflows::Overflows;
use super::peer_routes::PeerRoutes;
use super::router::Router;
use crate::Failure;
use crate::control_socket::Claim;

/// Longer than any handshake message, so that a longer datagram is not cut to a valid length.
const DATAGRAM_BYTES: usize = 256;
/// Datagrams to read from a socket in one round. Far more than are worked off, so that a flood
/// piles up where the protocol sees it and answers with cookies, and not in the kernel.
const READ_BUDGET: usize = HANDSHAKE_QUEUE_LEN;
/// Handshakes to work off in one round: about two milliseconds.
const HANDSHAKE_BUDGET: usize = 16;

/// What the lane and Linux know a tunnel by.
#[derive(Clone, Copy)]
pub struct Identity {
    pub id: TunnelId,
    pub device: u32,
    pub listen_port: u16,
    pub mark: Option<u32>,
}

impl Identity {
    pub fn flow_to(&self, endpoint: Endpoint) -> Flow {
        Flow {
            source: endpoint.local(),
            source_port: self.listen_port,
            destination: endpoint.remote(),
            mark: self.mark,
        }
    }
}

/// What `show` says of a peer, beyond what the protocol knows.
pub struct PeerLabel {
    pub name: Option<String>,
    pub public_key: PublicKey,
    pub allowed_ips: Vec<IpNet>,
    pub persistent_keepalive: Option<u16>,
}

pub struct Tunnel {
    pub name: String,
    pub identity: Identity,
    pub mtu: u16,
    pub plan: Plan,
    pub defences: Defences,
    /// By `PeerId`.
    pub peers: Vec<PeerLabel>,
    pub protocol: protocol::Tunnel,
    pub routes: PeerRoutes,
    pub sockets: Sockets,
    pub overflows: Overflows,
    /// Handshake messages that Linux refused to send.
    pub send_failures: u64,
    pub claim: Claim,
}

impl Tunnel {
    pub fn new(
        config: config::Tunnel,
        plan: Plan,
        identity: Identity,
        mtu: u16,
        sockets: Sockets,
        overflows: Overflows,
        claim: Claim,
    ) -> Result<Self, Failure> {
        let now = clock::now();
        let private_key = (config.private_key)
            .ok_or_else(|| Failure::new("the tunnel has no private key", "add one to its file"))?;
        let mut protocol = protocol::Tunnel::new(private_key, rand::rng().random());
        protocol.set_wall_clock(now, clock::wall());
        let mut peers = Vec::with_capacity(config.peers.len());
        for (peer, id) in config.peers.into_iter().zip((0..).map(PeerId)) {
            let keepalive = peer.persistent_keepalive;
            let settings = PeerConfig {
                public_key: peer.public_key,
                endpoint: peer.address(),
                preshared_key: peer.preshared_key,
                persistent_keepalive: keepalive.map(|seconds| Duration::from_secs(seconds.into())),
            };
            let added = protocol.add_peer(now, id, settings);
            added.map_err(|error| Failure::with_optional_cure(error, None))?;
            peers.push(PeerLabel {
                name: peer.name,
                public_key: peer.public_key,
                allowed_ips: peer.allowed_ips,
                persistent_keepalive: keepalive,
            });
        }
        Ok(Self {
            name: config.name,
            identity,
            mtu,
            defences: Defences::of(&mut Netlink::open()?, &plan)?,
            plan,
            routes: PeerRoutes::new(identity, peers.len()),
            peers,
            protocol,
            sockets,
            overflows,
            send_failures: 0,
            claim,
        })
    }

    /// A peer that has called meanwhile knows better where it is.
    pub fn offer_endpoint(&mut self, now: Instant, peer: PeerId, address: SocketAddr) {
        if self
            .protocol
            .peer_status(peer)
            .is_some_and(|status| status.endpoint.is_none())
        {
            self.protocol.set_endpoint(now, peer, address);
        }
    }

    pub fn receive(&mut self, now: Instant) {
        let mut buffer = [0; DATAGRAM_BYTES];
        for socket in self.sockets.iter() {
            for _ in 0..READ_BUDGET {
                let Ok(datagram) = udp::receive(socket, &mut buffer) else {
                    break;
                };
                self.protocol
                    .handle_datagram(now, datagram.from, &buffer[..datagram.len]);
            }
        }
    }

    /// Runs handshakes and timers. Returns when to call it again.
    pub fn work(&mut self, now: Instant, router: &mut Router, lanes: &Lanes) -> Option<Instant> {
        for peer in self.routes.take_stale_sources() {
            self.protocol.forget_source(peer);
        }
        let has_backlog = self.protocol.process_handshakes(now, HANDSHAKE_BUDGET);
        self.protocol.handle_timeout(now);
        while let Some(action) = self.protocol.poll_action() {
            self.perform(action, router, lanes);
        }
        has_backlog.then_some(now).or(self.protocol.poll_timeout())
    }

    fn perform(&mut self, action: Action, router: &mut Router, lanes: &Lanes) {
        match action {
            Action::Command { peer, command } => {
                lanes.send(Update::Command(self.identity.id, peer, command));
            }
            Action::EndpointChanged { peer, endpoint } => {
                self.routes.set_endpoint(peer, endpoint, router, lanes);
            }
            Action::Send { to, message, tos } => {
                if let Err(error) = self
                    .sockets
                    .send(&self.routes.for_handshake(to), tos, &message)
                {
                    self.send_failures += 1;
                    // Ever rarer, so that neither an outage nor a flood fills the log.
                    if self.send_failures.is_power_of_two() {
                        let (name, to) = (&self.name, to.remote());
                        tracing::warn!("{name}: cannot send a handshake to {to}: {error}");
                    }
                }
            }
        }
    }
}
