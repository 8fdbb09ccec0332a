//! Follows a tunnel's device out of this network namespace, and back.
//!
//! As with kernel WireGuard, the UDP sockets stay here. The TUN queues work wherever the device is.
//! The XDP program and the lanes know only this namespace's routes and rules, so they leave a moved
//! tunnel's packets to Linux.

use std::sync::Arc;

use tightwire_dataplane::Update;
use tightwire_host::provision::{self, Location};

use super::{Shared, Tunnel};
use crate::daemon::control::interface::{NO_INDEX, Presence};
use crate::daemon::saved::moved_device;

impl Tunnel {
    /// Asks Linux where the device is. No event tells what happens to it in another namespace, and
    /// a hook may have moved it a moment ago, so whatever depends on the answer calls this first.
    pub fn follow_device(&mut self, shared: &mut Shared) {
        let before = self.interface.presence;
        if matches!(before, Presence::Deleted { .. }) {
            return;
        }
        let (tun, name) = (self.sockets.tun(), self.device.name());
        let location = match provision::locate(tun, self.interface.moved_device()) {
            Ok(location) => location,
            Err(error) => return tracing::warn!(target: "recurring", "{name}: {}", error.to_line()),
        };
        let (presence, link) = match location {
            Some(Location::Here(link)) => (Presence::Here, Some(link)),
            Some(Location::Moved(device, link)) => (Presence::Moved(Some(device)), Some(link)),
            Some(Location::Deleted) => (Presence::Deleted { is_reported: false }, None),
            None if self.interface.is_moved() => (Presence::Moved(None), None),
            None => return,
        };
        self.interface.presence = presence;
        match presence {
            _ if presence == before => {}
            Presence::Moved(Some(device)) => moved_device::note(name, device),
            Presence::Moved(None) => {}
            Presence::Here | Presence::Deleted { .. } => moved_device::forget(name),
        }
        let Some(link) = link else { return };
        self.set_mtu(link.mtu, shared);
        let index = match presence {
            Presence::Here => link.index,
            _ => NO_INDEX,
        };
        if index != self.interface.index {
            self.set_index(index, shared);
        }
    }

    pub fn set_mtu(&mut self, mtu: u32, shared: &Shared) {
        if let Ok(mtu) = mtu.try_into()
            && std::mem::replace(&mut self.interface.mtu, mtu) != mtu
        {
            shared.lanes.send(Update::Mtu(self.id(), mtu));
        }
    }

    /// A device that returns may have a new index.
    fn set_index(&mut self, index: u32, shared: &mut Shared) {
        shared.router.move_tunnel(self.device.identity(), index);
        self.interface.index = index;
        self.device.set_ifindex(index);
        self.update_fast_path(shared);
        let (name, file) = (self.device.name(), Arc::clone(&self.device.file().settings));
        if index != NO_INDEX {
            tracing::info!("{name} is back in this network namespace");
        } else {
            tracing::info!(
                "{name} was moved to another network namespace, and takes the kernel path"
            );
            (self.guard_warning().iter()).for_each(|it| tracing::warn!("{name}: {it}"));
        }
        (self.interface)
            .change(&self.device, self.sockets.tun(), &file, None, false)
            .unwrap_or_else(|error| tracing::warn!("{}", error.to_line()));
    }

    /// The guards of a moved full tunnel cut this namespace off, which may not be what was meant.
    pub fn guard_warning(&self) -> Option<String> {
        let file = &self.device.file().settings;
        let is_full = || file.routes().any(|(_, net)| file.table.is_full_tunnel(net));
        (self.interface.is_moved() && file.leak_guard && is_full()).then(|| {
            "its device is in another namespace, so its leak guard drops this one's default route; \
             if only that namespace is to use the tunnel, set `table` to off and reload"
                .into()
        })
    }
}
