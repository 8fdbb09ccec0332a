//! Leaves to Linux the frames that a bridge must see for the sake of their source MAC.

#![allow(unsafe_code)]

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::btf_maps::HashMap;
use aya_ebpf::helpers::generated::bpf_ktime_get_boot_ns;
use aya_ebpf::macros::btf_map;
use tightwire_xdp_abi::{FdbRefresh, Key, MAX_FDB_ENTRIES};

use crate::frame::Frame;
use crate::maps;
use crate::volatile::store;

#[btf_map]
static FDB: HashMap<Key, FdbRefresh, { MAX_FDB_ENTRIES as usize }, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();

/// Fails unless the bridge has lately seen the frame's source on this port. From any other frame
/// the bridge would learn something, or it would drop the frame, as a locked port does.
#[inline(always)]
pub fn check_source(frame: &Frame, vlan: u16) -> Option<()> {
    let port = maps::bridge_port(frame.ifindex(), vlan)?;
    let mut key = [0; 4];
    store(&port.fdb_key(frame.source_mac()?), &mut key);
    #[expect(
        clippy::needless_borrows_for_generic_args,
        reason = "a copy would be made with misaligned stores"
    )]
    let refresh = FDB.get_ptr_mut(&key)?;
    // SAFETY: the helper takes nothing. The entry holds plain integers, and its memory stays the
    // map's while the program runs. If it has just been reused, another MAC's refresh is moved.
    unsafe {
        let now = bpf_ktime_get_boot_ns();
        if now < (*refresh).due {
            return Some(());
        }
        (*refresh).due = now + (*refresh).interval;
    }
    None
}
