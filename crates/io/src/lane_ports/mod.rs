//! A lane's ports on Linux: AF_XDP sockets, and each tunnel's TUN device and UDP sockets.

mod bursts;
mod gso;
mod kernel_path;
mod kernel_rx;
mod kernel_tx;
mod nic_set;
mod udp_gro;

use std::io::ErrorKind;
use std::mem;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::task::Waker;
use std::time::Duration;

use tightwire_dataplane::{
    Frame, KernelDrops, Pools, PortId, PortSet, Ports, QueueCounters, Slots, Threads, TunnelId,
    TxQueue,
};
use tightwire_packet::Ecn;
use tightwire_protocol::{Endpoint, Instant};
use tightwire_sys::{Error, EventFd, PollSet};

use crate::Nic;
pub use bursts::Bursts;
pub(crate) use gso::{GsoSender, GsoSockets, link_address};
use kernel_path::Descriptor;
pub use kernel_path::{KernelPath, KernelPaths};
use kernel_rx::{KernelRx, TunnelFd};
use kernel_tx::KernelTx;
pub use nic_set::LaneNics;
pub(crate) use nic_set::{Handover, NicSet};
pub use udp_gro::UdpGro;

/// How often a lane that is busy with its rings polls the kernel path. A poll takes about 0.3 µs.
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// The index of the lane's eventfd in the poll set.
const EVENTFD: usize = 0;

/// Something to receive from.
#[derive(Clone, Copy)]
enum Source {
    Nic(usize),
    Kernel {
        origin: TunnelFd,
        /// The descriptor's index in the poll set.
        poll_index: usize,
    },
}

pub struct LanePorts {
    lane: usize,
    threads: Threads,
    busy_poll: bool,
    /// Indexed by port, as are the next two fields.
    nics: Vec<Option<Nic>>,
    tx_queues: Vec<TxQueue>,
    gso: Vec<Option<GsoSender>>,
    handovers: Receiver<Handover>,
    paths: KernelPaths,
    /// Indexed by tunnel.
    tunnels: Vec<Option<Arc<KernelPath>>>,
    kernel_rx: KernelRx,
    kernel_tx: KernelTx,
    sources: Vec<Source>,
    /// The source to read first. It rotates, so that a flooded source starves no other.
    first_source: usize,
    /// The eventfd, then the kernel path, then the NICs, which are polled only in order to sleep.
    poll: PollSet,
    /// When to poll the kernel path again. `None` right after `wait`, which has just polled.
    next_poll: Option<Instant>,
    eventfd: Arc<EventFd>,
    last_kernel_index: usize,
}

impl LanePorts {
    /// Returns the ports and frame pools of each lane.
    pub fn for_lanes(
        threads: Threads,
        nics: Vec<LaneNics>,
        paths: &KernelPaths,
    ) -> Result<Vec<(Self, Pools)>, Error> {
        let build = |(lane, nics)| Self::new(lane, threads, nics, paths.clone());
        nics.into_iter().enumerate().map(build).collect()
    }

    fn new(
        lane: usize,
        threads: Threads,
        nics: LaneNics,
        paths: KernelPaths,
    ) -> Result<(Self, Pools), Error> {
        let first = nics.first;
        let mut ports = Self {
            lane,
            threads,
            busy_poll: nics.busy_poll,
            nics: first.nics,
            tx_queues: first.tx_queues,
            gso: first.gso,
            handovers: nics.handovers,
            tunnels: vec![None; paths.tunnels()],
            kernel_rx: KernelRx::new(Arc::clone(&paths.bursts)),
            kernel_tx: KernelTx::new(&paths),
            paths,
            sources: Vec::new(),
            first_source: 0,
            poll: PollSet::default(),
            next_poll: None,
            eventfd: EventFd::new()?,
            last_kernel_index: EVENTFD,
        };
        ports.list_sources();
        Ok((ports, first.pools))
    }

    fn list_sources(&mut self) {
        self.poll = PollSet::default();
        self.last_kernel_index = self.poll.add(&self.eventfd);
        let ours = (0..self.nics.len()).filter(|&port| self.nics[port].is_some());
        self.sources = ours.map(Source::Nic).collect();
        self.first_source = 0;
        for (path, tunnel) in self.tunnels.iter().zip((0..).map(TunnelId)) {
            for (reader, descriptor, fd) in path.iter().flat_map(|path| path.descriptors()) {
                let number = usize::from(tunnel.0) + reader * self.tunnels.len();
                if self.threads.lane_of(number) == self.lane {
                    let (origin, poll_index) =
                        (TunnelFd { tunnel, descriptor }, self.poll.add(&fd));
                    self.last_kernel_index = poll_index;
                    // The source stays, since the rest of its last read may still be held.
                    if path.as_ref().is_some_and(|it| it.is_paused()) {
                        self.poll.remove(poll_index);
                    }
                    self.sources.push(Source::Kernel { origin, poll_index });
                }
            }
        }
        for descriptor in self.nics.iter().flatten().flat_map(Nic::descriptors) {
            self.poll.add(&descriptor);
        }
    }

    fn poll_if_due(&mut self, now: Instant) {
        let interval = match self.sources.first() {
            None => return,
            Some(Source::Nic(_)) => POLL_INTERVAL,
            Some(Source::Kernel { .. }) => Duration::ZERO,
        };
        if now >= *self.next_poll.get_or_insert(now + interval) {
            if self.last_kernel_index != EVENTFD {
                (self.poll).wait_up_to(self.last_kernel_index, Some(Duration::ZERO));
            }
            for nic in self.nics.iter().flatten() {
                nic.wake_if_starved();
            }
            self.next_poll = Some(now + interval);
        }
    }

    /// Returns the source whose last read still has packets that did not fit a batch.
    #[inline]
    fn unfinished_source(&self) -> Option<usize> {
        let last = self.kernel_rx.origin;
        let is_last = |it: &_| matches!(it, Source::Kernel { origin, .. } if *origin == last);
        (!self.kernel_rx.is_empty()).then(|| self.sources.iter().position(is_last))?
    }

    /// After draining its held packets, a source waits a round, so that others get a turn.
    fn receive_from_kernel(
        &mut self,
        origin: TunnelFd,
        poll_index: usize,
        pools: &mut Pools,
        slots: &mut Slots,
    ) {
        let Some(path) = self.tunnels[usize::from(origin.tunnel.0)].as_deref() else {
            return;
        };
        if !self.kernel_rx.is_empty() {
            if self.kernel_rx.origin == origin {
                self.kernel_rx.drain(path, pools, slots);
            }
            return;
        }
        match self.kernel_rx.read(origin, path, pools, slots) {
            Ok(true) => {}
            // A deleted device would be ready for ever.
            Err(error)
                if matches!(origin.descriptor, Descriptor::Tun(_))
                    && error.kind() != ErrorKind::WouldBlock =>
            {
                self.poll.remove(poll_index);
            }
            Ok(false) | Err(_) => self.poll.mark_drained(poll_index),
        }
    }
}

impl Ports for LanePorts {
    fn tx_queues(&self) -> Vec<TxQueue> {
        self.tx_queues.clone()
    }

    fn receive(&mut self, now: Instant, pools: &mut Pools, slots: &mut Slots) -> usize {
        self.poll_if_due(now);
        let (count, mut backlog) = (self.sources.len(), 0);
        let round_from = |first: usize| (first..count).chain(0..first);
        // Other sources have waited while packets were held, so they get a second round afterwards.
        let again = self.unfinished_source().map(|last| round_from(last + 1));
        for index in round_from(self.first_source).chain(again.into_iter().flatten()) {
            match self.sources[index] {
                Source::Nic(port) => {
                    backlog = self.nics[port]
                        .as_mut()
                        .map_or(0, |nic| nic.receive(pools, slots));
                }
                Source::Kernel { origin, poll_index }
                    if self.poll.is_ready(poll_index) || !self.kernel_rx.is_empty() =>
                {
                    self.receive_from_kernel(origin, poll_index, pools, slots);
                }
                Source::Kernel { .. } => {}
            }
            if slots.is_full() {
                self.first_source = (index + 1) % count;
                break;
            }
        }
        backlog
    }

    #[inline(always)]
    fn transmit(&mut self, port: PortId, frame: Frame, pools: &mut Pools) -> Result<(), Frame> {
        let port = usize::from(port.0);
        match (&mut self.nics[port], &mut self.gso[port]) {
            (Some(nic), None) => nic.transmit(frame, pools),
            (Some(nic), Some(gso)) => gso.transmit(frame, nic, pools),
            (None, _) => Err(frame),
        }
    }

    #[inline(always)]
    fn transmit_some(
        &mut self,
        port: PortId,
        frames: impl Iterator<Item = Frame>,
        pools: &mut Pools,
    ) -> usize {
        let port = usize::from(port.0);
        match (&mut self.nics[port], &self.gso[port]) {
            (Some(nic), None) => nic.transmit_some(frames, pools),
            _ => 0,
        }
    }

    #[inline]
    fn write_tun(
        &mut self,
        tunnel: TunnelId,
        packet: Frame,
        pools: &mut Pools,
    ) -> Result<(), Frame> {
        (self.kernel_tx).write_tun(&self.tunnels, tunnel, packet, pools)
    }

    #[inline]
    fn send_udp(
        &mut self,
        tunnel: TunnelId,
        to: (&Endpoint, Ecn),
        message: Frame,
        pools: &mut Pools,
    ) -> Result<(), Frame> {
        (self.kernel_tx).send_udp(&self.tunnels, tunnel, to, message, pools)
    }

    fn flush(&mut self, pools: &mut Pools) {
        // This comes first, so that its frames are free for the fill rings.
        self.kernel_tx.flush(&self.tunnels, pools);
        for (nic, gso) in self.nics.iter_mut().zip(&mut self.gso) {
            let Some(nic) = nic else { continue };
            if let Some(gso) = gso {
                gso.send(nic, pools);
            }
            nic.flush(pools);
        }
    }

    #[inline]
    fn take_kernel_drops(&mut self) -> Option<KernelDrops> {
        self.kernel_tx.take_kernel_drops()
    }

    fn mark_sending(&mut self, ports: PortSet) {
        for (nic, port) in self.nics.iter_mut().zip((0..).map(PortId)) {
            (nic.iter_mut()).for_each(|nic| nic.mark_sending(ports.contains(port)));
        }
    }

    fn marked_sending(&self) -> usize {
        self.nics.iter().flatten().map(Nic::marked_sending).sum()
    }

    fn wait(&mut self, for_packets: bool, timeout: Option<Duration>) {
        if self.busy_poll || for_packets && !self.kernel_rx.is_empty() {
            return;
        }
        let retries = self.nics.iter_mut().flatten().filter_map(Nic::before_sleep);
        let timeout = retries.chain(timeout).min();
        if for_packets && !self.nics.iter().flatten().any(Nic::is_short) {
            self.poll.wait(timeout);
            self.next_poll = None;
        } else {
            self.poll.wait_up_to(EVENTFD, timeout);
        }
        if self.poll.is_ready(EVENTFD) {
            self.eventfd.clear();
        }
    }

    fn waker(&self) -> Waker {
        Arc::clone(&self.eventfd).into()
    }

    fn reopen_tunnel(&mut self, tunnel: TunnelId) {
        self.tunnels[usize::from(tunnel.0)] = self.paths.get(tunnel);
        self.list_sources();
    }

    fn close_tunnel(&mut self, closed: TunnelId) {
        self.tunnels[usize::from(closed.0)] = None;
        if self.kernel_rx.origin.tunnel == closed {
            self.kernel_rx = KernelRx::new(Arc::clone(&self.paths.bursts));
        }
        self.list_sources();
    }

    fn exchange_nics(&mut self, pools: &mut Pools) {
        if let Ok((mut set, back)) = self.handovers.try_recv() {
            mem::swap(&mut self.nics, &mut set.nics);
            mem::swap(&mut self.tx_queues, &mut set.tx_queues);
            mem::swap(&mut self.gso, &mut set.gso);
            mem::swap(pools, &mut set.pools);
            self.list_sources();
            // Nobody waits for a set without NICs.
            let _ = back.send(set);
        }
    }

    fn queue_counters(&mut self) -> Vec<QueueCounters> {
        let ports = self.nics.iter_mut().zip((0..).map(PortId));
        let ours = ports.filter_map(|(nic, port)| Some(nic.as_mut()?.counters(port)));
        let mut all: Vec<_> = ours.flatten().collect();
        for queue in &mut all {
            let gso = &self.gso[usize::from(queue.port.0)];
            queue.dropped += gso.as_ref().map_or(0, GsoSender::dropped);
        }
        all
    }
}
