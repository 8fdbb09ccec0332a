//! A lane's ports on Linux: AF_XDP sockets, and each tunnel's TUN device and UDP sockets.

use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::task::Waker;
use std::time::Duration;

use tightwire_engine::{
    ArenaId, Arrival, Arrivals, Frame, Pools, PortId, Ports, QueueCounters, TunnelId, Via,
};
use tightwire_packet::Ecn;
use tightwire_protocol::{Endpoint, Instant};

use crate::udp::{self, Sockets};
use crate::{Bell, Error, Nic, PollSet, Tun};

/// How often a lane that is busy with its rings looks at the kernel path. The call takes about
/// 0.3 µs.
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// Its place in the poll set.
const BELL: usize = 0;

/// The lane's descriptors for one tunnel.
pub struct KernelPath {
    pub tun: Tun,
    pub udp: Sockets,
}

impl KernelPath {
    /// Reads one packet into `frame`, from a socket or else from the TUN device.
    fn read(&self, socket: Option<usize>, frame: &mut Frame) -> io::Result<Via> {
        let Some(socket) = socket.and_then(|place| self.udp.iter().nth(place)) else {
            let len = self.tun.read(frame)?;
            frame.truncate(len);
            return Ok(Via::Tun);
        };
        let udp::Received { len, from, tos } = udp::receive(socket, frame)?;
        frame.truncate(len);
        let ecn = Ecn::from_tos(tos);
        Ok(Via::Socket { from, ecn })
    }
}

/// NICs in the order of their ids, and all the frames of the lane that serves them.
#[derive(Default)]
pub struct NicSet {
    pub nics: Vec<Nic>,
    pub pools: Pools,
}

/// A lane's next NICs, and where its last ones go: closing them takes too long for the lane.
pub type Handover = (NicSet, Sender<NicSet>);

/// Something to receive from.
#[derive(Clone, Copy)]
enum Source {
    Nic(usize),
    Kernel {
        tunnel: TunnelId,
        socket: Option<usize>,
        /// In the poll set.
        place: usize,
    },
}

pub struct LanePorts {
    /// By port.
    nics: Vec<Nic>,
    handovers: Receiver<Handover>,
    /// By tunnel.
    tunnels: Vec<Option<KernelPath>>,
    sources: Vec<Source>,
    /// Takes turns, so that a flooded source starves no other.
    first_source: usize,
    /// The bell, then the kernel path, then the NICs, which are only slept on.
    poll: PollSet,
    /// `None` right after a `wait`, which has just done the same.
    next_poll: Option<Instant>,
    bell: Arc<Bell>,
    last_kernel_place: usize,
}

impl LanePorts {
    pub fn new(
        nics: Vec<Nic>,
        handovers: Receiver<Handover>,
        tunnels: Vec<KernelPath>,
    ) -> Result<Self, Error> {
        let mut ports = Self {
            nics,
            handovers,
            tunnels: tunnels.into_iter().map(Some).collect(),
            sources: Vec::new(),
            first_source: 0,
            poll: PollSet::default(),
            next_poll: None,
            bell: Bell::new()?,
            last_kernel_place: BELL,
        };
        ports.list_sources();
        Ok(ports)
    }

    fn list_sources(&mut self) {
        self.poll = PollSet::default();
        self.last_kernel_place = self.poll.add(&self.bell);
        self.sources = (0..self.nics.len()).map(Source::Nic).collect();
        self.first_source = 0;
        for (path, tunnel) in self.tunnels.iter().zip((0..).map(TunnelId)) {
            let Some(path) = path else { continue };
            let sockets = path.udp.iter().enumerate();
            let sockets = sockets.map(|(socket, fd)| (Some(socket), fd.as_fd()));
            for (socket, fd) in sockets.chain([(None, path.tun.as_fd())]) {
                let place = self.poll.add(&fd);
                self.last_kernel_place = place;
                self.sources.push(Source::Kernel {
                    tunnel,
                    socket,
                    place,
                });
            }
        }
        for descriptor in self.nics.iter().flat_map(Nic::descriptors) {
            self.poll.add(&descriptor);
        }
    }

    fn kernel_path(&self, tunnel: TunnelId) -> Option<&KernelPath> {
        self.tunnels.get(usize::from(tunnel.0))?.as_ref()
    }

    fn poll_if_due(&mut self, now: Instant) {
        let interval = if self.nics.is_empty() {
            Duration::ZERO
        } else {
            POLL_INTERVAL
        };
        if now >= *self.next_poll.get_or_insert(now + interval) {
            self.poll
                .wait_up_to(self.last_kernel_place, Some(Duration::ZERO));
            for nic in &self.nics {
                nic.wake_if_starved();
            }
            self.next_poll = Some(now + interval);
        }
    }

    /// Reads until the source is empty or the batch is full.
    fn receive_from_kernel(
        &mut self,
        (tunnel, socket, place): (TunnelId, Option<usize>, usize),
        pools: &mut Pools,
        arrivals: &mut Arrivals,
    ) {
        // An opened packet goes to the TUN device as it is, and a datagram may need all the room.
        let headroom = socket.map_or(Self::TUN_HEADROOM, |_| 0);
        let room = pools[ArenaId::KERNEL].capacity() - headroom;
        while !arrivals.is_full()
            && let Some(path) = self.kernel_path(tunnel)
            && let Some(mut frame) = pools[ArenaId::KERNEL].take(headroom, room)
        {
            match path.read(socket, &mut frame) {
                Ok(via) => arrivals.push(Arrival { frame, tunnel, via }),
                Err(error) => {
                    pools.put(frame);
                    self.poll.mark_drained(place);
                    // A device that someone has deleted would be ready for ever.
                    if socket.is_none() && error.kind() != ErrorKind::WouldBlock {
                        self.poll.remove(place);
                    }
                    return;
                }
            }
        }
    }
}

impl Ports for LanePorts {
    fn receive(&mut self, now: Instant, pools: &mut Pools, arrivals: &mut Arrivals) {
        self.poll_if_due(now);
        let count = self.sources.len();
        for index in (self.first_source..count).chain(0..self.first_source) {
            match self.sources[index] {
                Source::Nic(port) => self.nics[port].receive(pools, arrivals),
                Source::Kernel {
                    tunnel,
                    socket,
                    place,
                } if self.poll.is_ready(place) => {
                    self.receive_from_kernel((tunnel, socket, place), pools, arrivals);
                }
                Source::Kernel { .. } => {}
            }
            if arrivals.is_full() {
                self.first_source = (index + 1) % count;
                break;
            }
        }
    }

    #[inline]
    fn transmit(&mut self, port: PortId, frame: Frame, pools: &mut Pools) -> Result<(), Frame> {
        self.nics[usize::from(port.0)].transmit(frame, pools)
    }

    fn write_tun(&mut self, tunnel: TunnelId, packet: &[u8]) -> bool {
        (self.kernel_path(tunnel)).is_some_and(|path| path.tun.write(packet).is_ok())
    }

    fn send_udp(&mut self, tunnel: TunnelId, to: &Endpoint, ecn: Ecn, message: &[u8]) -> bool {
        (self.kernel_path(tunnel)).is_some_and(|path| path.udp.send(to, ecn as u8, message).is_ok())
    }

    fn flush(&mut self, pools: &mut Pools) {
        self.nics.iter_mut().for_each(|nic| nic.flush(pools));
    }

    fn wait(&mut self, for_packets: bool, timeout: Option<Duration>) {
        let retries = self.nics.iter_mut().filter_map(Nic::before_sleep);
        let timeout = retries.chain(timeout).min();
        if for_packets {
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

    fn close_tunnel(&mut self, closed: TunnelId) {
        self.tunnels[usize::from(closed.0)] = None;
        self.list_sources();
    }

    fn exchange_nics(&mut self, pools: &mut Pools) {
        if let Ok((mut set, back)) = self.handovers.try_recv() {
            mem::swap(&mut self.nics, &mut set.nics);
            mem::swap(pools, &mut set.pools);
            self.list_sources();
            // Nobody waits for a set without NICs.
            let _ = back.send(set);
        }
    }

    fn queue_counters(&mut self) -> Vec<QueueCounters> {
        let ports = self.nics.iter_mut().zip((0..).map(PortId));
        ports.flat_map(|(nic, port)| nic.counters(port)).collect()
    }
}
