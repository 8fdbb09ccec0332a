//! A hash map of the XDP program, with the array of [shortcuts](Shortcut) in front of it.

use std::collections::{BTreeMap, HashMap};

use aya::Pod;
use aya::maps::{self, Array, MapData};
use tightwire_xdp_abi::{self as abi, Key, Shortcut};

use super::XdpError;
use super::error::os_error;

pub(super) const ADDING: &str = "add to a map of the XDP program";

pub(super) struct Table<V: Pod> {
    map: maps::HashMap<MapData, Key, V>,
    shortcuts: Array<MapData, Shortcut<V>>,
    /// What the map holds, by the place of its shortcut.
    entries: HashMap<u32, BTreeMap<Key, V>>,
}

impl<V: Pod> Table<V> {
    pub fn new(
        map: maps::HashMap<MapData, Key, V>,
        shortcuts: Array<MapData, Shortcut<V>>,
    ) -> Self {
        // It has no padding, on which its `Pod` rests.
        const { assert!(size_of::<Shortcut<V>>() == size_of::<(u32, Key)>() + size_of::<V>()) };
        Self {
            map,
            shortcuts,
            entries: HashMap::new(),
        }
    }

    pub fn insert(&mut self, key: Key, value: V) -> Result<(), XdpError> {
        (self.map.insert(key, value, 0)).map_err(|error| XdpError::system(ADDING, &error))?;
        let place = abi::shortcut_place(key);
        self.entries.entry(place).or_default().insert(key, value);
        self.update_shortcut(place)
    }

    /// Removing what is not there succeeds, so that a clean-up may run twice.
    pub fn remove(&mut self, key: Key) -> Result<(), XdpError> {
        if let Err(error) = self.map.remove(&key)
            && os_error(&error).raw_os_error() != Some(libc::ENOENT)
        {
            return Err(XdpError::system(
                "remove from a map of the XDP program",
                &error,
            ));
        }
        let place = abi::shortcut_place(key);
        self.entries.entry(place).or_default().remove(&key);
        self.update_shortcut(place)
    }

    /// The kernel copies an entry in no particular order, so each step changes either the state or
    /// the rest, and the rest only while the program does not read it.
    fn update_shortcut(&mut self, place: u32) -> Result<(), XdpError> {
        let failed = |error| XdpError::system("update a map of the XDP program", &error);
        let mut shortcut = self.shortcuts.get(&place, 0).map_err(failed)?;
        let generation = (shortcut.state & !abi::STATE).wrapping_add(abi::STATE + 1);
        let mut write = |shortcut| self.shortcuts.set(place, shortcut, 0).map_err(failed);
        shortcut.state |= abi::ASK_THE_MAP;
        write(shortcut)?;
        let mut entries = self.entries[&place].iter();
        let state = match (entries.next(), entries.next()) {
            (None, _) => abi::EMPTY,
            // Elsewhere the program's loads may pass each other, and it has no barrier.
            (Some((&key, &value)), None) if cfg!(target_arch = "x86_64") => {
                (shortcut.key, shortcut.value) = (key, value);
                shortcut.state = generation | abi::ASK_THE_MAP;
                write(shortcut)?;
                abi::HOLDS_ONE
            }
            _ => return Ok(()),
        };
        shortcut.state = generation | state;
        write(shortcut)
    }
}
