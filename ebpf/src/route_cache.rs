//! A per-CPU route cache: remembers for one jiffy which flows were routed into which tunnel.
//!
//! A FIB lookup costs more than all other work on a short packet. A jiffy is only a few ms, so the
//! cache needs no invalidation. After a route changes, a flow may enter its old tunnel until the
//! jiffy ends, but no packet leaves in the clear.

#![allow(unsafe_code)]

use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::helpers::generated::bpf_jiffies64;
use aya_ebpf::macros::btf_map;

/// Entries for each CPU, of 64 bytes each.
const SLOTS: usize = 4096;
/// Up to this many packets in a jiffy, a CPU has time for a FIB lookup on each.
const MIN_PACKETS_PER_TICK: u64 = 32;
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// Every input of the FIB lookup except the packet's length.
pub type Key = [u64; 6];

#[repr(C)]
struct Entry {
    key: Key,
    /// High half: the tunnel's ifindex. Low half: the longest packet that is known to fit.
    route: u64,
    /// `route` XOR the slot's `stamp`. A mismatch reveals an entry from an earlier jiffy, or one
    /// that two writers have torn under `PREEMPT_RT`.
    check: u64,
}

#[repr(C)]
struct PacketRate {
    tick: u64,
    packets: u64,
}

#[btf_map]
static RECENT: PerCpuArray<Entry, SLOTS> = PerCpuArray::new();
#[btf_map]
static PACE: PerCpuArray<PacketRate, 1> = PerCpuArray::new();

/// The cache entry that a flow maps to on this CPU.
pub struct Slot {
    entry: *mut Entry,
    /// The current jiffy XOR the flow's hash.
    stamp: u64,
}

impl Slot {
    /// Counts the packet. Returns `None` while the packet rate is too low to need the cache.
    #[inline(always)]
    pub fn of(key: &Key) -> Option<Self> {
        let rate = PACE.get_ptr_mut(0)?;
        // SAFETY: the helper takes nothing, and the entry is plain integers of this CPU's own.
        let (tick, packets) = unsafe {
            let tick = bpf_jiffies64();
            let packets = if (*rate).tick == tick {
                (*rate).packets + 1
            } else {
                1
            };
            *rate = PacketRate { tick, packets };
            (tick, packets)
        };
        if packets <= MIN_PACKETS_PER_TICK {
            return None;
        }
        let [a, b, c, d, e, f] = *key;
        let mix = |hash: u64, word: u64| (hash.rotate_left(32) ^ word).wrapping_mul(GOLDEN_RATIO);
        let hash = mix(
            mix(mix(0, a ^ c.rotate_left(32)), b ^ d.rotate_left(32)),
            e ^ f,
        );
        let entry = RECENT.get_ptr_mut((hash >> (u64::BITS - SLOTS.ilog2())) as u32)?;
        let stamp = tick ^ hash;
        Some(Self { entry, stamp })
    }

    /// Returns the cached egress ifindex, if the entry is current and `len` is known to fit.
    #[inline(always)]
    pub fn lookup(&self, key: &Key, len: usize) -> Option<u32> {
        // SAFETY: an entry's memory lives as long as its map, and holds plain integers.
        unsafe {
            let entry = self.entry;
            let route = (&raw const (*entry).route).read_volatile();
            let differs = |word: usize| (&raw const (*entry).key[word]).read_volatile() ^ key[word];
            let key_differs =
                differs(0) | differs(1) | differs(2) | differs(3) | differs(4) | differs(5);
            let stale = (&raw const (*entry).check).read_volatile() ^ self.stamp ^ route;
            (key_differs | stale == 0 && len as u32 <= route as u32).then_some((route >> 32) as u32)
        }
    }

    #[inline(always)]
    pub fn insert(&self, key: &Key, len: usize, egress: u32) {
        let route = u64::from(egress) << 32 | len as u64;
        // SAFETY: an entry's memory lives as long as its map, and holds plain integers.
        let entry = unsafe { &mut *self.entry };
        crate::volatile::store(key, &mut entry.key);
        (entry.route, entry.check) = (route, self.stamp ^ route);
    }
}
