//! The network devices' names, and other programs' XDP on the devices that are not NICs.

use std::collections::BTreeMap;
use std::io;

use netlink_sys::protocols::NETLINK_ROUTE;

use super::events::Events;
use super::{FilterHook, Place};
use crate::netlink::{Link, LinkKind, Netlink};

/// By interface index.
pub(super) type Names = BTreeMap<u32, String>;

pub(super) struct Devices {
    netlink: Netlink,
    events: Events,
    pub(super) names: Names,
    /// Tunnels, VLANs and bonds. A NIC has room for one XDP program, so there ours is the only one.
    virtual_devices: Vec<String>,
    is_stale: bool,
}

impl Devices {
    pub(super) fn new(netlink: Netlink) -> io::Result<Self> {
        Ok(Self {
            netlink,
            events: Events::subscribe(NETLINK_ROUTE, &[libc::RTNLGRP_LINK])?,
            names: Names::new(),
            virtual_devices: Vec::new(),
            is_stale: true,
        })
    }

    /// Lists the devices again if any has changed.
    pub(super) fn refresh(&mut self) -> io::Result<()> {
        self.is_stale |= self.events.take();
        if self.is_stale {
            let links = self.netlink.links()?;
            let is_virtual = |link: &&Link| {
                link.mac.is_none() || matches!(link.kind, LinkKind::Vlan(_) | LinkKind::Bond { .. })
            };
            let virtual_devices = links.iter().filter(is_virtual);
            self.virtual_devices = virtual_devices.map(|link| link.name.clone()).collect();
            self.names = links.into_iter().map(|it| (it.index, it.name)).collect();
            self.is_stale = false;
        }
        Ok(())
    }

    /// Linux announces no program that is attached through a BPF link, so each device is asked.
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
