//! Reads and deletes devices of other network namespaces.
//!
//! These requests name the namespace by its id in ours, as `ip netns list-id` shows it. So they need
//! neither `setns` nor `CAP_SYS_ADMIN`, and an id does not keep its namespace alive.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use netlink_packet_route::RouteNetlinkMessage::{DelLink, GetLink, GetNsId, NewLink, NewNsId};
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};

use super::foreign::namespace_id;
use super::{Link, Netlink};

/// As the id of a new mapping, it lets Linux choose.
const NETNSA_NSID_NOT_ASSIGNED: i32 = -1;

fn message(id: i32, index: u32) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.attributes.push(LinkAttribute::IfNetnsId(id));
    message
}

impl Netlink {
    /// The id of the namespace that the descriptor refers to. It gets one if it has none.
    pub(crate) fn id_of(&mut self, namespace: impl AsFd) -> io::Result<i32> {
        let mut request = NsidMessage::default();
        let descriptor = namespace.as_fd().as_raw_fd().cast_unsigned();
        request.attributes.push(NsidAttribute::Fd(descriptor));
        let mut assignment = request.clone();
        (assignment.attributes).push(NsidAttribute::Id(NETNSA_NSID_NOT_ASSIGNED));
        match self.change(NewNsId(assignment), 0) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let id = self.request(GetNsId(request), 0)?.and_then(namespace_id);
        id.ok_or(io::ErrorKind::NotFound.into())
    }

    /// Here and below, `InvalidInput` means that the namespace is gone.
    pub(crate) fn links_in(&mut self, id: i32) -> io::Result<Vec<Link>> {
        self.dump(GetLink(message(id, 0)), |reply| match reply {
            NewLink(link) => Some(link.into()),
            _ => None,
        })
    }

    pub(crate) fn link_in(&mut self, id: i32, index: u32) -> io::Result<Option<Link>> {
        self.link(message(id, index))
    }

    pub(crate) fn link_named_in(&mut self, id: i32, name: &str) -> io::Result<Option<Link>> {
        let mut request = message(id, 0);
        request.attributes.push(LinkAttribute::IfName(name.into()));
        self.link(request)
    }

    pub(crate) fn delete_link_in(&mut self, id: i32, index: u32) -> io::Result<()> {
        self.delete(DelLink(message(id, index)))
    }
}
