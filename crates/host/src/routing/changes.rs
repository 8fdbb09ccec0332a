//! Tells at once which addresses a change of links or routing may concern, without reading a table.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_route::RouteNetlinkMessage::{DelRoute, NewRoute};
use tightwire_packet::PrefixTable;
use tightwire_sys::Error;

use crate::netlink::{Event, Events, Route};

const RTNLGRP_NEXTHOP: u32 = 32;
/// A new or deleted address also changes routes. Netconf has `forwarding` and `rp_filter`.
const GROUPS: [u32; 8] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_NETCONF,
    RTNLGRP_NEXTHOP,
];
/// More changed routes than this count as a change of all.
const MAX_ROUTES: usize = 4096;

pub enum Concerned {
    Nothing,
    Within(PrefixTable<()>),
    Everything,
}

pub struct RoutingChanges(Events);

impl RoutingChanges {
    pub fn subscribe() -> Result<Self, Error> {
        Events::of_routing(&GROUPS).map(Self)
    }

    /// What has changed since the last call.
    pub fn take(&mut self) -> Concerned {
        let mut prefixes = Vec::new();
        while prefixes.len() < MAX_ROUTES {
            match self.0.read() {
                Ok(Event::Message(NewRoute(route) | DelRoute(route), _)) => {
                    match Route::read(route).filter(|it| it.destination.prefix_len() > 0) {
                        Some(route) => prefixes.push((route.destination, ())),
                        None => break,
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return match prefixes.is_empty() {
                        true => Concerned::Nothing,
                        false => Concerned::Within(prefixes.into_iter().collect()),
                    };
                }
                _ => break,
            }
        }
        self.0.take();
        Concerned::Everything
    }
}

impl AsFd for RoutingChanges {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
