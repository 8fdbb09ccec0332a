//! Receives the notifications of netlink multicast groups.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{NetlinkBuffer, NetlinkDeserializable};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::protocols::NETLINK_ROUTE;
use tightwire_sys::{Context, Error, sockopt};

use super::connection::{Connection, decode};

/// Holds about 70,000 events, which a busy BGP router sends while we dump its routes.
const ROUTING_BUFFER: i32 = 32 << 20;
/// The most notifications that one call to [`Events::take`] reads.
const MAX_PER_TAKE: usize = 4096;
const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;

/// A notification of route netlink.
pub(crate) enum Event {
    /// A message, with its `NLM_F_*` flags.
    Message(RouteNetlinkMessage, u16),
    /// The nexthop object with this id has been added, changed or deleted.
    NextHop(u32),
    Unreadable,
}

pub(crate) struct Events(Connection);

impl Events {
    pub(crate) fn subscribe(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let connection = Connection::open(protocol)?;
        for &group in groups {
            connection.socket.add_membership(group)?;
        }
        Ok(Self(connection))
    }

    /// Joins `RTNLGRP_*` groups, with a buffer that is large enough to read every event.
    pub(crate) fn of_routing(groups: &[u32]) -> Result<Self, Error> {
        let action = "follow routing changes";
        let events = Self::subscribe(NETLINK_ROUTE, groups).to(action)?;
        sockopt::set_buffers(&events.0.socket, ROUTING_BUFFER).to(action)?;
        Ok(events)
    }

    /// Reads the next routing event without waiting. `ENOBUFS` means that some events were lost.
    pub(crate) fn read(&mut self) -> io::Result<Event> {
        let bytes = self.0.receive(libc::MSG_DONTWAIT)?;
        Ok(match (next_hop_id(bytes), decode(bytes)) {
            (Some(id), _) => Event::NextHop(id),
            (_, Ok(Some(message))) => Event::Message(message, NetlinkBuffer::new(bytes).flags()),
            _ => Event::Unreadable,
        })
    }

    /// Reads the next event of any protocol without waiting. `None` is one that cannot be decoded.
    pub(crate) fn read_as<M: NetlinkDeserializable>(&mut self) -> io::Result<Option<M>> {
        Ok(decode(self.0.receive(libc::MSG_DONTWAIT)?).ok().flatten())
    }

    /// Drops the waiting events unread, and returns whether there were any. A lost event counts.
    pub(crate) fn take(&self) -> bool {
        let has_one = |_: &usize| {
            let received = self.0.socket.recv(&mut &mut [0; 1][..], libc::MSG_DONTWAIT);
            !received.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        (0..MAX_PER_TAKE).take_while(has_one).count() > 0
    }

    /// Empties the queue before a dump that makes up for lost events. The waiting events are older
    /// than the lost ones, and until they are gone the kernel silently drops new events.
    pub(crate) fn discard(&mut self) {
        let is_lost = |error: io::Error| error.raw_os_error() == Some(libc::ENOBUFS);
        while self.0.receive(libc::MSG_DONTWAIT).err().is_none_or(is_lost) {}
    }
}

/// netlink-packet-route cannot decode nexthop messages. Their first attribute is `NHA_ID`.
fn next_hop_id(event: &[u8]) -> Option<u32> {
    /// The id follows `struct nhmsg` and the attribute's own header.
    const ID: usize = 8 + 4;
    let event = NetlinkBuffer::new_checked(event).ok()?;
    let id = event.payload().get(ID..)?.first_chunk()?;
    matches!(event.message_type(), RTM_NEWNEXTHOP | RTM_DELNEXTHOP).then(|| u32::from_ne_bytes(*id))
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.socket.as_fd()
    }
}
