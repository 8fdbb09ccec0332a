//! What the offloader learns from Linux, and asks of it.

use std::io;

use tightwire_packet::Tuple;
use tightwire_packet::ethernet::Mac;
use tightwire_protocol::Instant;

use crate::conntrack::{Entry, Timeouts, Update};

/// A packet that has passed netfilter, as it was afterwards.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub at: Instant,
    /// The index of the device on which the packet arrived. `None` if this host has sent it.
    pub input: Option<u32>,
    /// `None` if the packet has reached a tunnel's UDP socket.
    pub output: Option<u32>,
    /// The next hop, if the output device is a port.
    pub mac: Mac,
    pub dscp: u8,
    /// `None` unless it is a whole TCP or UDP packet without IP options.
    pub tuple: Option<Tuple>,
    /// False for a TCP segment that opens or closes a connection. Its verdict says nothing of the
    /// other segments'.
    pub is_mid_flow: bool,
    /// How many packets the sample stands for.
    pub weight: u32,
}

/// Lets the XDP program take a flow's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct XdpPermit {
    pub epoch: u32,
    /// The index of the tunnel's device.
    pub tunnel: u32,
    /// Whether the frames are a peer's data messages.
    pub is_outer: bool,
    pub dscp: u8,
}

pub trait Kernel {
    fn now(&self) -> Instant;

    /// Whether the rules that the offloader has were still in force at `time` or later. If not, the
    /// caller has to pass new ones.
    fn rules_held_at(&mut self, time: Instant) -> bool;

    /// Whether packets wait in the device's qdisc.
    fn has_backlog(&mut self, device: u32) -> bool;

    /// Finds an entry by either of its tuples.
    fn entry(&mut self, tuple: Tuple) -> io::Result<Option<Entry>>;

    fn update_entry(&mut self, original: Tuple, update: Update) -> io::Result<()>;

    fn timeouts(&mut self) -> Timeouts;

    /// Adds or replaces the permit for the frames that arrive with `tuple` on the device `input`.
    fn permit(&mut self, tuple: Tuple, input: u32, permit: XdpPermit) -> io::Result<()>;

    fn revoke(&mut self, tuple: Tuple, input: u32);

    /// Ends the permits of all other epochs.
    fn set_epoch(&mut self, epoch: u32);
}
