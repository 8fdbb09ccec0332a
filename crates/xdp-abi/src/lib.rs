//! What the XDP program and user space agree on. Both link this crate, so a change here needs
//! `cargo xtask ebpf`.
#![no_std]

#[cfg(feature = "aya")]
mod pod;

/// Ports that one program serves.
pub const MAX_PORTS: u32 = 64;
/// Pairs of a port and a VLAN.
pub const MAX_INTERFACES: u32 = 32_768;
/// Prefixes whose packets may skip the firewall.
pub const MAX_BYPASS_PREFIXES: u32 = 4096;
/// Receive queues of one port. Frames on further queues go to Linux.
pub const MAX_QUEUES: u32 = 256;
/// Tunnels that one program serves.
pub const MAX_TUNNELS: u32 = 64;
/// Addresses of this host, IPv4 and IPv6 together.
pub const MAX_LOCAL_ADDRESSES: u32 = 65_536;

/// What a lane has to do with a frame.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[repr(u8)]
pub enum Kind {
    /// An IP packet that Linux would route into the tunnel.
    Plain = 1,
    /// A WireGuard data message for the tunnel's listen port.
    Sealed = 2,
}

/// The program's finding, written over the MACs of each frame that it takes.
///
/// XDP metadata would serve too, but not every driver has it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Tag {
    pub kind: Kind,
    pub tunnel: u16,
    /// Where Linux would have had the frame arrive.
    pub device: u32,
}

impl Tag {
    /// Starts like a group address, so no port's own MAC reads as a tag.
    const MAGIC: [u8; 3] = *b"wgt";

    /// The tag of a frame that came from one of the program's sockets.
    #[inline]
    pub fn read(frame: &[u8]) -> Option<Self> {
        let [m0, m1, m2, kind, low, high, a, b, c, d] = *frame.first_chunk()?;
        let kind = match kind {
            1 => Kind::Plain,
            2 => Kind::Sealed,
            _ => return None,
        };
        let tunnel = u16::from_le_bytes([low, high]);
        let device = u32::from_le_bytes([a, b, c, d]);
        ([m0, m1, m2] == Self::MAGIC).then_some(Self {
            kind,
            tunnel,
            device,
        })
    }

    /// What replaces the start of the frame.
    #[inline]
    pub fn to_bytes(self) -> [u8; 10] {
        let [a, b, c, d] = self.device.to_le_bytes();
        let [m0, m1, m2] = Self::MAGIC;
        let [low, high] = self.tunnel.to_le_bytes();
        [m0, m1, m2, self.kind as u8, low, high, a, b, c, d]
    }
}

/// The reverse-path filter for IPv4 packets on their way into a tunnel, numbered like the sysctl.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[repr(u8)]
pub enum RpFilter {
    Off = 0,
    /// The route back to the source leaves through the same device.
    Strict = 1,
    /// There is a route back to the source.
    Loose = 2,
}

/// The plain packets to take from an interface.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[repr(u8)]
pub enum Plain {
    None = 0,
    /// Those between two of the prefixes that may skip the firewall.
    Bypassing = 1,
    All = 2,
}

/// A value of the `INTERFACES` map: the layer-3 device behind a port and a VLAN.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Interface {
    pub device: u32,
    pub mac: [u8; 6],
    pub max_frame: u16,
    pub slot: u8,
    /// An [`RpFilter`].
    pub rp_filter: u8,
    /// A [`Plain`].
    pub plain: u8,
    pub flags: u8,
}

impl Interface {
    pub const TAKES_SEALED: u8 = 1;
    /// `bpf_fib_lookup` asks the device's own setting for IPv6, but Linux asks that of `all`.
    pub const FORWARDS_IPV6: u8 = 2;
    /// Senders behind the NIC may leave checksums unfinished.
    pub const IS_VIRTUAL: u8 = 4;
}

/// Stands for frames without a tag, and is no VLAN's id.
pub const UNTAGGED: u16 = u16::MAX;

/// An interface's key in the `INTERFACES` map.
#[inline]
pub fn interface_key(port: u32, vlan: u16) -> Key {
    [port, u32::from(vlan) << 16, 0, 0]
}

/// A value of the `DEVICES` map.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Device {
    pub tunnel: u16,
    /// The longest packet to take.
    pub mtu: u16,
    /// Whether only [`Plain::Bypassing`] packets are taken for it.
    pub is_filtered: u16,
    /// Whether an IPv4 packet's source is looked up among the routes even without `rp_filter`.
    pub checks_source: u16,
}

/// That of every hash map. An address is in network order, and words that are left over are zero.
pub type Key = [u32; 4];

/// Spares the program a hash map's lookup, which calls into the kernel and takes 15 to 25 ns.
/// One stands for all keys with its [place](shortcut_place). `V` is a whole number of words.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Shortcut<V> {
    /// Its [`STATE`], and above that a count of changes, by which a reader notices one.
    pub state: u32,
    pub key: Key,
    pub value: V,
}

pub const SHORTCUTS: u32 = 1024;
pub const STATE: u32 = 3;
pub const EMPTY: u32 = 0;
pub const HOLDS_ONE: u32 = 1;
/// Several keys have this place, or it is being changed.
pub const ASK_THE_MAP: u32 = STATE;

#[inline]
pub fn shortcut_place([a, b, c, d]: Key) -> u32 {
    (a ^ b ^ c ^ d).wrapping_mul(0x9e37_79b1) >> (u32::BITS - SHORTCUTS.ilog2())
}

/// A key of the `BYPASS` trie: `AF_INET` or `AF_INET6`, and then the address.
pub type BypassKey = [u32; 5];

/// A socket's key in the `SOCKETS` map.
#[inline]
pub fn socket_index(slot: u8, queue: u32) -> Option<u32> {
    (queue < MAX_QUEUES).then(|| u32::from(slot) * MAX_QUEUES + queue)
}
