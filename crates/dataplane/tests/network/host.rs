//! One run of a gateway, from its start to its crash, with the NICs and the kernel around it.

use std::net::SocketAddr;
use std::task::Waker;
use std::time::Duration;

use tightwire_dataplane::geometry::{FILL_RING, RX_RING, umem_frames};
use tightwire_dataplane::memory::MemoryPorts;
use tightwire_dataplane::{
    DropReason, Engine, FrameCounts, Ingress, Lane, Pools, PortId, Ports, Threads, TunnelSetup,
    TxQueue, Worker,
};
use tightwire_packet::Ecn;
use tightwire_protocol::{Endpoint, Instant, Tunnel, data};

use crate::chance::Chance;
use crate::config::Config;
use crate::daemon::{Daemon, Job};
use crate::plan::*;
use crate::tally::Tally;
use crate::wire::{ETHERNET_LEN, Packet};
use crate::{ip, umems};

pub const DESIGNS: [(&str, Threads); 7] = [
    ("starts with one lane", Threads::SINGLE),
    ("starts as a pipeline", Threads::pipeline(1, 2)),
    ("starts as a pipeline", Threads::pipeline(2, 2)),
    ("starts inline", Threads::inline(2)),
    ("starts with rss", Threads::rss(2)),
    ("starts with auto", Threads::auto(2)),
    ("starts with auto", Threads::auto(3)),
];

pub enum Output {
    Wan(Packet),
    Lan(Packet),
    Tun(Packet),
    /// An ICMP error for a packet that has no peer.
    Refusal,
}

pub struct Host {
    pub daemon: Daemon,
    pub lanes: Vec<Lane<MemoryPorts>>,
    pub workers: Vec<Worker>,
    queues: usize,
}

impl Host {
    /// Each start has a threading design and ports of its own. `control` wakes the control thread.
    pub fn start(
        site: usize,
        config: &Config,
        control: Waker,
        chance: &mut Chance,
        tally: &mut Tally,
    ) -> Host {
        let (design, threads) = chance.pick(&DESIGNS);
        tally.count(design);
        let queues = 1 + chance.below(threads.lanes);
        let mut pools = Pools::for_lanes(threads.lanes);
        let mut umem = |queues| {
            let frames = umem_frames(queues, queues * FILL_RING, threads);
            umems::add(&mut pools, frames)
        };
        let umems = match chance.one_in(3) {
            true => [umem(queues), umem(queues)],
            false => [umem(2 * queues); 2],
        };
        let equipment = (0..).zip(pools.split(threads.lanes)).map(|(it, pools)| {
            let lane = Threads::sending_queue(it, queues);
            let tx_queues = umems.map(|umem| TxQueue { lane, umem });
            (MemoryPorts::new(it, &tx_queues), pools)
        });
        let tunnel = TunnelSetup {
            mtu: MTU as u16,
            ..TunnelSetup::default()
        };
        let engine = Engine::new(threads, equipment.collect(), vec![tunnel], control);
        let daemon = Daemon {
            protocol: Tunnel::without_key(chance.secret()),
            lanes: engine.handle,
            jobs: [Job::Reload].into(),
            received: Vec::new(),
            sent: Vec::new(),
            socket: SocketAddr::new(wan_address(site, config.outer), FIRST_PORT),
            has_wan_port: !chance.one_in(4),
            site,
            peers: vec![None; config.sites.len()],
        };
        daemon.publish_routes();
        Host {
            daemon,
            lanes: engine.lanes,
            workers: engine.workers,
            queues,
        }
    }

    pub fn arrive_on_lan(&mut self, packet: &Packet) {
        let ingress = Ingress::PortPlain { virtual_nic: false };
        self.arrive_on_port(LAN, ingress, packet);
    }

    pub fn arrive_on_tun(&mut self, packet: &Packet) {
        self.ports(0).arrive_on_tun(TUNNEL, &ip::write(packet, 0));
    }

    pub fn arrive_on_wan(&mut self, mut datagram: Packet) {
        datagram.to = self.daemon.socket;
        let from = Endpoint::new(datagram.from, Some(datagram.to.ip()));
        if !data::is_data(&datagram.payload) {
            self.daemon.received.push((from, datagram.payload));
        } else if self.daemon.has_wan_port {
            self.arrive_on_port(WAN, Ingress::PortSealed { device: 0 }, &datagram);
        } else {
            let ecn = Ecn::from_tos(datagram.tos);
            (self.ports(0)).arrive_on_socket(TUNNEL, from, ecn, &datagram.payload);
        }
    }

    /// The NICs and the kernel take what one lane has queued.
    pub fn drain(&mut self, lane: usize, outputs: &mut Vec<Output>) {
        let (socket, ports) = (self.daemon.socket, self.ports(lane));
        let unframe = |frame: &[u8]| ip::read(&frame[ETHERNET_LEN..]);
        ports.drain(LAN, |frame| outputs.push(Output::Lan(unframe(frame))));
        ports.drain(WAN, |frame| outputs.push(Output::Wan(unframe(frame))));
        for (_, to, _, message) in ports.udp.drain(..) {
            outputs.push(Output::Wan(Packet::new(socket, to.remote(), message)));
        }
        for (_, packet) in ports.tun.drain(..) {
            outputs.push(match ip::is_udp(&packet) {
                true => Output::Tun(ip::read(&packet)),
                false => Output::Refusal,
            });
        }
    }

    pub fn let_kernel_refuse(&mut self, refuses: bool) {
        (0..self.lanes.len()).for_each(|lane| self.ports(lane).kernel_refuses = refuses);
    }

    /// For a gateway that has nothing to do.
    pub fn assert_frames_are_home(&mut self) {
        let (mut counts, mut in_rings) = (FrameCounts::default(), 0);
        for (ports, pools) in self.lanes.iter_mut().map(Lane::ports_and_pools) {
            counts = counts.merge(pools.count());
            in_rings += ports.frames_in_rings();
        }
        let (site, held) = (self.daemon.site, counts.held());
        assert!(
            held == in_rings,
            "frames: gateway {site} sleeps with {held} out of its pools and {in_rings} in rings"
        );
    }

    /// Collects its counters. Nothing that it still has under way gets out.
    pub fn crash(mut self, now: Instant, tally: &mut Tally) {
        let status = self.daemon.lanes.ask_status();
        // Twice, since a sweep may wait for a link.
        for now in [now, now + Duration::from_secs(1)] {
            while self.turn_all(now) {}
        }
        self.assert_frames_are_home();
        let counters = &status.wait(Duration::ZERO).unwrap().tunnels[0];
        (DropReason::ALL.iter()).for_each(|&cause| tally.add(cause.name(), counters.drops(cause)));
        let handshakes = self.daemon.protocol.counters();
        (handshakes.drops().chain(handshakes.totals())).for_each(|(it, sum)| tally.add(it, sum));
        tally.add("peers moved", self.daemon.lanes.moves());
        for (thread, work) in self.daemon.lanes.work().into_iter().enumerate() {
            let is_lane = thread < self.lanes.len();
            let name = ["batches run by a worker", "batches lent"][usize::from(is_lane)];
            tally.add(name, work.batches_helped);
            tally.add("packets handed to another lane", work.handed_over);
        }
        self.empty_fill_rings();
    }

    fn turn_all(&mut self, now: Instant) -> bool {
        let mut lost = Vec::new();
        (0..self.lanes.len()).for_each(|lane| self.drain(lane, &mut lost));
        let workers = self.workers.iter_mut().map(Worker::poll);
        let lanes = self.lanes.iter_mut().map(|lane| lane.poll(now));
        workers.chain(lanes).filter(|&worked| worked).count() + lost.len() > 0
    }

    /// A UMEM keeps its memory for good unless all frames have come back. These come back by way
    /// of the receive rings.
    fn empty_fill_rings(&mut self) {
        for (ports, pools) in self.lanes.iter_mut().map(Lane::ports_and_pools) {
            for _ in 0..FILL_RING.div_ceil(RX_RING) {
                for port in [LAN, WAN] {
                    (0..RX_RING).for_each(|_| ports.arrive(port, TUNNEL, Ingress::Tun, &[]));
                }
                ports.exchange_nics(pools);
            }
            assert_eq!(ports.frames_in_rings(), 0);
        }
    }

    /// The source port chooses the queue.
    fn arrive_on_port(&mut self, port: PortId, ingress: Ingress, packet: &Packet) {
        let frame = ip::write(packet, ETHERNET_LEN);
        let queue = usize::from(packet.from.port()) % self.queues;
        self.ports(queue).arrive(port, TUNNEL, ingress, &frame);
    }

    pub fn ports(&mut self, lane: usize) -> &mut MemoryPorts {
        self.lanes[lane].ports_and_pools().0
    }
}
