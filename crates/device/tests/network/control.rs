//! A gateway's control thread: it drives a real [`Device`], with the simulated network in place of
//! Linux's sockets, routes, DNS and files.

use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tightwire_config as config;
use tightwire_dataplane::{
    Forwarding, ForwardingTable, Lanes, NeighbourUse, NextHop, Path, PeerRef, PendingTransports,
    PortRoute, Target, Update,
};
use tightwire_device::handover::Sessions;
use tightwire_device::state::State;
use tightwire_device::{
    Action, Change, Device, File, Identity, NameAnswer, Route, blank_tunnel, detect_loops,
};
use tightwire_engine_rig::{Family, Packet, wan_address};
use tightwire_packet::ethernet::Header;
use tightwire_packet::{PrefixTable, UdpTemplate};
use tightwire_protocol::{Endpoint, Instant, PeerId};

use crate::config::*;

const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const NEIGHBOUR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

#[derive(Clone, Copy, Debug)]
pub enum Job {
    Reload,
    /// A reload that first removes all peers, so that they come back with other IDs.
    ReplacePeers,
    /// The gateway's address disappears for a moment.
    LoseAddress,
    Initiate {
        site: usize,
    },
    MovePeer {
        site: usize,
        lane: usize,
    },
    ExchangeNics,
    /// The gateway loses or gains its floating address.
    StandBy(bool),
    /// The gateway becomes a multipath member, and so probes its peers.
    WatchPeers(bool),
}

impl Job {
    /// Whether the job changes what a restart passes on before the pause.
    pub fn changes_settings(self) -> bool {
        !matches!(self, Job::MovePeer { .. } | Job::ExchangeNics)
    }
}

/// What survives a crash.
#[derive(Clone, Default)]
pub struct Disk {
    pub latest_timestamp: Duration,
    pub state: Option<State>,
}

pub struct Control {
    pub device: Device,
    pub lanes: Lanes,
    pub jobs: VecDeque<Job>,
    /// Handshake messages that wait in its socket.
    pub received: Vec<(Endpoint, Vec<u8>)>,
    pub sent: Vec<Packet>,
    /// Its address inside its NAT.
    pub socket: SocketAddr,
    /// Whether the WAN is a port. If not, it is on the kernel path.
    pub has_wan_port: bool,
    pub site: usize,
    pub disk: Disk,
    /// Each site's peer ID, as of the last reload.
    pub peers: Vec<Option<PeerId>>,
    addresses: BTreeSet<IpAddr>,
    /// It waits for another process to take the sessions.
    is_suspended: bool,
    /// Its next round is due at once.
    has_resumed: bool,
}

impl Control {
    pub fn new(
        site: usize,
        config: &Config,
        lanes: Lanes,
        disk: Disk,
        seed: [u8; 32],
        has_wan_port: bool,
    ) -> Control {
        let socket = SocketAddr::new(wan_address(site, config.outer), FIRST_PORT);
        let identity = Identity {
            id: TUNNEL,
            ifindex: 1,
            listen_port: socket.port(),
            mark: None,
        };
        let file = Arc::new(blank_tunnel("wg0"));
        Control {
            device: Device::new(identity, file, seed, disk.latest_timestamp),
            lanes,
            jobs: VecDeque::new(),
            received: Vec::new(),
            sent: Vec::new(),
            socket,
            has_wan_port,
            site,
            disk,
            peers: vec![None; config.sites.len()],
            addresses: [socket.ip()].into(),
            is_suspended: false,
            has_resumed: false,
        }
    }

    pub fn start(&mut self, (now, wall): (Instant, Duration), config: &Config) {
        self.device.set_wall_clock(now, wall);
        self.publish_routes();
        self.do_job(now, Job::Reload, config);
        let settings = &self.device.file().settings;
        if let Some(recovery) = self.disk.state.take().and_then(|it| it.recover(settings)) {
            (self.device).restore(now, recovery, None, || self.lanes.add_peer(TUNNEL));
        }
        self.device.enable_saving();
        self.run_actions(now, wall);
    }

    /// Takes the place of [`Self::start`] in a restart. The file may have been edited.
    pub fn prepare(
        &mut self,
        (now, wall): (Instant, Duration),
        config: &Config,
        old: &Control,
        seed: [u8; 32],
    ) {
        let file = config.file(
            self.site,
            config::Tunnel::clone(&old.device.file().settings),
        );
        let floor = self.disk.latest_timestamp;
        self.device = Device::new(self.device.identity(), Arc::new(file), seed, floor);
        self.device.set_wall_clock(now, wall);
        self.publish_routes();
        let outline = serde_json::to_vec(&old.device.outline(now, wall)).unwrap();
        let outline = serde_json::from_slice(&outline).unwrap();
        (self.device).prepare(now, outline, || self.lanes.add_peer(TUNNEL));
        self.addresses = old.addresses.clone();
        (self.device).handle_addresses(now, &Arc::new(self.addresses.clone()));
        self.note_peers(config);
        self.run_actions(now, wall);
        assert!(
            self.sent.is_empty(),
            "a prepared process has sent a handshake"
        );
    }

    pub fn suspend(&mut self) {
        self.is_suspended = true;
        self.device.suspend();
    }

    /// Each peer is a part of its own.
    pub fn export(&mut self, now: Instant, transports: PendingTransports) -> Vec<Sessions> {
        let transports = transports.wait().map(|(id, it)| (id.peer, it));
        while let Some(report) = self.lanes.poll_report() {
            self.device.handle_report(now, report);
        }
        (transports.map(|it| self.device.export(now, [it].into_iter()))).collect()
    }

    pub fn resume(&mut self, (now, wall): (Instant, Duration), mut parts: Vec<Sessions>) {
        (self.is_suspended, self.has_resumed) = (false, true);
        self.device.set_wall_clock(now, wall);
        let last = parts.pop().unwrap_or_default();
        (parts.into_iter()).for_each(|it| self.device.import(now, it));
        self.device.resume(now, last);
        self.device.finish_handover();
        self.run_actions(now, wall);
        // The daemon waits for its lanes here, which wakes them.
        self.lanes.ask_status();
    }

    /// Follows the calling order of [`tightwire_device`]. Returns when the next round is due.
    pub fn round(&mut self, (now, wall): (Instant, Duration), config: &Config) -> Option<Instant> {
        if self.is_suspended {
            return None;
        }
        self.has_resumed = false;
        self.device.set_wall_clock(now, wall);
        while let Some(report) = self.lanes.poll_report() {
            self.device.handle_report(now, report);
        }
        let balance = self.lanes.balance(now, |_| Duration::ZERO);
        for (from, message) in self.received.drain(..) {
            self.device.handle_datagram(now, from, &message);
        }
        self.device.handle_tick();
        self.device.handle_timeout(now);
        self.run_actions(now, wall);
        self.resolve_names(now, config);
        let job = self.jobs.pop_front();
        job.into_iter().for_each(|it| self.do_job(now, it, config));
        detect_loops(&mut [&mut self.device]);
        self.run_actions(now, wall);
        let deadlines = [job.and(Some(now)), balance, self.device.poll_timeout(now)];
        deadlines.into_iter().flatten().min()
    }

    pub fn has_input(&self) -> bool {
        !self.is_suspended
            && (self.has_resumed || !self.jobs.is_empty() || !self.received.is_empty())
    }

    pub fn endpoint(&self, site: usize) -> Option<Endpoint> {
        self.device
            .protocol()
            .peer_status(self.peers[site]?)?
            .endpoint
    }

    fn run_actions(&mut self, now: Instant, wall: Duration) {
        self.disk.latest_timestamp = self.device.protocol().latest_timestamp();
        while let Some(action) = self.device.poll_action() {
            match action {
                Action::Send { to, message, .. } => {
                    (self.sent).push(Packet::new(self.socket, to.remote(), message.to_vec()));
                }
                Action::Update(update) => self.lanes.send(update),
                Action::Command(peer, command) => self.lanes.command(peer, command),
                Action::SetPath(peer, path) => self.lanes.set_path(peer, path),
                Action::RemovePeer(peer, indices) => self.lanes.remove_peer(peer, indices),
                Action::LookUpRoute(query) => {
                    (self.device).handle_route(query, self.route(query.destination), None);
                }
                Action::RefreshNeighbour(_) => {}
                Action::SetCarrier(is_on) => self.device.handle_carrier(is_on),
                Action::SaveState => {
                    let state = self.disk.state.insert(self.device.state(now, wall));
                    self.device.handle_saved(state, now..now, Ok(()));
                }
            }
        }
    }

    /// A site's host name is its number.
    fn resolve_names(&mut self, now: Instant, config: &Config) {
        while let Some(query) = self.device.poll_name_query(now) {
            let site: usize = query.host.parse().unwrap();
            let addresses = Ok(vec![config.sites[site].address]);
            (self.device).handle_name_answer(now, NameAnswer { query, addresses });
        }
    }

    fn do_job(&mut self, now: Instant, job: Job, config: &Config) {
        let file = || config::Tunnel::clone(&self.device.file().settings);
        match job {
            Job::Reload => {
                self.reload(now, config.file(self.site, file()), config);
                self.note_peers(config);
            }
            Job::ReplacePeers => {
                let change = Change {
                    replaces_peers: true,
                    ..Change::default()
                };
                (self.device).apply(now, change, None, || unreachable!());
                self.do_job(now, Job::Reload, config);
            }
            Job::LoseAddress => {
                self.set_address(now, self.socket.ip(), false);
                self.set_address(now, self.socket.ip(), true);
            }
            Job::Initiate { site } => {
                (self.peers[site].into_iter()).for_each(|peer| self.device.initiate(now, peer));
            }
            Job::MovePeer { site, lane } => {
                let lane = lane % self.lanes.threads().lanes;
                if let Some(peer) = self.peers[site] {
                    self.lanes.move_peers(&[(PeerRef::new(TUNNEL, peer), lane)]);
                }
            }
            Job::ExchangeNics => {
                self.lanes.exchange_nics();
                self.publish_routes();
                (self.device).handle_routing_change(&PrefixTable::default(), |_| None);
            }
            Job::StandBy(is_on) => {
                let floating = wan_address(FLOATING + self.site, config.outer);
                let source_addresses = vec![floating];
                let file = config::Tunnel {
                    source_addresses,
                    ..file()
                };
                self.set_address(now, floating, !is_on);
                self.reload(now, file, config);
            }
            Job::WatchPeers(multipath) => {
                self.reload(
                    now,
                    config::Tunnel {
                        multipath,
                        ..file()
                    },
                    config,
                );
            }
        }
    }

    fn reload(&mut self, now: Instant, file: config::Tunnel, config: &Config) {
        let file = File::new(Arc::new(file));
        let change = self.device.diff(&file);
        (self.device).reload(now, (file, change), None, || self.lanes.add_peer(TUNNEL));
        self.resolve_names(now, config);
    }

    fn note_peers(&mut self, config: &Config) {
        let id = |site: &Site| self.device.peers().id(&site.public_key);
        self.peers = config.sites.iter().map(id).collect();
    }

    fn set_address(&mut self, now: Instant, address: IpAddr, is_present: bool) {
        self.addresses.retain(|&it| it != address);
        self.addresses.extend(is_present.then_some(address));
        (self.device).handle_addresses(now, &Arc::new(self.addresses.clone()));
    }

    fn route(&self, to: SocketAddr) -> Route {
        let route = self.has_wan_port.then(|| PortRoute {
            port: WAN,
            device: 2,
            template: UdpTemplate::new((GATEWAY_MAC, self.socket), (NEIGHBOUR_MAC, to), 64)
                .unwrap(),
            mtu: 1500,
            is_filtered: false,
            is_translated: false,
        });
        Route {
            ifindex: Some(2),
            enters_tunnel: false,
            path: route.map_or(Path::Socket, Path::Port),
        }
    }

    /// Only the hub forwards into the tunnel. All else that is decrypted goes to the LAN, where the
    /// audit sees a packet that has reached the wrong site.
    fn publish_routes(&self) {
        let (mut routes, mut targets) = (Vec::new(), Vec::new());
        let everything = ["0.0.0.0/0", "::/0"].map(|all| all.parse().unwrap());
        for (family, all) in Family::BOTH.into_iter().zip(everything) {
            routes.push(all);
            targets.push(Target::NextHop(NextHop {
                port: LAN,
                device: 1,
                ethernet: Header::new(GATEWAY_MAC, NEIGHBOUR_MAC, family == Family::V4),
                mtu: 1500,
                is_filtered: false,
                usage: NeighbourUse::default(),
            }));
            for spoke in SPOKES.into_iter().filter(|_| self.site == HUB) {
                let (id, mtu) = (TUNNEL, MTU as u16);
                routes.push(subnet(spoke, family));
                targets.push(Target::Tunnel { id, mtu });
            }
        }
        let shard: Arc<PrefixTable<u32>> = Arc::new(routes.into_iter().zip(0..).collect());
        let shards = everything.map(|all| (all, shard.clone()));
        let table = ForwardingTable {
            routes: Arc::new(shards.into_iter().collect()),
            targets,
            forwarding: vec![Forwarding {
                ipv4: true,
                ipv6: true,
                ..Forwarding::default()
            }],
            ..ForwardingTable::default()
        };
        self.lanes.send(Update::ForwardingTable(Arc::new(table)));
    }
}
