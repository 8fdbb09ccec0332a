//! Tracks the network devices, and finds other programs' XDP on virtual devices.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use netlink_sys::protocols::NETLINK_ROUTE;

use super::{FilterHook, Place};
use crate::netlink::{Events, Link, LinkKind, Netlink};

/// The name of each interface index.
pub(super) type DeviceNames = BTreeMap<u32, String>;

/// One socket for link and tc events. Each clone learns of every event.
#[derive(Clone)]
pub(super) struct LinkEvents {
    socket: Arc<Events>,
    /// Rises whenever a clone reads events from the socket.
    generation: Arc<AtomicU64>,
    seen: u64,
}

impl LinkEvents {
    pub(super) fn subscribe() -> io::Result<Self> {
        // A device that goes up or down, or changes its queues, swaps qdiscs without a tc event.
        let groups = [libc::RTNLGRP_TC, libc::RTNLGRP_LINK];
        Ok(Self {
            socket: Arc::new(Events::subscribe(NETLINK_ROUTE, &groups)?),
            generation: Arc::default(),
            seen: 0,
        })
    }

    /// Returns whether any event has arrived since this clone's last call.
    pub(super) fn take(&mut self) -> bool {
        let new = u64::from(self.socket.take());
        let generation = self.generation.fetch_add(new, Relaxed) + new;
        std::mem::replace(&mut self.seen, generation) != generation
    }
}

impl AsFd for LinkEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub(super) struct Devices {
    netlink: Netlink,
    events: LinkEvents,
    pub(super) names: DeviceNames,
    pub(super) has_bridge: bool,
    /// Tunnels, VLANs, bonds and bridges. A NIC needs no check, since it holds only one XDP program: ours.
    virtual_devices: Vec<String>,
    is_stale: bool,
}

impl Devices {
    pub(super) fn new(netlink: Netlink, events: LinkEvents) -> Self {
        Self {
            netlink,
            events,
            names: DeviceNames::new(),
            has_bridge: false,
            virtual_devices: Vec::new(),
            is_stale: true,
        }
    }

    /// Lists the devices again if any has changed.
    pub(super) fn refresh(&mut self) -> io::Result<()> {
        self.is_stale |= self.events.take();
        if self.is_stale {
            let links = self.netlink.links()?;
            let is_virtual = |link: &&Link| {
                link.mac.is_none()
                    || matches!(
                        link.kind,
                        LinkKind::Vlan(_) | LinkKind::Bond { .. } | LinkKind::Bridge
                    )
            };
            let virtual_devices = links.iter().filter(is_virtual);
            self.virtual_devices = virtual_devices.map(|link| link.name.clone()).collect();
            self.has_bridge = links.iter().any(|it| it.kind == LinkKind::Bridge);
            self.names = links.into_iter().map(|it| (it.index, it.name)).collect();
            self.is_stale = false;
        }
        Ok(())
    }

    /// Queries each device, because Linux sends no event for a program attached through a BPF link.
    pub(super) fn xdp_programs(&mut self) -> io::Result<Vec<FilterHook>> {
        let mut found = Vec::new();
        for name in &self.virtual_devices {
            if let Some(link) = self.netlink.link_named(name)?
                && link.has_xdp_program
            {
                let what = format_args!("an XDP program on {name}");
                found.push(FilterHook::new(Place::Ingress(link.index), what));
            }
        }
        Ok(found)
    }
}
