//! Lets aya copy the maps' values as bytes.
#![allow(unsafe_code)]

use crate::{CacheEntry, Device, Interface};

const _: () = assert!(size_of::<Interface>() == 4 + 6 + 2 + 4, "it has padding");
const _: () = assert!(size_of::<Device>() == 2 * 2 + 4, "it has padding");

// SAFETY: `Interface` is `repr(C)`, holds only integers and has no padding.
unsafe impl aya::Pod for Interface {}
// SAFETY: `Device` is `repr(C)`, holds only integers and has no padding.
unsafe impl aya::Pod for Device {}
// SAFETY: `CacheEntry` is `repr(C)`, and the loader's `Table::new` asserts that it has no padding.
unsafe impl<V: aya::Pod> aya::Pod for CacheEntry<V> {}
