//! The network devices' names, and the events that tell when to list them again.

use std::collections::BTreeMap;
use std::io;

use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

use crate::netlink::{Netlink, wire};

/// Events that one look takes from the queue. The rest wait for the next.
const EVENTS_PER_LOOK: usize = 4096;

/// By interface index.
pub(super) type Names = BTreeMap<u32, String>;

pub(super) struct Devices {
    netlink: Netlink,
    events: Events,
    /// `None` while they are out of date.
    names: Option<Names>,
}

impl Devices {
    pub(super) fn new(netlink: Netlink) -> io::Result<Self> {
        Ok(Self {
            netlink,
            events: Events::subscribe(&[libc::RTNLGRP_LINK])?,
            names: None,
        })
    }

    pub(super) fn names(&mut self) -> io::Result<&Names> {
        let has_changed = self.events.take();
        let names = match self.names.take() {
            Some(names) if !has_changed => names,
            _ => {
                let links = self.netlink.links()?.into_iter();
                links.map(|link| (link.index, link.name)).collect()
            }
        };
        Ok(self.names.insert(names))
    }
}

/// Route netlink events, of which only the arrival matters.
pub(super) struct Events(Socket);

impl Events {
    pub(super) fn subscribe(groups: &[u32]) -> io::Result<Self> {
        let socket = wire::connect(NETLINK_ROUTE)?;
        for &group in groups {
            socket.add_membership(group)?;
        }
        Ok(Self(socket))
    }

    /// Whether any came since the last call. The error for lost events counts as one.
    pub(super) fn take(&self) -> bool {
        let has_one = |_: &usize| {
            let received = self.0.recv(&mut &mut [0; 1][..], libc::MSG_DONTWAIT);
            !received.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        (0..EVENTS_PER_LOOK).take_while(has_one).count() > 0
    }
}
