//! Reads a device's own count of the frames that it has dropped on transmit.

use std::cell::Cell;

use tightwire_host::netlink::Link;

/// Linux does not report every drop to the sender: a driver may free a frame as if it had been
/// sent, and the segments of a GSO packet are dropped one by one. The device counts all of them.
pub struct LinkDrops {
    name: String,
    before: u64,
    /// The last count that was read, which is kept when the device goes.
    latest: Cell<u64>,
}

impl LinkDrops {
    pub(crate) fn from_now(name: &str) -> Self {
        let before = read(name);
        Self {
            name: name.into(),
            before,
            latest: Cell::new(before),
        }
    }

    pub fn count(&self) -> u64 {
        let latest = read(&self.name).max(self.latest.get());
        self.latest.set(latest);
        latest - self.before
    }
}

fn read(name: &str) -> u64 {
    Link::named(name).map_or(0, |link| link.tx_dropped)
}
