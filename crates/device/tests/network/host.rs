//! One run of a gateway, from its start to its crash, with the NICs and the kernel around it.

use std::task::Waker;
use std::time::Duration;

use tightwire_dataplane::geometry::{FILL_RING, RX_RING, umem_frames};
use tightwire_dataplane::{
    DropReason, Engine, FrameCounts, Ingress, Lane, Pools, PortId, Ports, Threads, TunnelSetup,
    TxQueue, Worker,
};
use tightwire_engine_rig::MemoryPorts;
use tightwire_engine_rig::wire::{self, Packet};
use tightwire_packet::Ecn;
use tightwire_packet::ethernet::HEADER_LEN;
use tightwire_protocol::{Endpoint, Instant, data};

use crate::config::{Config, LAN, MTU, TUNNEL, WAN};
use crate::control::{Control, Disk};
use crate::random::Random;
use crate::tally::Tally;
use crate::umems;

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
    pub control: Control,
    pub lanes: Vec<Lane<MemoryPorts>>,
    pub workers: Vec<Worker>,
    queues: usize,
}

impl Host {
    /// Each start has a threading design and ports of its own. `waker` wakes the control thread.
    pub fn start(
        site: usize,
        config: &Config,
        disk: Disk,
        waker: Waker,
        random: &mut Random,
        tally: &mut Tally,
    ) -> Host {
        let (design, threads) = random.pick(&DESIGNS);
        tally.count(design);
        let queues = 1 + random.below(threads.lanes);
        let mut pools = Pools::for_lanes(threads.lanes);
        let mut umem = |queues| {
            let frames = umem_frames(queues, queues * FILL_RING, threads);
            umems::add(&mut pools, frames)
        };
        let umems = match random.one_in(3) {
            true => [umem(queues), umem(queues)],
            false => [umem(2 * queues); 2],
        };
        let lane_ports = (0..).zip(pools.split(threads.lanes)).map(|(it, pools)| {
            let lane = Threads::sending_queue(it, queues);
            let tx_queues = umems.map(|umem| TxQueue { lane, umem });
            (MemoryPorts::new(it, &tx_queues), pools)
        });
        let tunnel = TunnelSetup {
            mtu: MTU as u16,
            ..TunnelSetup::default()
        };
        let engine = Engine::new(threads, lane_ports.collect(), vec![tunnel], waker);
        let (seed, has_wan_port) = (random.secret(), !random.one_in(4));
        Host {
            control: Control::new(site, config, engine.handle, disk, seed, has_wan_port),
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
        self.ports(0).arrive_on_tun(TUNNEL, &packet.bytes());
    }

    pub fn arrive_on_wan(&mut self, mut datagram: Packet) {
        datagram.to = self.control.socket;
        let from = Endpoint::new(datagram.from, Some(datagram.to.ip()));
        if !data::is_data(&datagram.payload) {
            self.control.received.push((from, datagram.payload));
        } else if self.control.has_wan_port {
            self.arrive_on_port(WAN, Ingress::PortSealed { device: 0 }, &datagram);
        } else {
            let ecn = Ecn::from_tos(datagram.tos);
            (self.ports(0)).arrive_on_socket(TUNNEL, from, ecn, &datagram.payload);
        }
    }

    /// The NICs and the kernel take what one lane has queued.
    pub fn drain(&mut self, lane: usize, outputs: &mut Vec<Output>) {
        let (socket, ports) = (self.control.socket, self.ports(lane));
        let unframe = |frame: &[u8]| Packet::parse(&frame[HEADER_LEN..]);
        ports.drain(LAN, |frame| outputs.push(Output::Lan(unframe(frame))));
        ports.drain(WAN, |frame| outputs.push(Output::Wan(unframe(frame))));
        for (_, to, _, message) in ports.udp.drain(..) {
            outputs.push(Output::Wan(Packet::new(socket, to.remote(), message)));
        }
        for (_, packet) in ports.tun.drain(..) {
            outputs.push(match wire::is_udp(&packet) {
                true => Output::Tun(Packet::parse(&packet)),
                false => Output::Refusal,
            });
        }
    }

    pub fn let_kernel_refuse(&mut self, refuses: bool) {
        (0..self.lanes.len()).for_each(|lane| self.ports(lane).kernel_refuses = refuses);
    }

    /// An idle gateway must have every frame in a pool or in a ring.
    pub fn assert_no_frame_leaked(&mut self) {
        let (mut counts, mut in_rings) = (FrameCounts::default(), 0);
        for (ports, pools) in self.lanes.iter_mut().map(Lane::ports_and_pools) {
            counts = counts.merge(pools.count());
            in_rings += ports.frames_in_rings();
        }
        let (site, held) = (self.control.site, counts.held());
        assert!(
            held == in_rings,
            "frames: gateway {site} sleeps with {held} out of its pools and {in_rings} in rings"
        );
    }

    /// Collects the gateway's counters. The packets that it still holds are lost.
    pub fn crash(mut self, now: Instant, tally: &mut Tally) {
        let status = self.control.lanes.ask_status();
        // The second time lets a grace period time out that waits for a NIC.
        for now in [now, now + Duration::from_secs(1)] {
            while self.poll_all(now) {}
        }
        self.assert_no_frame_leaked();
        let counters = &status.wait(Duration::ZERO).unwrap().tunnels[0];
        (DropReason::ALL.iter()).for_each(|&cause| tally.add(cause.name(), counters.drops(cause)));
        let handshakes = self.control.device.protocol().counters();
        (handshakes.drops().chain(handshakes.totals())).for_each(|(it, sum)| tally.add(it, sum));
        tally.add("peers moved", self.control.lanes.moves());
        for (thread, work) in self.control.lanes.work().into_iter().enumerate() {
            let is_lane = thread < self.lanes.len();
            let name = ["batches run by a worker", "batches lent"][usize::from(is_lane)];
            tally.add(name, work.batches_helped);
            tally.add("packets handed to another lane", work.handed_over);
        }
        self.empty_fill_rings();
    }

    /// Whatever the lanes send is lost. Returns whether there was work.
    pub fn poll_all(&mut self, now: Instant) -> bool {
        let mut lost = Vec::new();
        (0..self.lanes.len()).for_each(|lane| self.drain(lane, &mut lost));
        let workers = self.workers.iter_mut().map(Worker::poll);
        let lanes = self.lanes.iter_mut().map(|lane| lane.poll(now));
        workers.chain(lanes).filter(|&worked| worked).count() + lost.len() > 0
    }

    /// A UMEM leaks its memory unless all frames have been returned. The frames in the fill rings
    /// return through the receive rings.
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
        let frame = packet.bytes_after(&[0; HEADER_LEN]);
        let queue = usize::from(packet.from.port()) % self.queues;
        self.ports(queue).arrive(port, TUNNEL, ingress, &frame);
    }

    pub fn ports(&mut self, lane: usize) -> &mut MemoryPorts {
        self.lanes[lane].ports_and_pools().0
    }
}
