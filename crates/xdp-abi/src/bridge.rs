//! The maps by which the XDP program follows Linux's bridges.

use crate::Key;

/// The forwarding database's entries that the program knows, over all bridges.
pub const MAX_FDB_ENTRIES: u32 = 16_384;

/// A value of the `BRIDGE_PORTS` map, which has the keys of `INTERFACES`: where an interface's
/// frames enter a bridge.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
#[repr(C)]
pub struct BridgePort {
    /// The index of the bridge's member: the NIC, its bond, or a VLAN on either.
    pub member: u32,
    /// The VLAN in which the bridge learns the frames' sources. Zero without VLAN filtering.
    pub vlan: u32,
}

impl BridgePort {
    /// The key of the `FDB` map for a MAC, whose first byte is the lowest of `mac`.
    #[inline(always)]
    pub fn fdb_key(self, mac: u64) -> Key {
        [self.member, self.vlan, mac as u32, (mac >> 32) as u32]
    }
}

/// A value of the `FDB` map. The bridge knows that the MAC is behind this port.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct FdbRefresh {
    /// The first frame from this time on goes to Linux, so that the entry does not age out. It is
    /// CLOCK_BOOTTIME, in nanoseconds.
    pub due: u64,
    /// The nanoseconds from one such frame to the next.
    pub interval: u64,
}
