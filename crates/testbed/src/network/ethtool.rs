//! Changes a link's offloads, channels and rings from within its namespace.

use std::io;

use anyhow::{Context, Result};
use tightwire_host::ethtool;

use super::Link;

impl Link {
    /// Turns features on or off, by the kernel's names for them.
    pub fn set_features(&self, features: &[(&str, bool)]) -> Result<()> {
        self.ethtool(|name| ethtool::set_features(name, features))
    }

    /// The number of combined channels.
    pub fn channels(&self) -> Result<u32> {
        let channels = self.ethtool(ethtool::channels)?;
        Ok(channels.combined)
    }

    pub fn set_channels(&self, combined: u32) -> Result<()> {
        self.ethtool(|name| ethtool::set_channels(name, combined))
    }

    /// Sets the size of each receive ring, up to the NIC's maximum.
    pub fn set_receive_ring(&self, descriptors: u32) -> Result<()> {
        self.ethtool(|name| ethtool::set_receive_ring(name, descriptors))
    }

    fn ethtool<T: Send>(&self, call: impl FnOnce(&str) -> io::Result<T> + Send) -> Result<T> {
        let refusal = || format!("{} refuses an ethtool request", self.name);
        (self.namespace).enter(|| call(&self.name).with_context(refusal))
    }
}
