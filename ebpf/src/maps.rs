//! The maps that user space fills. They are defined in BTF, which both aya and libbpf can load.

#![allow(unsafe_code)]

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::bindings::xdp_action::XDP_PASS;
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{HashMap, LpmTrie, XskMap};
use aya_ebpf::macros::btf_map;

use crate::abi::{
    self, BypassKey, Device, Interface, MAX_BYPASS_PREFIXES, MAX_INTERFACES, MAX_LOCAL_ADDRESSES,
    MAX_PORTS, MAX_QUEUES, MAX_TUNNELS,
};
use crate::ip::Address;
use crate::stack::store;

/// Most hosts need a handful of entries, so those are allocated as they come.
const SPARSE: usize = BPF_F_NO_PREALLOC as usize;

type AddressSet<A> = HashMap<A, u8, { MAX_LOCAL_ADDRESSES as usize }, SPARSE>;

/// By [`abi::interface_key`].
#[btf_map]
static INTERFACES: HashMap<u64, Interface, { MAX_INTERFACES as usize }, SPARSE> = HashMap::new();

#[btf_map]
static BYPASS: LpmTrie<BypassKey, u8, { MAX_BYPASS_PREFIXES as usize }> = LpmTrie::new();

/// AF_XDP sockets by [`abi::socket_index`].
#[btf_map]
static SOCKETS: XskMap<{ (MAX_PORTS * MAX_QUEUES) as usize }> = XskMap::new();

/// Tunnels by the interface index of their device.
#[btf_map]
static DEVICES: HashMap<u32, Device, { MAX_TUNNELS as usize }> = HashMap::new();

/// Tunnels by listen port.
#[btf_map]
static LISTEN_PORTS: HashMap<u16, u16, { MAX_TUNNELS as usize }> = HashMap::new();

#[btf_map]
static LOCAL_V4: AddressSet<[u8; 4]> = HashMap::new();

#[btf_map]
static LOCAL_V6: AddressSet<[u8; 16]> = HashMap::new();

#[inline(always)]
pub fn interface(port: u32, vlan: u16) -> Option<Interface> {
    get(&INTERFACES, abi::interface_key(port, vlan))
}

#[inline(always)]
pub fn may_bypass(family: u8, [a, b, c, d]: Address) -> bool {
    let (bits, mut key) = (8 * size_of::<BypassKey>() as u32, [0; 6]);
    store(&[bits, family.into(), a, b, c, d], &mut key);
    // SAFETY: a `Key` is the prefix's length and then the data, packed.
    let key: &Key<BypassKey> = unsafe { &*(&raw const key).cast() };
    BYPASS.get(key).is_some()
}

#[inline(always)]
pub fn tunnel_device(ifindex: u32) -> Option<Device> {
    get(&DEVICES, ifindex)
}

#[inline(always)]
pub fn tunnel_listening_on(port: u16) -> Option<u16> {
    get(&LISTEN_PORTS, port)
}

#[inline(always)]
pub fn is_local_v4(address: &[u8; 4]) -> bool {
    LOCAL_V4.get_ptr(address).is_some()
}

#[inline(always)]
pub fn is_local_v6(address: &[u8; 16]) -> bool {
    LOCAL_V6.get_ptr(address).is_some()
}

/// Aims the frame at a socket, if there is one at that index.
#[inline(always)]
pub fn redirect(socket: u32) -> Option<()> {
    SOCKETS.redirect(socket, XDP_PASS.into()).ok().map(drop)
}

/// Copies the value out at once, since the kernel reuses the memory of a removed entry.
#[inline(always)]
fn get<K, V: Copy, const N: usize, const F: usize>(map: &HashMap<K, V, N, F>, key: K) -> Option<V> {
    // SAFETY: an entry's memory lives as long as the map, and our values are plain integers.
    map.get_ptr(key).map(|value| unsafe { value.read() })
}
