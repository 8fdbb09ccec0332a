//! Two gateways in memory, with real handshakes, on simulated time.
//!
//! Whatever leaves a port is checked independently, and each time a lane falls idle all its frames
//! must be accounted for.

mod addresses;
mod bare_peer;
mod gateway;
mod ports;
pub mod wire;

use std::time::Duration;

use tightwire_dataplane::{Counters, DropReason, Threads, TunnelId};
use tightwire_protocol::Instant;

pub use addresses::*;
pub use bare_peer::BarePeer;
pub use gateway::{Gateway, Routing};
pub use ports::MemoryPorts;
pub use wire::{Family, Packet};

/// Real time after which a lane or worker counts as stuck.
pub const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
pub struct Setup {
    pub outer: Family,
    pub threads: Threads,
    /// The number of queues on each port. The first lanes have one each.
    pub queues: usize,
    /// Without this hook the workers get no threads, and are polled with the lanes.
    pub on_worker_start: Option<fn()>,
    /// Whether each port has a UMEM of its own.
    pub split_umems: bool,
    /// Without an MTU, the WAN is on the kernel path.
    pub wan_mtu: Option<u16>,
    pub wan_is_filtered: bool,
    pub tunnels: u16,
}

impl Default for Setup {
    fn default() -> Setup {
        Setup {
            outer: Family::V4,
            threads: Threads::SINGLE,
            queues: 1,
            on_worker_start: Some(|| {}),
            split_umems: false,
            wan_mtu: Some(1500),
            wan_is_filtered: false,
            tunnels: 1,
        }
    }
}

impl Setup {
    /// One lane without workers, with one and with several.
    pub fn all_worker_counts(self) -> [Setup; 3] {
        [0, 1, 3].map(|workers| self.with(Threads::pipeline(1, workers), 1))
    }

    /// Unless a test says otherwise, packets arrive at the first lane. The peer that speaks starts
    /// on the second.
    pub fn all_designs(self) -> Vec<Setup> {
        let several = [
            (Threads::pipeline(2, 2), 2),
            (Threads::inline(2), 2),
            (Threads::inline(3), 1),
            (Threads::rss(2), 2),
            (Threads::auto(3), 1),
            (Threads::auto(3), 2),
        ];
        let several = several.map(|(threads, queues)| self.with(threads, queues));
        [&self.all_worker_counts()[..], &several].concat()
    }

    pub fn with(self, threads: Threads, queues: usize) -> Setup {
        Setup {
            threads,
            queues,
            ..self
        }
    }
}

pub struct Rig {
    pub now: Instant,
    pub sites: [Gateway; 2],
    /// Whether the WAN loses everything.
    pub cut: bool,
}

impl Rig {
    /// No packet has been sent yet.
    pub fn new(setup: Setup) -> Rig {
        let mut rig = Rig {
            now: Instant::from_nanos(1_000_000_000),
            sites: [A, B].map(|side| Gateway::new(side, setup)),
            cut: false,
        };
        rig.settle();
        rig
    }

    /// A has initiated in every tunnel, with one packet each that has waited for the handshake.
    pub fn connected(setup: Setup) -> Rig {
        let mut rig = Rig::new(setup);
        for id in (0..setup.tunnels).map(TunnelId) {
            let first = packet(A, id, Family::V4, 100, 0);
            rig.sites[A].arrive_on_lan(id, &first.bytes());
        }
        rig.settle();
        let arrived = rig.sites[B].take_lan().len() + rig.sites[B].take_tun().len();
        assert_eq!(arrived, usize::from(setup.tunnels));
        rig
    }

    /// A is connected to a bare peer for B.
    pub fn with_bare_peer(setup: Setup) -> Rig {
        let mut rig = Rig::new(setup);
        rig.sites[B].bare_peer = Some(BarePeer::default());
        rig.send(A, &[small(A, Family::V4)]);
        assert_eq!(rig.bare_peer().opened.drain(..).count(), 1);
        rig
    }

    pub fn bare_peer(&mut self) -> &mut BarePeer {
        self.sites[B].bare_peer.as_mut().unwrap()
    }

    /// A datagram for A in which the bare peer has sealed `text`.
    pub fn sealed_by_bare_peer(&mut self, text: &[u8]) -> Packet {
        let now = self.now;
        let [to, from] = [A, B].map(|side| self.sites[side].socket(TUNNEL));
        Packet::new(from, to, self.bare_peer().seal(now, text))
    }

    /// Packets arrive on a site's LAN port, and go as far as they can.
    #[track_caller]
    pub fn send(&mut self, side: usize, packets: &[Packet]) {
        let datagrams = self.seal(side, packets);
        self.deliver(1 - side, &datagrams);
    }

    /// Packets arrive on a site's LAN port. Returns what it sends, which goes no further.
    #[track_caller]
    pub fn seal(&mut self, side: usize, packets: &[Packet]) -> Vec<Packet> {
        for packet in packets {
            self.sites[side].arrive_on_lan(TUNNEL, &packet.bytes());
        }
        self.sites[side].work(self.now)
    }

    /// Datagrams arrive at a site, and go as far as they can.
    #[track_caller]
    pub fn deliver(&mut self, side: usize, datagrams: &[Packet]) {
        self.carry(side, datagrams);
        self.settle();
    }

    /// Runs both sites until nothing moves.
    #[track_caller]
    pub fn settle(&mut self) {
        while self.serve(A) | self.serve(B) {}
    }

    /// B gives A's packet to Linux, with the TTL that it had in the tunnel.
    #[track_caller]
    pub fn assert_handed_to_linux(&mut self, sent: &Packet) {
        let before = self.counters(B).kernel.decrypted;
        self.send(A, std::slice::from_ref(sent));
        assert_eq!(self.sites[B].take_tun(), [sent.after_hops(1).bytes()]);
        assert_eq!(self.sites[B].take_lan(), []);
        assert_eq!(self.counters(B).kernel.decrypted, before + 1);
    }

    /// Lets time pass, in steps short enough for every timer.
    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now = end.min(self.now + Duration::from_millis(25));
            self.settle();
        }
    }

    /// The packets go from LAN port to LAN port, all of them, in order, and changed only in TTL.
    #[track_caller]
    pub fn assert_carries(&mut self, side: usize, packets: &[Packet]) {
        self.send(side, packets);
        self.assert_arrived(1 - side, packets, 2);
    }

    /// Just these packets have left through a site's LAN port, after that many routers.
    #[track_caller]
    pub fn assert_arrived(&mut self, side: usize, packets: &[Packet], hops: u8) {
        let arrived = self.sites[side].take_lan();
        assert_eq!(
            arrived.len(),
            packets.len(),
            "drops: {:?}",
            self.drops(side)
        );
        for (arrived, sent) in arrived.iter().zip(packets) {
            assert_eq!(*arrived, sent.after_hops(hops));
        }
    }

    pub fn counters(&mut self, side: usize) -> Counters {
        self.sites[side].counters(self.now)
    }

    pub fn drops(&mut self, side: usize) -> Vec<(DropReason, u64)> {
        self.sites[side].drops(self.now)
    }

    /// Returns whether the site sent anything.
    #[track_caller]
    fn serve(&mut self, side: usize) -> bool {
        let datagrams = self.sites[side].work(self.now);
        self.carry(1 - side, &datagrams);
        !datagrams.is_empty()
    }

    fn carry(&mut self, side: usize, datagrams: &[Packet]) {
        let site = &mut self.sites[side];
        for datagram in datagrams {
            if !self.cut && datagram.to.ip() == site.address {
                site.arrive_on_wan(self.now, datagram);
            }
        }
    }
}
