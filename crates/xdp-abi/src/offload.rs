//! The maps of flow offload: permits for the XDP program, and samples from the socket filters.

/// Flows that may have a [`Permit`].
pub const MAX_FLOWS: u32 = 1 << 18;

/// The `SO_PRIORITY` of frames that a lane sends through a packet socket. They have not passed
/// netfilter, so they must not be sampled.
pub const LANE_PRIORITY: u32 = 0x7477_0000;

/// A key of the `FLOWS` map: one direction of a flow, as it arrives on a device.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct FlowKey {
    /// The source and the destination, each as a [`Key`](crate::Key). No IPv6 packet that the
    /// program takes has two addresses that could be mistaken for IPv4's.
    pub addresses: [u32; 8],
    /// As in the header.
    pub ports: [u8; 4],
    /// The device's index, doubled, plus one for TCP.
    pub device_and_protocol: u32,
}

impl FlowKey {
    #[inline(always)]
    pub fn device_and_protocol(device: u32, is_tcp: bool) -> u32 {
        device << 1 | u32::from(is_tcp)
    }
}

/// A value of the `FLOWS` map. Linux has been seen to pass this flow's packets on to a tunnel.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Permit {
    /// The permit holds while this equals [`OffloadSettings::epoch`].
    pub epoch: u32,
    /// The index of the tunnel's device.
    pub device: u32,
    /// One for a peer's data messages, and zero for plaintext.
    pub is_outer: u16,
    /// A route can depend on the DSCP, so plaintext is permitted only with the one that was seen.
    pub dscp: u16,
}

/// The only value of the `OFFLOAD` map.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct OffloadSettings {
    pub epoch: u32,
    /// A CPU samples this many packets of each 4 ms, and each later packet n with the probability
    /// `samples_per_tick / n`.
    pub samples_per_tick: u32,
}

/// An entry of the `SAMPLES` ring: a packet that has passed netfilter, as it was afterwards.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Sample {
    /// CLOCK_BOOTTIME, in nanoseconds.
    pub time: u64,
    /// As in [`FlowKey`].
    pub addresses: [u32; 8],
    pub ports: [u8; 4],
    /// Zero if this host has sent the packet.
    pub input: u32,
    /// Zero if the packet has reached a tunnel's UDP socket.
    pub output: u32,
    /// How many packets the sample stands for.
    pub weight: u32,
    /// The start of the Ethernet header, with the next hop, if the output device has such headers.
    pub mac: [u8; 8],
    /// Zero for a fragment, and for a packet with IP options.
    pub protocol: u16,
    pub is_ipv4: u16,
    pub tcp_flags: u16,
    pub dscp: u16,
}
