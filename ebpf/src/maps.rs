//! The maps that user space fills. They are defined in BTF, which both aya and libbpf can load.

#![allow(unsafe_code)]

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::bindings::xdp_action::XDP_PASS;
use aya_ebpf::btf_maps::{HashMap, XskMap};
use aya_ebpf::macros::btf_map;

use crate::abi::{MAX_LOCAL_ADDRESSES, MAX_PORTS, MAX_QUEUES, MAX_TUNNELS, Port};

/// Most hosts have a handful of addresses, so entries are allocated as they come.
type AddressSet<A> =
    HashMap<A, u8, { MAX_LOCAL_ADDRESSES as usize }, { BPF_F_NO_PREALLOC as usize }>;

/// Ports by interface index.
#[btf_map]
static PORTS: HashMap<u32, Port, { MAX_PORTS as usize }> = HashMap::new();

/// AF_XDP sockets by [`crate::abi::socket_index`].
#[btf_map]
static SOCKETS: XskMap<{ (MAX_PORTS * MAX_QUEUES) as usize }> = XskMap::new();

/// Tunnels by the interface index of their device.
#[btf_map]
static DEVICES: HashMap<u32, u16, { MAX_TUNNELS as usize }> = HashMap::new();

/// Tunnels by listen port.
#[btf_map]
static LISTEN_PORTS: HashMap<u16, u16, { MAX_TUNNELS as usize }> = HashMap::new();

#[btf_map]
static LOCAL_V4: AddressSet<[u8; 4]> = HashMap::new();

#[btf_map]
static LOCAL_V6: AddressSet<[u8; 16]> = HashMap::new();

#[inline(always)]
pub fn port(ifindex: u32) -> Option<Port> {
    get(&PORTS, ifindex)
}

#[inline(always)]
pub fn tunnel_of_device(ifindex: u32) -> Option<u16> {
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
fn get<K, V: Copy, const N: usize>(map: &HashMap<K, V, N>, key: K) -> Option<V> {
    // SAFETY: an entry's memory lives as long as the map, and our values are plain integers.
    map.get_ptr(key).map(|value| unsafe { value.read() })
}
