//! The XDP program's map of the source MACs that the bridges know.
//!
//! A bridge forgets a host whose frames it does not see, so the program passes it one now and then.
//! `NTF_USE` would refresh the entry too, but it marks the entry as added by a user, and brings
//! back one that has just moved or been deleted.

use std::collections::BTreeMap;
use std::time::Duration;

use aya::maps::{HashMap, MapData};
use tightwire_packet::ethernet::Mac;
use tightwire_protocol::Instant;
use tightwire_xdp_abi::{BridgePort, FdbRefresh, Key};

use super::XdpError;
use super::generation::Generation;
use super::table::UPDATING;

/// The frames that Linux gets from a busy host within one ageing time. So the bridge remembers a
/// host that falls silent for at least three quarters of that time.
const REFRESHES_PER_AGEING_TIME: u32 = 4;
/// Stands in for an ageing time of zero, under which a bridge has only static entries.
const DEFAULT_AGEING_TIME: Duration = Duration::from_secs(300);

pub type KnownSources = BTreeMap<(BridgePort, Mac), KnownSource>;

#[derive(Clone, Copy)]
pub struct KnownSource {
    /// The bridge has seen a frame from the MAC at this time, and perhaps later.
    pub seen: Instant,
    pub ageing_time: Duration,
}

pub(super) struct FdbMap {
    map: HashMap<MapData, Key, FdbRefresh>,
    /// The map's keys, each with the ageing time that its value was made for.
    entries: BTreeMap<(BridgePort, Mac), Duration>,
    generation: Generation,
}

impl FdbMap {
    pub fn new(map: HashMap<MapData, Key, FdbRefresh>, generation: &Generation) -> Self {
        Self {
            map,
            entries: BTreeMap::new(),
            generation: generation.clone(),
        }
    }

    pub fn set(&mut self, wanted: &KnownSources) -> Result<(), XdpError> {
        let failed = |error| XdpError::system(UPDATING, &error);
        // Removals come first, to make room. Only they can end a cached verdict.
        let gone = self.entries.keys().filter(|it| !wanted.contains_key(it));
        let gone = Vec::from_iter(gone.copied());
        for &source in &gone {
            self.map.remove(&key(source)).map_err(failed)?;
            self.entries.remove(&source);
        }
        if !gone.is_empty() {
            (self.generation.raise()).map_err(|error| XdpError::system(UPDATING, &error))?;
        }
        for (&source, &KnownSource { seen, ageing_time }) in wanted {
            if self.entries.get(&source) == Some(&ageing_time) {
                continue;
            }
            let interval = match ageing_time {
                Duration::ZERO => DEFAULT_AGEING_TIME,
                time => time,
            } / REFRESHES_PER_AGEING_TIME;
            let refresh = FdbRefresh {
                due: (seen + interval).as_nanos(),
                interval: interval.as_nanos() as u64,
            };
            self.map.insert(key(source), refresh, 0).map_err(failed)?;
            self.entries.insert(source, ageing_time);
        }
        Ok(())
    }
}

fn key((port, [a, b, c, d, e, f]): (BridgePort, Mac)) -> Key {
    port.fdb_key(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
}
