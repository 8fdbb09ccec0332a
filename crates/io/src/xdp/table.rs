//! A hash map of the XDP program, with the array of [shortcuts](CacheEntry) in front of it.

use std::collections::{BTreeMap, HashMap};

use aya::Pod;
use aya::maps::{self, Array, MapData};
use tightwire_xdp_abi::{self as abi, CacheEntry, Key};

use super::XdpError;
use super::error::os_error;
use super::generation::Generation;

pub(super) const ADDING: &str = "add to a map of the XDP program";
pub(super) const UPDATING: &str = "update a map of the XDP program";

pub(super) struct Table<V: Pod> {
    map: maps::HashMap<MapData, Key, V>,
    shortcuts: Array<MapData, CacheEntry<V>>,
    /// A copy of the map's entries, grouped by the index of their shortcut.
    entries: HashMap<u32, BTreeMap<Key, V>>,
    generation: Generation,
}

impl<V: Pod> Table<V> {
    pub fn new(
        map: maps::HashMap<MapData, Key, V>,
        shortcuts: Array<MapData, CacheEntry<V>>,
        generation: Generation,
    ) -> Self {
        // The `Pod` implementation of `CacheEntry` is sound only without padding.
        const { assert!(size_of::<CacheEntry<V>>() == size_of::<(u32, Key)>() + size_of::<V>()) };
        Self {
            map,
            shortcuts,
            entries: HashMap::new(),
            generation,
        }
    }

    pub fn insert(&mut self, key: Key, value: V) -> Result<(), XdpError> {
        (self.map.insert(key, value, 0)).map_err(|error| XdpError::system(ADDING, &error))?;
        let index = abi::cache_index(key);
        self.entries.entry(index).or_default().insert(key, value);
        self.publish(index)
    }

    /// Removing what is not there succeeds, so that a clean-up may run twice.
    pub fn remove(&mut self, key: Key) -> Result<(), XdpError> {
        if let Err(error) = self.map.remove(&key)
            && os_error(&error).raw_os_error() != Some(libc::ENOENT)
        {
            let action = "remove from a map of the XDP program";
            return Err(XdpError::system(action, &error));
        }
        let index = abi::cache_index(key);
        self.entries.entry(index).or_default().remove(&key);
        self.publish(index)
    }

    fn publish(&mut self, index: u32) -> Result<(), XdpError> {
        self.update_shortcut(index)?;
        (self.generation.raise()).map_err(|error| XdpError::system(UPDATING, &error))
    }

    /// The kernel copies an entry's bytes in no fixed order. So each write changes either the state
    /// or the contents, and the contents only while the state keeps the program from using them.
    fn update_shortcut(&mut self, index: u32) -> Result<(), XdpError> {
        let failed = |error| XdpError::system(UPDATING, &error);
        let mut shortcut = self.shortcuts.get(&index, 0).map_err(failed)?;
        let sequence = (shortcut.state & !abi::STATE_MASK).wrapping_add(abi::STATE_MASK + 1);
        let mut write = |shortcut| self.shortcuts.set(index, shortcut, 0).map_err(failed);
        shortcut.state |= abi::USE_HASH_MAP;
        write(shortcut)?;
        let mut entries = self.entries[&index].iter();
        let state = match (entries.next(), entries.next()) {
            (None, _) => abi::EMPTY,
            // On other CPUs the program's loads may be reordered, and BPF has no barrier.
            (Some((&key, &value)), None) if cfg!(target_arch = "x86_64") => {
                (shortcut.key, shortcut.value) = (key, value);
                shortcut.state = sequence | abi::USE_HASH_MAP;
                write(shortcut)?;
                abi::VALID
            }
            _ => return Ok(()),
        };
        shortcut.state = sequence | state;
        write(shortcut)
    }
}
