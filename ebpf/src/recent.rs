//! Remembers, for one tick of the kernel's clock, which flows were routed into which tunnel.
//!
//! A route lookup costs more than all else that a short packet needs. A tick is a few ms, so
//! nothing has to be told of a change. Until it ends, a flow may still enter its old tunnel, but
//! none leaves in the clear.

#![allow(unsafe_code)]

use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::helpers::generated::bpf_jiffies64;
use aya_ebpf::macros::btf_map;

/// Of 64 bytes, for each CPU.
const PLACES: usize = 4096;
/// A CPU that sees no more packets in a tick has the time to ask Linux about each.
const BUSY: u64 = 32;
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// All that the lookup is given, but for the packet's length.
pub type Key = [u64; 6];

#[repr(C)]
struct Entry {
    key: Key,
    /// The tunnel's device above, and below, the length up to which packets are known to fit.
    route: u64,
    /// It binds the route to its flow and tick. Under `PREEMPT_RT`, two writers may interleave.
    seal: u64,
}

#[repr(C)]
struct Pace {
    tick: u64,
    packets: u64,
}

#[btf_map]
static RECENT: PerCpuArray<Entry, PLACES> = PerCpuArray::new();
#[btf_map]
static PACE: PerCpuArray<Pace, 1> = PerCpuArray::new();

/// Where this CPU would keep a flow.
pub struct Place {
    entry: *mut Entry,
    /// The tick, and the flow's hash.
    stamp: u64,
}

impl Place {
    /// `None` unless this CPU is busy.
    #[inline(always)]
    pub fn of(key: &Key) -> Option<Self> {
        let pace = PACE.get_ptr_mut(0)?;
        // SAFETY: the helper takes nothing, and the entry is plain integers of this CPU's own.
        let (tick, packets) = unsafe {
            let tick = bpf_jiffies64();
            let packets = if (*pace).tick == tick {
                (*pace).packets + 1
            } else {
                1
            };
            *pace = Pace { tick, packets };
            (tick, packets)
        };
        if packets <= BUSY {
            return None;
        }
        let [a, b, c, d, e, f] = *key;
        let mix = |hash: u64, word: u64| (hash.rotate_left(32) ^ word).wrapping_mul(GOLDEN_RATIO);
        let hash = mix(
            mix(mix(0, a ^ c.rotate_left(32)), b ^ d.rotate_left(32)),
            e ^ f,
        );
        let entry = RECENT.get_ptr_mut((hash >> (u64::BITS - PLACES.ilog2())) as u32)?;
        let stamp = tick ^ hash;
        Some(Self { entry, stamp })
    }

    /// The tunnel's device.
    #[inline(always)]
    pub fn recall(&self, key: &Key, len: usize) -> Option<u32> {
        // SAFETY: an entry's memory lives as long as its map, and holds plain integers.
        unsafe {
            let entry = self.entry;
            let route = (&raw const (*entry).route).read_volatile();
            let differs = |word: usize| (&raw const (*entry).key[word]).read_volatile() ^ key[word];
            let others =
                differs(0) | differs(1) | differs(2) | differs(3) | differs(4) | differs(5);
            let broken = (&raw const (*entry).seal).read_volatile() ^ self.stamp ^ route;
            (others | broken == 0 && len as u32 <= route as u32).then_some((route >> 32) as u32)
        }
    }

    #[inline(always)]
    pub fn note(&self, key: &Key, len: usize, egress: u32) {
        let route = u64::from(egress) << 32 | len as u64;
        // SAFETY: as in `recall`.
        let entry = unsafe { &mut *self.entry };
        crate::stack::store(key, &mut entry.key);
        (entry.route, entry.seal) = (route, self.stamp ^ route);
    }
}
