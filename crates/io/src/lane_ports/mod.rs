//! A lane's ports on Linux: AF_XDP sockets, and each tunnel's TUN device and UDP sockets.

mod intake;
mod kernel_path;
mod output;
mod supply;
mod trains;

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

use crate::Nic;
use intake::{Inlet, Intake};
use kernel_path::Descriptor;
pub use kernel_path::{KernelPath, KernelPaths};
use output::Output;
pub use supply::NicSupply;
pub(crate) use supply::{Handover, NicSet};
use tightwire_sys::{Error, EventFd, PollSet};
pub(crate) use trains::{Trains, link_address};

/// How often a lane that is busy with its rings looks at the kernel path. The call takes about
/// 0.3 µs.
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// Its place in the poll set.
const BELL: usize = 0;

/// Something to receive from.
#[derive(Clone, Copy)]
enum Source {
    Nic(usize),
    Kernel {
        inlet: Inlet,
        /// In the poll set.
        place: usize,
    },
}

pub struct LanePorts {
    lane: usize,
    threads: Threads,
    busy_poll: bool,
    /// By port.
    nics: Vec<Option<Nic>>,
    tx_queues: Vec<TxQueue>,
    trains: Vec<Option<Trains>>,
    handovers: Receiver<Handover>,
    offers: KernelPaths,
    /// By tunnel.
    tunnels: Vec<Option<Arc<KernelPath>>>,
    intake: Intake,
    output: Output,
    sources: Vec<Source>,
    /// Takes turns, so that a flooded source starves no other.
    first_source: usize,
    /// The bell, then the kernel path, then the NICs, which are only slept on.
    poll: PollSet,
    /// `None` right after a `wait`, which has just done the same.
    next_poll: Option<Instant>,
    bell: Arc<EventFd>,
    last_kernel_place: usize,
}

impl LanePorts {
    /// The ports and frames of each lane.
    pub fn for_lanes(
        threads: Threads,
        supplies: Vec<NicSupply>,
        offers: &KernelPaths,
    ) -> Result<Vec<(Self, Pools)>, Error> {
        let equip = |(lane, supply)| Self::new(lane, threads, supply, offers.clone());
        supplies.into_iter().enumerate().map(equip).collect()
    }

    fn new(
        lane: usize,
        threads: Threads,
        NicSupply {
            first,
            handovers,
            busy_poll,
        }: NicSupply,
        offers: KernelPaths,
    ) -> Result<(Self, Pools), Error> {
        let mut ports = Self {
            lane,
            threads,
            busy_poll,
            nics: first.nics,
            tx_queues: first.tx_queues,
            trains: first.trains,
            handovers,
            tunnels: vec![None; offers.tunnels()],
            intake: Intake::new(),
            output: Output::new(offers.tunnels()),
            offers,
            sources: Vec::new(),
            first_source: 0,
            poll: PollSet::default(),
            next_poll: None,
            bell: EventFd::new()?,
            last_kernel_place: BELL,
        };
        ports.list_sources();
        Ok((ports, first.pools))
    }

    fn list_sources(&mut self) {
        self.poll = PollSet::default();
        self.last_kernel_place = self.poll.add(&self.bell);
        let ours = (0..self.nics.len()).filter(|&port| self.nics[port].is_some());
        self.sources = ours.map(Source::Nic).collect();
        self.first_source = 0;
        for (path, tunnel) in self.tunnels.iter().zip((0..).map(TunnelId)) {
            for (reader, descriptor, fd) in path.iter().flat_map(|path| path.descriptors()) {
                let number = usize::from(tunnel.0) + reader * self.tunnels.len();
                if self.threads.lane_of(number) == self.lane {
                    let (inlet, place) = (Inlet { tunnel, descriptor }, self.poll.add(&fd));
                    self.last_kernel_place = place;
                    self.sources.push(Source::Kernel { inlet, place });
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
            if self.last_kernel_place != BELL {
                (self.poll).wait_up_to(self.last_kernel_place, Some(Duration::ZERO));
            }
            for nic in self.nics.iter().flatten() {
                nic.wake_if_starved();
            }
            self.next_poll = Some(now + interval);
        }
    }

    /// The source that has filled the intake, until that is empty.
    #[inline]
    fn unfinished_source(&self) -> Option<usize> {
        let is_it = |source: &_| matches!(source, Source::Kernel { inlet, .. } if *inlet == self.intake.inlet);
        (!self.intake.is_empty()).then(|| self.sources.iter().position(is_it))?
    }

    /// A source that has emptied the intake reads no more in that visit, so that the next one can.
    fn receive_from_kernel(
        &mut self,
        inlet: Inlet,
        place: usize,
        pools: &mut Pools,
        slots: &mut Slots,
    ) {
        let Some(path) = self.tunnels[usize::from(inlet.tunnel.0)].as_deref() else {
            return;
        };
        if !self.intake.is_empty() {
            if self.intake.inlet == inlet {
                self.intake.drain(path, pools, slots);
            }
            return;
        }
        match self.intake.read(inlet, path, pools, slots) {
            Ok(true) => {}
            // A device that someone has deleted would be ready for ever.
            Err(error)
                if matches!(inlet.descriptor, Descriptor::Tun(_))
                    && error.kind() != ErrorKind::WouldBlock =>
            {
                self.poll.remove(place);
            }
            Ok(false) | Err(_) => self.poll.mark_drained(place),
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
        // The others have had to wait for the intake, so they come first once it is empty.
        let again = self.unfinished_source().map(|last| round_from(last + 1));
        for index in round_from(self.first_source).chain(again.into_iter().flatten()) {
            match self.sources[index] {
                Source::Nic(port) => {
                    backlog = self.nics[port]
                        .as_mut()
                        .map_or(0, |nic| nic.receive(pools, slots));
                }
                Source::Kernel { inlet, place }
                    if self.poll.is_ready(place) || !self.intake.is_empty() =>
                {
                    self.receive_from_kernel(inlet, place, pools, slots);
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

    #[inline]
    fn transmit(&mut self, port: PortId, frame: Frame, pools: &mut Pools) -> Result<(), Frame> {
        let port = usize::from(port.0);
        match (&mut self.nics[port], &mut self.trains[port]) {
            (Some(nic), None) => nic.transmit(frame, pools),
            (Some(nic), Some(trains)) => trains.transmit(frame, nic, pools),
            (None, _) => Err(frame),
        }
    }

    fn write_tun(&mut self, tunnel: TunnelId, packet: &[u8]) -> bool {
        self.output.write_tun(&self.tunnels, tunnel, packet)
    }

    fn send_udp(&mut self, tunnel: TunnelId, to: &Endpoint, ecn: Ecn, message: &[u8]) -> bool {
        self.output
            .send_udp(&self.tunnels, tunnel, to, ecn as u8, message)
    }

    fn flush(&mut self, pools: &mut Pools) {
        for (nic, trains) in self.nics.iter_mut().zip(&mut self.trains) {
            let Some(nic) = nic else { continue };
            if let Some(trains) = trains {
                trains.send(nic, pools);
            }
            nic.flush(pools);
        }
        self.output.flush(&self.tunnels);
    }

    #[inline]
    fn take_kernel_drops(&mut self) -> Option<KernelDrops> {
        self.output.take_kernel_drops()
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
        if self.busy_poll || for_packets && !self.intake.is_empty() {
            return;
        }
        let retries = self.nics.iter_mut().flatten().filter_map(Nic::before_sleep);
        let timeout = retries.chain(timeout).min();
        if for_packets && !self.nics.iter().flatten().any(Nic::is_short) {
            self.poll.wait(timeout);
            self.next_poll = None;
        } else {
            self.poll.wait_up_to(BELL, timeout);
        }
        if self.poll.is_ready(BELL) {
            self.bell.silence();
        }
    }

    fn waker(&self) -> Waker {
        Arc::clone(&self.bell).into()
    }

    fn reopen_tunnel(&mut self, tunnel: TunnelId) {
        self.tunnels[usize::from(tunnel.0)] = self.offers.get(tunnel);
        self.list_sources();
    }

    fn close_tunnel(&mut self, closed: TunnelId) {
        self.tunnels[usize::from(closed.0)] = None;
        if self.intake.inlet.tunnel == closed {
            self.intake = Intake::new();
        }
        self.list_sources();
    }

    fn exchange_nics(&mut self, pools: &mut Pools) {
        if let Ok((mut set, back)) = self.handovers.try_recv() {
            mem::swap(&mut self.nics, &mut set.nics);
            mem::swap(&mut self.tx_queues, &mut set.tx_queues);
            mem::swap(&mut self.trains, &mut set.trains);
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
            let trains = &self.trains[usize::from(queue.port.0)];
            queue.dropped += trains.as_ref().map_or(0, Trains::dropped);
        }
        all
    }
}
