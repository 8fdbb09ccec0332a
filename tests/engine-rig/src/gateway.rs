//! One gateway: an engine on ports in memory, with the caller as its control thread and kernel.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use std::{mem, thread};

use ipnet::IpNet;
use tightwire_dataplane::geometry::{FILL_RING, FRAME_SIZE, umem_frames};
use tightwire_dataplane::{
    Counters, DropReason, Engine, Forwarding, ForwardingTable, Frame, FrameCounts, Ingress, Lane,
    Lanes, NeighbourUse, NextHop, Path, PeerPath, PeerRef, Pools, PortId, PortRoute, Report,
    Status, Target, Threads, TunnelId, TunnelSetup, TxQueue, UmemId, Update, Worker,
};
use tightwire_packet::ethernet::Header;
use tightwire_packet::{Ecn, PrefixTable, UdpTemplate};
use tightwire_protocol::{Action, Endpoint, Instant, PeerConfig, Tunnel, data};

use crate::addresses::*;
use crate::bare_peer::BarePeer;
use crate::wire::{ETHERNET_LEN, Family, Packet, ethernet};
use crate::{MemoryPorts, Setup, TIMEOUT};

pub struct Gateway {
    pub lanes: Vec<Lane<MemoryPorts>>,
    /// The workers that have no thread.
    pub workers: Vec<Worker>,
    pub handle: Lanes,
    pub tunnels: Vec<Tunnel>,
    pub address: IpAddr,
    /// If present, it handles the data messages instead of the lanes.
    pub bare_peer: Option<BarePeer>,
    side: usize,
    setup: Setup,
    /// By port.
    umems: [UmemId; 2],
    /// Frames that a test has taken out of a pool.
    borrowed: usize,
    lan_output: Vec<Vec<u8>>,
    wan_output: Vec<Packet>,
}

impl Gateway {
    pub fn new(side: usize, setup: Setup) -> Gateway {
        let Setup {
            threads, queues, ..
        } = setup;
        let mut pools = Pools::for_lanes(threads.lanes);
        let mut umem = |ports| {
            let frames = umem_frames(ports * queues, ports * queues * FILL_RING, threads);
            pools.add_on_heap(FRAME_SIZE, frames)
        };
        let umems = match setup.split_umems {
            true => [umem(1), umem(1)],
            false => [umem(2); 2],
        };
        let ids = || (0..setup.tunnels).map(TunnelId);
        let tunnels = ids().map(|id| tunnel_setup(side, id)).collect();
        let io_of = |(number, pools)| {
            let lane = Threads::sending_queue(number, queues);
            let tx_queues = umems.map(|umem| TxQueue { lane, umem });
            (MemoryPorts::new(number, &tx_queues), pools)
        };
        let io = pools
            .split(threads.lanes)
            .into_iter()
            .enumerate()
            .map(io_of);
        let engine = Engine::new(threads, io.collect(), tunnels, Waker::noop().clone());
        let mut workers = engine.workers;
        if let Some(on_start) = setup.on_worker_start {
            for worker in workers.drain(..) {
                thread::spawn(move || {
                    on_start();
                    worker.run(|| {});
                });
            }
        }
        let gateway = Gateway {
            lanes: engine.lanes,
            workers,
            handle: engine.handle,
            tunnels: ids().map(|id| tunnel(side, id, setup.outer)).collect(),
            address: wan_address(side, setup.outer),
            bare_peer: None,
            side,
            setup,
            umems,
            borrowed: 0,
            lan_output: Vec::new(),
            wan_output: Vec::new(),
        };
        gateway.route(1500, |_| {});
        gateway
    }

    /// Publishes routes to the site's hosts and back into the tunnels, as `edit` leaves them.
    pub fn route(&self, lan_mtu: u16, edit: impl FnOnce(&mut Routing)) {
        let forwarding = Forwarding {
            ipv4: true,
            ipv6: true,
            rp_filter: true,
            is_filtered: false,
        };
        let mut routing = Routing {
            routes: Vec::new(),
            policy_sources: Vec::new(),
            bypass: Vec::new(),
            forwarding,
        };
        for id in (0..self.setup.tunnels).map(TunnelId) {
            for family in Family::BOTH {
                let (here, there) = (self.side, 1 - self.side);
                let neighbours = [(subnet(here, id, family, 0), self.hop(family, lan_mtu))];
                let neighbours = neighbours.map(|(net, hop)| (net, Target::NextHop(hop)));
                let on_link = Target::OnLink(Arc::new(neighbours.into_iter().collect()));
                let mtu = MTU as u16;
                routing.routes.extend([
                    (subnet(here, id, family, 0), on_link),
                    (subnet(there, id, family, 0), Target::Tunnel { id, mtu }),
                ]);
            }
        }
        edit(&mut routing);
        let (prefixes, targets): (Vec<_>, _) = routing.routes.into_iter().unzip();
        let shard: Arc<PrefixTable<u32>> = Arc::new(prefixes.into_iter().zip(0..).collect());
        let shards = ["0.0.0.0/0", "::/0"].map(|all| (all.parse().unwrap(), shard.clone()));
        let set = |prefixes: Vec<IpNet>| prefixes.into_iter().map(|net| (net, ())).collect();
        let policy_sources = Some(routing.policy_sources).filter(|all| !all.is_empty());
        self.handle
            .send(Update::ForwardingTable(Arc::new(ForwardingTable {
                routes: Arc::new(shards.into_iter().collect()),
                targets,
                narrowest_route: None,
                policy_sources: policy_sources.map(set),
                bypass: Arc::new(set(routing.bypass)),
                forwarding: vec![routing.forwarding; self.tunnels.len()],
            })));
    }

    /// The site's host.
    pub fn hop(&self, family: Family, mtu: u16) -> NextHop {
        NextHop {
            port: LAN,
            device: LAN_DEVICE,
            ethernet: Header::new(GATEWAY_MAC, HOST_MAC, family == Family::V4),
            mtu,
            is_filtered: false,
            usage: NeighbourUse::default(),
        }
    }

    pub fn umem(&self, port: PortId) -> UmemId {
        self.umems[usize::from(port.0)]
    }

    pub fn ports(&mut self) -> &mut MemoryPorts {
        self.queue(0)
    }

    pub fn queue(&mut self, lane: usize) -> &mut MemoryPorts {
        self.lanes[lane].ports_and_pools().0
    }

    /// Polls each worker and lane once. Returns whether any found work.
    pub fn poll(&mut self, now: Instant) -> bool {
        let worked = (self.workers.iter_mut()).fold(false, |worked, it| it.poll() | worked);
        (self.lanes.iter_mut()).fold(worked, |worked, lane| lane.poll(now) | worked)
    }

    /// Frames that are neither free nor in a port's ring.
    pub fn frames_in_flight(&mut self) -> usize {
        let (mut counts, mut in_rings) = (FrameCounts::default(), self.borrowed);
        for (ports, pools) in self.lanes.iter_mut().map(Lane::ports_and_pools) {
            counts = counts.merge(pools.count());
            in_rings += ports.frames_in_rings();
        }
        counts.held() - in_rings
    }

    /// Takes all free frames out of a UMEM.
    pub fn exhaust(&mut self, now: Instant, umem: UmemId) -> Vec<Frame> {
        self.poll_until_idle(now);
        let pool = &mut self.lanes[0].ports_and_pools().1[umem];
        let frames: Vec<_> = std::iter::from_fn(|| pool.take(0, 0)).collect();
        self.borrowed += frames.len();
        frames
    }

    pub fn give_back(&mut self, frames: Vec<Frame>) {
        self.borrowed -= frames.len();
        let pools = self.lanes[0].ports_and_pools().1;
        frames.into_iter().for_each(|frame| pools.put(frame));
    }

    /// Where the lane has been told that the first tunnel's peer is.
    pub fn endpoint(&self) -> Endpoint {
        self.tunnels[0].peer_status(PEER).unwrap().endpoint.unwrap()
    }

    pub fn arrive(&mut self, port: PortId, tunnel: TunnelId, ingress: Ingress, ip: &[u8]) {
        self.arrive_at(0, port, tunnel, ingress, ip);
    }

    pub fn arrive_at(
        &mut self,
        lane: usize,
        port: PortId,
        tunnel: TunnelId,
        ingress: Ingress,
        ip: &[u8],
    ) {
        let frame = [&[0xee; ETHERNET_LEN], ip].concat();
        self.queue(lane).arrive(port, tunnel, ingress, &frame);
    }

    pub fn arrive_on_lan(&mut self, tunnel: TunnelId, ip: &[u8]) {
        self.arrive(LAN, tunnel, Ingress::PortPlain { virtual_nic: false }, ip);
    }

    pub fn arrive_on_tun(&mut self, ip: &[u8]) {
        self.ports().arrive_on_tun(TUNNEL, ip);
    }

    /// Steers a datagram as the XDP program and the sockets do.
    pub fn arrive_on_wan(&mut self, now: Instant, datagram: &Packet) {
        let tunnel = TunnelId(datagram.to.port() - FIRST_PORT);
        let from = Endpoint::new(datagram.from, Some(datagram.to.ip()));
        let (message, ip) = (&datagram.payload, datagram.bytes());
        if !data::is_data(message) {
            self.tunnels[usize::from(tunnel.0)].handle_datagram(now, from, message);
        } else if let Some(bare_peer) = &mut self.bare_peer {
            bare_peer.open(now, &from, message);
        } else if self.setup.wan_mtu.is_some_and(|mtu| ip.len() <= mtu.into()) {
            self.arrive(WAN, tunnel, Ingress::PortSealed { device: 0 }, &ip);
        } else {
            let ecn = Ecn::from_tos(datagram.tos);
            self.ports().arrive_on_socket(tunnel, from, ecn, message);
        }
    }

    /// Polls the lanes until they have no work, and every frame is free or in a ring. Returns
    /// whether they had any. This allocates nothing.
    #[track_caller]
    pub fn poll_until_idle(&mut self, now: Instant) -> bool {
        let (start, mut worked) = (std::time::Instant::now(), false);
        loop {
            if self.poll(now) {
                worked = true;
            } else if self.frames_in_flight() == 0 {
                return worked;
            } else {
                thread::yield_now();
            }
            assert!(
                start.elapsed() < TIMEOUT,
                "a frame is lost, or the lane spins"
            );
        }
    }

    /// Runs lane and control thread until both are idle. Returns what they sent to the WAN.
    #[track_caller]
    pub fn work(&mut self, now: Instant) -> Vec<Packet> {
        while self.control(now) | self.poll_until_idle(now) | self.pass_reports(now) | self.drain()
        {
        }
        self.take_wan()
    }

    pub fn take_wan(&mut self) -> Vec<Packet> {
        mem::take(&mut self.wan_output)
    }

    /// What has left through the LAN port since the last call.
    #[track_caller]
    pub fn take_lan(&mut self) -> Vec<Packet> {
        let frames = self.lan_output.drain(..);
        frames.map(|frame| unframe(&frame, HOST_MAC)).collect()
    }

    /// What has been written to a TUN device since the last call.
    pub fn take_tun(&mut self) -> Vec<Vec<u8>> {
        let lanes = self.lanes.iter_mut();
        let written = lanes.flat_map(|lane| lane.ports_and_pools().0.tun.drain(..));
        written.map(|(_, ip)| ip).collect()
    }

    pub fn status(&mut self, now: Instant) -> Status {
        let status = self.handle.ask_status();
        self.poll_until_idle(now);
        status.wait(Duration::ZERO).unwrap()
    }

    pub fn counters(&mut self, now: Instant) -> Counters {
        self.status(now).tunnels.swap_remove(0)
    }

    /// The first tunnel's drops that are not zero.
    pub fn drops(&mut self, now: Instant) -> Vec<(DropReason, u64)> {
        let counters = self.counters(now);
        let all = DropReason::ALL
            .iter()
            .map(|&reason| (reason, counters.drops(reason)));
        all.filter(|&(_, count)| count > 0).collect()
    }

    fn pass_reports(&mut self, now: Instant) -> bool {
        let mut any = false;
        while let Some(report) = self.handle.poll_report() {
            match report {
                Report::Event(id, peer, event) => {
                    self.tunnels[usize::from(id.0)].handle_event(now, peer, event);
                }
                Report::Activity(id, peer, activity) => {
                    self.tunnels[usize::from(id.0)].handle_activity(peer, activity);
                }
            }
            any = true;
        }
        any
    }

    /// One round of the control thread. Returns whether it found work.
    pub fn control(&mut self, now: Instant) -> bool {
        let mut any = self.pass_reports(now);
        for id in (0..self.setup.tunnels).map(TunnelId) {
            let tunnel = &mut self.tunnels[usize::from(id.0)];
            tunnel.set_wall_clock(now, Duration::from_nanos(now.as_nanos()));
            while tunnel.process_handshakes(now, 64) {}
            tunnel.handle_timeout(now);
            while let Some(action) = self.tunnels[usize::from(id.0)].poll_action() {
                self.act(now, id, action);
                any = true;
            }
        }
        any
    }

    fn act(&mut self, now: Instant, id: TunnelId, action: Action) {
        match action {
            Action::Send { to, message, tos } => self.send(id, &to, tos, message.to_vec()),
            Action::Command { peer, command } => match &mut self.bare_peer {
                Some(bare_peer) => bare_peer.handle_command(now, command),
                None => self.handle.command(PeerRef::new(id, peer), command),
            },
            Action::Lost { .. } => {}
            Action::EndpointChanged { peer, endpoint } => {
                (self.handle).set_path(PeerRef::new(id, peer), *self.path(id, endpoint));
            }
        }
    }

    pub fn path(&self, id: TunnelId, to: Endpoint) -> Box<PeerPath> {
        let (source, destination) = ((GATEWAY_MAC, self.socket(id)), (ROUTER_MAC, to.remote()));
        let path = self.setup.wan_mtu.map_or(Path::Socket, |mtu| {
            Path::Port(PortRoute {
                port: WAN,
                device: WAN_DEVICE,
                template: UdpTemplate::new(source, destination, 64).unwrap(),
                mtu,
                is_filtered: self.setup.wan_is_filtered,
                is_translated: false,
            })
        });
        Box::new(PeerPath {
            endpoint: to,
            keeps_source: true,
            path,
        })
    }

    pub fn socket(&self, id: TunnelId) -> SocketAddr {
        SocketAddr::new(self.address, FIRST_PORT + id.0)
    }

    fn send(&mut self, id: TunnelId, to: &Endpoint, tos: u8, message: Vec<u8>) {
        let datagram = Packet::new(self.socket(id), to.remote(), message);
        self.wan_output.push(Packet { tos, ..datagram });
    }

    /// Returns whether anything left.
    fn drain(&mut self) -> bool {
        let before = self.lan_output.len() + self.wan_output.len();
        (0..self.lanes.len()).for_each(|lane| self.drain_queue(lane));
        self.lan_output.len() + self.wan_output.len() > before
    }

    /// The NICs send what one lane has queued.
    pub fn drain_queue(&mut self, lane: usize) {
        let ports = self.lanes[lane].ports_and_pools().0;
        ports.drain(LAN, |frame| self.lan_output.push(frame.to_vec()));
        ports.drain(WAN, |frame| {
            self.wan_output.push(unframe(frame, ROUTER_MAC))
        });
        for (id, to, ecn, message) in mem::take(&mut ports.udp) {
            self.send(id, &to, ecn as u8, message);
        }
    }
}

pub struct Routing {
    /// Of equal prefixes the first wins.
    pub routes: Vec<(IpNet, Target)>,
    pub policy_sources: Vec<IpNet>,
    pub bypass: Vec<IpNet>,
    pub forwarding: Forwarding,
}

#[track_caller]
fn unframe(frame: &[u8], to: [u8; 6]) -> Packet {
    let (header, ip) = frame.split_at(ETHERNET_LEN);
    let packet = Packet::parse(ip);
    assert_eq!(header, ethernet(GATEWAY_MAC, to, packet.family()));
    packet
}

fn tunnel_setup(side: usize, id: TunnelId) -> TunnelSetup {
    let prefixes = |family| {
        [(0, PEER), (128, SILENT_PEER)]
            .map(|(first, peer)| (subnet(1 - side, id, family, first), peer))
    };
    TunnelSetup {
        mtu: MTU as u16,
        clamp_mss: false,
        peers: 2,
        allowed_ips: (Family::BOTH.into_iter().flat_map(prefixes))
            .chain([(ANYWHERE.into(), PEER)])
            .collect(),
    }
}

fn tunnel(side: usize, id: TunnelId, outer: Family) -> Tunnel {
    let mut tunnel = Tunnel::new(private_key(side, id), [side as u8 + 2 * id.0 as u8; 32]);
    let config = PeerConfig {
        public_key: private_key(1 - side, id).public_key(),
        preshared_key: None,
        endpoint: Some(SocketAddr::new(
            wan_address(1 - side, outer),
            FIRST_PORT + id.0,
        )),
        persistent_keepalive: None,
    };
    tunnel.add_peer(Instant::default(), PEER, config).unwrap();
    tunnel
}
