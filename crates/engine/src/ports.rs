//! What a lane needs of the world: NIC queues, and each tunnel's TUN device and UDP socket.

use std::task::Waker;
use std::time::Duration;

use arrayvec::ArrayVec;
use tightwire_packet::Ecn;
use tightwire_protocol::{Endpoint, Instant};

use crate::{BATCH, Frame, Pools};

/// A tunnel's place in the list that the engine was built with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TunnelId(pub u16);

/// An accelerated NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortId(pub u8);

/// A packet that a lane has yet to look at.
pub struct Arrival {
    pub frame: Frame,
    pub tunnel: TunnelId,
    pub via: Via,
}

pub type Arrivals = ArrayVec<Arrival, BATCH>;

/// How a packet came, which tells what its frame starts with.
#[derive(Clone, Copy)]
pub enum Via {
    /// An IP packet from a NIC or a tunnel, which Linux would have forwarded into the tunnel. A sender behind
    /// a virtual NIC may have left its TCP or UDP checksum unfinished.
    PortPlain { virtual_nic: bool },
    /// An IP packet from a NIC, with a data message in UDP, and the index of its device.
    PortSealed { device: u32 },
    /// An IP packet that Linux has routed. It has [`Ports::TUN_HEADROOM`].
    Tun,
    /// A data message.
    Socket { from: Endpoint, ecn: Ecn },
}

#[derive(Clone, Copy, Debug)]
pub struct QueueCounters {
    pub port: PortId,
    pub received: u64,
    /// Packets lost before the lane saw them, because it did not keep up.
    pub overflowed: u64,
    /// Packets that the link dropped after the lane had sent them on this queue.
    pub dropped: u64,
    /// Frames in the fill ring or the receive ring.
    pub receiving: usize,
    /// Frames that the driver has taken from the fill ring, and not yet passed on.
    pub with_driver: usize,
    /// Frames that have yet to be sent or completed.
    pub sending: usize,
}

impl QueueCounters {
    pub fn new(port: PortId) -> Self {
        Self {
            port,
            received: 0,
            overflowed: 0,
            dropped: 0,
            receiving: 0,
            with_driver: 0,
            sending: 0,
        }
    }

    /// Adds the counts of packets.
    pub fn add(&mut self, other: &Self) {
        self.received += other.received;
        self.overflowed += other.overflowed;
        self.dropped += other.dropped;
    }
}

/// No method but `wait` may block, and none may allocate for a packet.
pub trait Ports {
    /// Room for the data message's header, and more so that the text starts on a cache line.
    const TUN_HEADROOM: usize = 64;

    /// Adds the packets that wait, as far as there is room, and is fair to all sources over time.
    fn receive(&mut self, now: Instant, pools: &mut Pools, arrivals: &mut Arrivals);

    /// Queues an Ethernet frame from the port's own arena, or returns it if the ring is full.
    fn transmit(&mut self, port: PortId, frame: Frame, pools: &mut Pools) -> Result<(), Frame>;

    /// Hands an IP packet to Linux. Returns whether it was taken.
    fn write_tun(&mut self, tunnel: TunnelId, packet: &[u8]) -> bool;

    /// Has Linux send a message. Returns whether it was taken.
    fn send_udp(&mut self, tunnel: TunnelId, to: &Endpoint, ecn: Ecn, message: &[u8]) -> bool;

    /// Sends what is queued, takes back the frames that have left, and tops up the fill rings.
    fn flush(&mut self, pools: &mut Pools);

    /// Sleeps until the waker is called, the time is up, or if `for_packets`, a packet waits.
    fn wait(&mut self, for_packets: bool, timeout: Option<Duration>);

    /// Ends the current `wait`, or else the next one.
    fn waker(&self) -> Waker;

    fn close_tunnel(&mut self, tunnel: TunnelId);

    /// Takes other NICs, and the pools that they use. The lane holds no frame at this time.
    fn exchange_nics(&mut self, pools: &mut Pools);

    /// One entry for each receive queue, in the order of their numbers.
    fn queue_counters(&mut self) -> Vec<QueueCounters>;
}
