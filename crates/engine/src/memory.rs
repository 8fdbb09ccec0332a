//! Ports in memory, for tests and benchmarks: the caller plays NICs and kernel.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Duration;

use tightwire_packet::{Ecn, ethernet};
use tightwire_protocol::{Endpoint, Instant};

use crate::geometry::{FILL_RING, RX_RING, TX_RING, XDP_HEADROOM};
use crate::{
    ArenaId, Arrival, Arrivals, Frame, Pools, PortId, Ports, QueueCounters, TunnelId, Via,
};

/// A zero-copy NIC with one queue.
struct Nic {
    arena: ArenaId,
    fill: VecDeque<Frame>,
    rx: VecDeque<Arrival>,
    tx: VecDeque<Frame>,
    completed: Vec<Frame>,
    counters: QueueCounters,
}

pub struct MemoryPorts {
    nics: Vec<Nic>,
    first_nic: usize,
    from_kernel: VecDeque<(TunnelId, Via, Vec<u8>)>,
    /// What the lane wrote to TUN devices.
    pub tun: Vec<(TunnelId, Vec<u8>)>,
    /// What the lane sent through UDP sockets.
    pub udp: Vec<(TunnelId, Endpoint, Ecn, Vec<u8>)>,
}

impl MemoryPorts {
    /// One port for each entry of `arenas`; ports may share one.
    pub fn new(arenas: &[ArenaId]) -> Self {
        let nics = arenas.iter().zip(0..).map(|(&arena, port)| Nic {
            arena,
            fill: VecDeque::with_capacity(FILL_RING),
            rx: VecDeque::with_capacity(RX_RING),
            tx: VecDeque::with_capacity(TX_RING),
            completed: Vec::with_capacity(TX_RING),
            counters: QueueCounters {
                port: PortId(port),
                received: 0,
                overflowed: 0,
            },
        });
        Self {
            nics: nics.collect(),
            first_nic: 0,
            from_kernel: VecDeque::new(),
            tun: Vec::new(),
            udp: Vec::new(),
        }
    }

    /// An Ethernet frame arrives, and the XDP program takes it. It is lost if a ring says so.
    pub fn arrive(&mut self, port: PortId, tunnel: TunnelId, via: Via, bytes: &[u8]) {
        let nic = &mut self.nics[usize::from(port.0)];
        let room = nic.rx.len() < RX_RING;
        let Some(mut frame) = nic.fill.pop_front_if(|_| room) else {
            nic.counters.overflowed += 1;
            return;
        };
        frame.grow_back(bytes.len());
        frame.copy_from_slice(bytes);
        nic.rx.push_back(Arrival { frame, tunnel, via });
    }

    /// A packet arrives from the TUN device, or a message from the UDP socket.
    pub fn arrive_from_kernel(&mut self, tunnel: TunnelId, via: Via, bytes: &[u8]) {
        self.from_kernel.push_back((tunnel, via, bytes.to_vec()));
    }

    /// The NIC sends what is in its transmit ring.
    pub fn drain(&mut self, port: PortId, mut wire: impl FnMut(&[u8])) {
        let nic = &mut self.nics[usize::from(port.0)];
        for frame in nic.tx.drain(..) {
            wire(&frame);
            nic.completed.push(frame);
        }
    }

    /// How many frames lie in rings.
    pub fn frames_in_rings(&self) -> usize {
        let in_rings =
            |nic: &Nic| nic.fill.len() + nic.rx.len() + nic.tx.len() + nic.completed.len();
        self.nics.iter().map(in_rings).sum()
    }
}

impl Ports for MemoryPorts {
    fn receive(&mut self, _: Instant, pools: &mut Pools, arrivals: &mut Arrivals) {
        self.first_nic = (self.first_nic + 1) % self.nics.len().max(1);
        let (later, sooner) = self.nics.split_at_mut(self.first_nic);
        for nic in sooner.iter_mut().chain(later) {
            let count = nic.rx.len().min(arrivals.remaining_capacity());
            nic.counters.received += count as u64;
            for mut arrival in nic.rx.drain(..count) {
                arrival.frame.prefetch_headers();
                arrival.frame.skip(ethernet::HEADER_LEN);
                arrivals.push(arrival);
            }
        }
        while let Some((tunnel, via, bytes)) = self.from_kernel.front()
            && !arrivals.is_full()
            && let Some(mut frame) = pools[ArenaId::KERNEL].take(Self::TUN_HEADROOM, bytes.len())
        {
            frame.copy_from_slice(bytes);
            let (tunnel, via) = (*tunnel, *via);
            arrivals.push(Arrival { frame, tunnel, via });
            self.from_kernel.pop_front();
        }
    }

    #[inline]
    fn transmit(&mut self, port: PortId, frame: Frame, _: &mut Pools) -> Result<(), Frame> {
        let nic = &mut self.nics[usize::from(port.0)];
        assert_eq!(frame.arena(), nic.arena);
        if nic.tx.len() + nic.completed.len() == TX_RING {
            return Err(frame);
        }
        nic.tx.push_back(frame);
        Ok(())
    }

    fn write_tun(&mut self, tunnel: TunnelId, packet: &[u8]) -> bool {
        self.tun.push((tunnel, packet.to_vec()));
        true
    }

    fn send_udp(&mut self, tunnel: TunnelId, to: &Endpoint, ecn: Ecn, message: &[u8]) -> bool {
        self.udp.push((tunnel, *to, ecn, message.to_vec()));
        true
    }

    fn flush(&mut self, pools: &mut Pools) {
        for nic in &mut self.nics {
            nic.completed.drain(..).for_each(|frame| pools.put(frame));
            while nic.fill.len() + nic.rx.len() < FILL_RING
                && let Some(frame) = pools[nic.arena].take(XDP_HEADROOM, 0)
            {
                nic.fill.push_back(frame);
            }
        }
    }

    /// Nothing can arrive while the caller is in here.
    fn wait(&mut self, _: Option<Duration>) {
        std::thread::yield_now();
    }

    fn waker(&self) -> Waker {
        Waker::noop().clone()
    }

    fn close_tunnel(&mut self, tunnel: TunnelId) {
        self.from_kernel.retain(|(other, ..)| *other != tunnel);
    }

    fn queue_counters(&self) -> Vec<QueueCounters> {
        self.nics.iter().map(|nic| nic.counters).collect()
    }
}
