//! What the XDP program and user space agree on. Both compile this file, so a change here needs
//! `cargo xtask ebpf`.

/// Ports that one program serves.
pub const MAX_PORTS: u32 = 64;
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

/// The program's finding, written over the destination MAC of each frame that it takes.
///
/// XDP metadata would serve too, but not every driver has it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Tag {
    pub kind: Kind,
    pub tunnel: u16,
}

impl Tag {
    /// Starts like a group address, so no port's own MAC reads as a tag.
    const MAGIC: [u8; 3] = *b"wgt";

    /// The tag of a frame that came from one of the program's sockets.
    #[inline]
    pub fn read(frame: &[u8]) -> Option<Self> {
        let [m0, m1, m2, kind, low, high] = *frame.first_chunk()?;
        let kind = match kind {
            1 => Kind::Plain,
            2 => Kind::Sealed,
            _ => return None,
        };
        let tunnel = u16::from_le_bytes([low, high]);
        ([m0, m1, m2] == Self::MAGIC).then_some(Self { kind, tunnel })
    }

    /// The six bytes that replace the destination MAC.
    #[inline]
    pub fn to_bytes(self) -> [u8; 6] {
        let [m0, m1, m2] = Self::MAGIC;
        let [low, high] = self.tunnel.to_le_bytes();
        [m0, m1, m2, self.kind as u8, low, high]
    }
}

/// The reverse-path filter for IPv4 packets on their way into a tunnel, numbered like the sysctl.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[repr(u16)]
pub enum RpFilter {
    Off = 0,
    /// The route back to the source leaves through the same port.
    Strict = 1,
    /// There is a route back to the source.
    Loose = 2,
}

/// A value of the `PORTS` map.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Port {
    pub mac: [u8; 6],
    pub max_frame: u16,
    pub slot: u16,
    /// An [`RpFilter`].
    pub rp_filter: u16,
}

/// A socket's key in the `SOCKETS` map.
#[inline]
pub fn socket_index(slot: u16, queue: u32) -> Option<u32> {
    (queue < MAX_QUEUES).then(|| u32::from(slot) * MAX_QUEUES + queue)
}
