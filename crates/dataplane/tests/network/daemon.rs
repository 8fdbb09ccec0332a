//! A gateway's control thread. It makes the calls that the daemon makes, in the daemon's order.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tightwire_dataplane::{
    Forwarding, ForwardingTable, Lanes, NeighbourUse, NextHop, Path, PeerPath, PeerRef, PortRoute,
    Report, Target, Update,
};
use tightwire_packet::ethernet::Header;
use tightwire_packet::{PrefixTable, UdpTemplate};
use tightwire_protocol::{Action, Endpoint, Instant, PeerConfig, PeerId, PublicKey, Tunnel};

use crate::config::{Config, HUB, SPOKES};
use crate::plan::*;
use crate::wire::{Family, Packet};

/// Handshakes to work off in one round.
const HANDSHAKE_BUDGET: usize = 16;

/// What the control thread is asked to do.
#[derive(Clone, Copy, Debug)]
pub enum Job {
    Reload,
    /// A reload that first removes all peers, so that they come back with other numbers.
    ReplacePeers,
    /// The gateway has noticed that its address has changed.
    ForgetSources,
    Call {
        site: usize,
    },
    MovePeer {
        site: usize,
        lane: usize,
    },
    ExchangeNics,
    StandBy(bool),
    WatchPeers(bool),
}

pub struct Daemon {
    pub protocol: Tunnel,
    pub lanes: Lanes,
    pub jobs: VecDeque<Job>,
    /// Handshake messages that wait in its socket.
    pub received: Vec<(Endpoint, Vec<u8>)>,
    /// Handshake messages.
    pub sent: Vec<Packet>,
    /// Inside its NAT.
    pub socket: SocketAddr,
    /// Whether the WAN is a port. If not, it is on the kernel path.
    pub has_wan_port: bool,
    pub site: usize,
    /// By site.
    pub peers: Vec<Option<(PeerId, PublicKey)>>,
}

impl Daemon {
    /// Returns when the next round is due.
    pub fn round(&mut self, now: Instant, config: &Config) -> Option<Instant> {
        while let Some(report) = self.lanes.poll_report() {
            match report {
                Report::Event(_, peer, event) => self.protocol.handle_event(now, peer, event),
                Report::Activity(_, peer, summary) => self.protocol.handle_activity(peer, summary),
            }
        }
        let balance = self.lanes.balance(now, |_| Duration::ZERO);
        for (from, message) in self.received.drain(..) {
            self.protocol.handle_datagram(now, from, &message);
        }
        let has_backlog = self.protocol.process_handshakes(now, HANDSHAKE_BUDGET);
        self.protocol.handle_timeout(now);
        self.perform_actions(now, config);
        if let Some(job) = self.jobs.pop_front() {
            self.do_job(now, job, config);
            return Some(now);
        }
        let timeout = self.protocol.poll_timeout();
        let deadlines = [balance, has_backlog.then_some(now), timeout];
        deadlines.into_iter().flatten().min()
    }

    pub fn has_input(&self) -> bool {
        !self.jobs.is_empty() || !self.received.is_empty()
    }

    pub fn endpoint(&self, site: usize) -> Option<Endpoint> {
        self.protocol.peer_status(self.id(site)?)?.endpoint
    }

    /// All but the hub send whatever they open to their LAN, where a stray packet is seen.
    pub fn publish_routes(&self) {
        let (mut routes, mut targets) = (Vec::new(), Vec::new());
        let everything = ["0.0.0.0/0", "::/0"].map(|all| all.parse().unwrap());
        for (family, all) in Family::BOTH.into_iter().zip(everything) {
            routes.push(all);
            targets.push(Target::NextHop(NextHop {
                port: LAN,
                ethernet: Header::new(GATEWAY_MAC, HOST_MAC, family == Family::V4),
                mtu: 1500,
                is_filtered: false,
                usage: NeighbourUse::default(),
            }));
            for spoke in SPOKES.into_iter().filter(|_| self.site == HUB) {
                let (id, mtu) = (TUNNEL, MTU as u16);
                routes.push(subnet(spoke, TUNNEL, family, 0));
                targets.push(Target::Tunnel { id, mtu });
            }
        }
        let shard: Arc<PrefixTable<u32>> = Arc::new(routes.into_iter().zip(0..).collect());
        let shards = everything.map(|all| (all, shard.clone()));
        self.lanes
            .send(Update::ForwardingTable(Arc::new(ForwardingTable {
                routes: Arc::new(shards.into_iter().collect()),
                targets,
                forwarding: vec![Forwarding {
                    ipv4: true,
                    ipv6: true,
                    ..Forwarding::default()
                }],
                ..ForwardingTable::default()
            })));
    }

    fn id(&self, site: usize) -> Option<PeerId> {
        self.peers[site].map(|(id, _)| id)
    }

    fn do_job(&mut self, now: Instant, job: Job, config: &Config) {
        let sites = 0..self.peers.len();
        match job {
            Job::Reload => self.reload(now, config),
            Job::ReplacePeers => {
                sites.for_each(|site| self.remove_peer(now, site, config));
                self.reload(now, config);
            }
            Job::ForgetSources => {
                (self.peers.iter().flatten()).for_each(|&(id, _)| self.protocol.forget_source(id));
            }
            Job::Call { site } => {
                if let Some(id) = self.id(site) {
                    self.protocol.call(now, id);
                }
            }
            Job::MovePeer { site, lane } => {
                let (tunnel, lane) = (TUNNEL, lane % self.lanes.threads().lanes);
                if let Some(peer) = self.id(site) {
                    self.lanes.move_peers(&[(PeerRef { tunnel, peer }, lane)]);
                }
            }
            Job::StandBy(is_on) => self.protocol.set_standby(now, is_on),
            Job::WatchPeers(is_on) => self.protocol.watch_peers(now, is_on),
            Job::ExchangeNics => {
                self.lanes.exchange_nics();
                self.publish_routes();
                for (id, to) in sites.filter_map(|site| self.id(site).zip(self.endpoint(site))) {
                    self.publish_path(id, to);
                }
            }
        }
    }

    fn reload(&mut self, now: Instant, config: &Config) {
        let (here, own) = (self.site, &config.sites[self.site]);
        if self.protocol.public_key() != Some(own.public_key) {
            self.protocol.set_private_key(now, Some(&own.key));
        }
        let others = || (0..config.sites.len()).filter(|&site| site != here);
        for site in others() {
            let wanted = Some(config.sites[site].public_key).filter(|_| own.omits != Some(site));
            if self.peers[site].map(|(_, key)| key) != wanted {
                self.remove_peer(now, site, config);
            }
            let Some(public_key) = wanted else { continue };
            if self.peers[site].is_none() {
                let id = self.lanes.add_peer(TUNNEL);
                let peer = PeerConfig {
                    public_key,
                    preshared_key: None,
                    endpoint: Some(config.sites[site].address),
                    persistent_keepalive: None,
                };
                self.protocol.add_peer(now, id, peer).unwrap();
                self.peers[site] = Some((id, public_key));
            }
            let id = self.id(site).unwrap();
            (self.protocol).set_preshared_key(id, config.preshared_key(here, site));
            self.protocol.set_keepalive(now, id, own.keepalive);
        }
        self.perform_actions(now, config);
        let routed = others().filter_map(|to| Some((to, self.id(config.next_hop(here, to))?)));
        let prefixes = |(to, id)| Family::BOTH.map(|family| (subnet(to, TUNNEL, family, 0), id));
        let table = routed.flat_map(prefixes).collect();
        self.lanes
            .send(Update::AllowedIps(TUNNEL, std::sync::Arc::new(table)));
    }

    fn remove_peer(&mut self, now: Instant, site: usize, config: &Config) {
        self.perform_actions(now, config);
        if let Some((peer, _)) = self.peers[site].take() {
            let (tunnel, indices) = (TUNNEL, self.protocol.remove_peer(peer));
            self.lanes.remove_peer(PeerRef { tunnel, peer }, indices);
        }
    }

    fn perform_actions(&mut self, now: Instant, config: &Config) {
        while let Some(action) = self.protocol.poll_action() {
            match action {
                Action::Command { peer, command } => {
                    self.lanes.command(PeerRef::new(TUNNEL, peer), command);
                }
                Action::EndpointChanged { peer, endpoint } => self.publish_path(peer, endpoint),
                Action::Send { to, message, .. } => {
                    (self.sent).push(Packet::new(self.socket, to.remote(), message.to_vec()));
                }
                // Its name is looked up again.
                Action::Lost { peer } => {
                    let site = (0..self.peers.len()).find(|&site| self.id(site) == Some(peer));
                    let address = config.sites[site.unwrap()].address;
                    self.protocol.set_endpoint(now, peer, address);
                }
            }
        }
    }

    fn publish_path(&self, peer: PeerId, endpoint: Endpoint) {
        let (from, to) = ((GATEWAY_MAC, self.socket), (ROUTER_MAC, endpoint.remote()));
        let route = self.has_wan_port.then(|| PortRoute {
            port: WAN,
            template: UdpTemplate::new(from, to, 64).unwrap(),
            mtu: 1500,
            is_filtered: false,
        });
        let path = PeerPath {
            endpoint,
            keeps_source: true,
            path: route.map_or(Path::Socket, Path::Port),
        };
        self.lanes.set_path(PeerRef::new(TUNNEL, peer), path);
    }
}
