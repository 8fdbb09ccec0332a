//! What is known about the packets that are to be judged.

use tightwire_packet::Tuple;

#[derive(Clone, Copy, Debug)]
pub struct Device<'a> {
    pub index: u32,
    pub name: &'a str,
    /// The device is a bridge or a VLAN on one, so a flow's packets may come from any of its ports.
    pub is_bridged: bool,
}

/// A flow's conntrack entry, seen from one direction.
#[derive(Clone, Copy, Debug)]
pub struct Conntrack {
    pub is_reply: bool,
    /// The `IPS_*` bits.
    pub status: u32,
    pub mark: u32,
}

/// One direction of a flow, in mid-flow. A port of 0 or an unspecified address stands for one that
/// is constant but unknown.
#[derive(Clone, Copy, Debug)]
pub struct Flow<'a> {
    /// `None` if our own UDP socket sends the packets.
    pub input: Option<Device<'a>>,
    /// `None` if our own UDP socket receives the packets.
    pub output: Option<Device<'a>>,
    /// The tuple before NAT.
    pub before: Tuple,
    /// The tuple after NAT.
    pub after: Tuple,
    /// `None` if conntrack has no entry.
    pub conntrack: Option<Conntrack>,
    /// The mark that the packets start with: our socket's fwmark, or else 0.
    pub mark: u32,
}
