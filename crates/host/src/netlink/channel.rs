//! Typed requests over any netlink protocol, on a socket that is opened on demand.
//!
//! Unlike [`Netlink`](super::Netlink), a channel fails on a reply that it cannot decode, and can
//! abandon a dump.

use std::io;
use std::ops::ControlFlow::{self, Break, Continue};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NetlinkBuffer, NetlinkDeserializable, NetlinkSerializable,
};

use super::connection::{Connection, decode};

pub(crate) struct Channel {
    protocol: isize,
    /// Kept only if no unread reply is left in it.
    connection: Option<Connection>,
}

impl Channel {
    pub(crate) fn new(protocol: isize) -> Self {
        Self {
            protocol,
            connection: None,
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.connection.is_some()
    }

    /// Requests one object, and converts it with `read`.
    pub(crate) fn get<M, T>(&mut self, request: M, read: impl Fn(M) -> Option<T>) -> io::Result<T>
    where
        M: NetlinkSerializable + NetlinkDeserializable,
    {
        let reply = self.collect(request, NLM_F_ACK, read)?.pop();
        reply.ok_or_else(|| io::Error::other("the kernel's reply is incomplete"))
    }

    /// Sends a request whose only reply is the acknowledgement.
    pub(crate) fn change(&mut self, request: impl NetlinkSerializable) -> io::Result<()> {
        let _never_breaks: ControlFlow<()> =
            self.exchange(request, NLM_F_ACK, |_| Ok(Continue(())))?;
        Ok(())
    }

    /// Dumps a table, and converts each entry with `read`.
    pub(crate) fn dump<M, T>(
        &mut self,
        request: M,
        read: impl Fn(M) -> Option<T>,
    ) -> io::Result<Vec<T>>
    where
        M: NetlinkSerializable + NetlinkDeserializable,
    {
        self.collect(request, NLM_F_DUMP, read)
    }

    /// Dumps a table only up to the first entry for which `read` returns a value. `read` gets each
    /// message without its netlink header.
    pub(crate) fn find<T>(
        &mut self,
        request: impl NetlinkSerializable,
        mut read: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<Option<T>> {
        self.visit(request, NLM_F_DUMP, |entry| {
            read(entry).map_or(Continue(()), Break)
        })
    }

    /// Passes each message of the reply to `read`, without its netlink header, until that breaks.
    pub(crate) fn visit<T>(
        &mut self,
        request: impl NetlinkSerializable,
        flags: u16,
        mut read: impl FnMut(&[u8]) -> ControlFlow<T>,
    ) -> io::Result<Option<T>> {
        let read = |bytes: &[u8]| Ok(read(NetlinkBuffer::new(bytes).payload()));
        Ok(self.exchange(request, flags, read)?.break_value())
    }

    /// Dumps a table, and passes each message to `read`, without its netlink header.
    pub(crate) fn for_each(
        &mut self,
        request: impl NetlinkSerializable,
        mut read: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let never_found = |entry: &[u8]| {
            read(entry);
            None::<()>
        };
        self.find(request, never_found).map(drop)
    }

    fn collect<M, T>(
        &mut self,
        request: M,
        flags: u16,
        read: impl Fn(M) -> Option<T>,
    ) -> io::Result<Vec<T>>
    where
        M: NetlinkSerializable + NetlinkDeserializable,
    {
        let mut records = Vec::new();
        let _never_breaks: ControlFlow<()> = self.exchange(request, flags, |bytes| {
            records.extend(decode(bytes)?.and_then(&read));
            Ok(Continue(()))
        })?;
        Ok(records)
    }

    fn exchange<T>(
        &mut self,
        request: impl NetlinkSerializable,
        flags: u16,
        on_reply: impl FnMut(&[u8]) -> io::Result<ControlFlow<T>>,
    ) -> io::Result<ControlFlow<T>> {
        let open = || Connection::open(self.protocol);
        let mut connection = self.connection.take().map_or_else(open, Ok)?;
        let outcome = connection.exchange(request, flags, on_reply);
        self.connection = connection.is_idle.then_some(connection);
        outcome
    }
}
