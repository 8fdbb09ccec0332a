//! Lets aya copy the maps' values as bytes.
#![allow(unsafe_code)]

use crate::{
    BridgePort, CacheEntry, Device, FdbRefresh, FlowKey, Interface, OffloadSettings, Permit, Sample,
};

const _: () = assert!(size_of::<Interface>() == 4 + 6 + 2 + 4, "it has padding");
const _: () = assert!(size_of::<Device>() == 2 * 2 + 4, "it has padding");
const _: () = assert!(size_of::<FlowKey>() == 32 + 4 + 4, "it has padding");
const _: () = assert!(size_of::<Permit>() == 4 + 4 + 2 * 2, "it has padding");
const _: () = assert!(size_of::<Sample>() == 8 + 32 + 4 * 4 + 16, "it has padding");

// SAFETY: `FlowKey` is `repr(C)`, holds only integers and has no padding.
unsafe impl aya::Pod for FlowKey {}
// SAFETY: `Permit` is `repr(C)`, holds only integers and has no padding.
unsafe impl aya::Pod for Permit {}
// SAFETY: `OffloadSettings` is `repr(C)`, and holds two integers of one size.
unsafe impl aya::Pod for OffloadSettings {}
// SAFETY: `Sample` is `repr(C)`, holds only integers and has no padding.
unsafe impl aya::Pod for Sample {}
// SAFETY: `Interface` is `repr(C)`, holds only integers and has no padding.
unsafe impl aya::Pod for Interface {}
// SAFETY: `Device` is `repr(C)`, holds only integers and has no padding.
unsafe impl aya::Pod for Device {}
// SAFETY: `BridgePort` is `repr(C)`, and holds two integers of one size.
unsafe impl aya::Pod for BridgePort {}
// SAFETY: `FdbRefresh` is `repr(C)`, and holds two integers of one size.
unsafe impl aya::Pod for FdbRefresh {}
// SAFETY: `CacheEntry` is `repr(C)`, and the loader's `Table::new` asserts that it has no padding.
unsafe impl<V: aya::Pod> aya::Pod for CacheEntry<V> {}

impl Sample {
    /// Copies a sample out of the ring.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let bytes: &[u8; size_of::<Self>()] = bytes.first_chunk()?;
        // SAFETY: the bytes are as many as a sample has, and any bits make a valid one.
        Some(unsafe { bytes.as_ptr().cast::<Self>().read_unaligned() })
    }
}
