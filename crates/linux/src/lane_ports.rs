//! A lane's ports on Linux: AF_XDP sockets, and each tunnel's TUN device and UDP sockets.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::Arc;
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
    bell_place: usize,
    last_kernel_place: usize,
}

impl LanePorts {
    pub fn new(nics: Vec<Nic>, tunnels: Vec<KernelPath>) -> Result<Self, Error> {
        let bell = Bell::new()?;
        let mut poll = PollSet::default();
        let bell_place = poll.add(&bell);
        let mut last_kernel_place = bell_place;
        let mut sources: Vec<_> = (0..nics.len()).map(Source::Nic).collect();
        for (path, tunnel) in tunnels.iter().zip((0..).map(TunnelId)) {
            let sockets = path.udp.iter().enumerate();
            let sockets = sockets.map(|(socket, fd)| (Some(socket), fd.as_fd()));
            for (socket, fd) in sockets.chain([(None, path.tun.as_fd())]) {
                let place = poll.add(&fd);
                last_kernel_place = place;
                sources.push(Source::Kernel {
                    tunnel,
                    socket,
                    place,
                });
            }
        }
        for descriptor in nics.iter().flat_map(Nic::descriptors) {
            poll.add(&descriptor);
        }
        Ok(Self {
            nics,
            tunnels: tunnels.into_iter().map(Some).collect(),
            sources,
            first_source: 0,
            poll,
            next_poll: None,
            bell,
            bell_place,
            last_kernel_place,
        })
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
            self.poll.wait_up_to(self.bell_place, timeout);
        }
        if self.poll.is_ready(self.bell_place) {
            self.bell.silence();
        }
    }

    fn waker(&self) -> Waker {
        Arc::clone(&self.bell).into()
    }

    fn close_tunnel(&mut self, closed: TunnelId) {
        for source in &self.sources {
            if let &Source::Kernel { tunnel, place, .. } = source
                && tunnel == closed
            {
                self.poll.remove(place);
            }
        }
        self.tunnels[usize::from(closed.0)] = None;
    }

    fn queue_counters(&mut self) -> Vec<QueueCounters> {
        let ports = self.nics.iter_mut().zip((0..).map(PortId));
        ports.flat_map(|(nic, port)| nic.counters(port)).collect()
    }
}
