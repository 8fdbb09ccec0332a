//! Finds the rules on devices and bridges, which [`RuleReader`](super::RuleReader) does not read.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use super::devices::{Devices, LinkEvents};
use super::ebtables::Ebtables;
use super::nftables::Nftables;
use super::scan::Cached;
use super::tc::Tc;
use super::{FilterHook, Place};
use crate::netlink::Netlink;

/// Covers nftables' `netdev` and `bridge` chains, ebtables and tc filters. Shapers and BPF programs
/// are left out, since Linux tells them how many segments a GSO packet has.
pub struct DeviceRules {
    devices: Devices,
    nftables: Cached<Nftables>,
    tc: Cached<Tc>,
    ebtables: Ebtables,
    events: LinkEvents,
}

impl DeviceRules {
    pub fn open() -> io::Result<Self> {
        let events = LinkEvents::subscribe()?;
        Ok(Self {
            devices: Devices::new(Netlink::open().map_err(io::Error::other)?, events.clone()),
            nftables: Cached::new(Nftables::new()),
            tc: Cached::new(Tc::without_shapers_and_bpf(events.clone())),
            ebtables: Ebtables::default(),
            events,
        })
    }

    /// Returns whether a device or its tc filters have changed since the last call.
    pub fn take_event(&mut self) -> bool {
        self.events.take()
    }

    /// Makes the next search read nftables again, since one during a commit may miss its chains.
    pub fn forget_nftables(&mut self) {
        self.nftables.forget();
    }

    /// Returns one of the hooks that have such rules.
    pub fn find(&mut self) -> io::Result<Option<FilterHook>> {
        self.devices.refresh()?;
        let names = &self.devices.names;
        let mut found = [self.nftables.scan(names)?, self.tc.scan(names)?].concat();
        if self.devices.has_bridge {
            found.extend(self.ebtables.scan()?);
        }
        Ok(found.into_iter().find(|it| it.place != Place::Everywhere))
    }
}

/// Becomes readable when a device or its tc filters have changed.
impl AsFd for DeviceRules {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
