//! Questions to the kernel over any netlink protocol.
//!
//! Unlike [`Netlink`](super::Netlink), this fails on an answer that it cannot read, and
//! can leave a dump after its first entry.

use std::io;
use std::ops::ControlFlow::{self, Break, Continue};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkDeserializable,
    NetlinkMessage, NetlinkPayload, NetlinkSerializable, parse_i32,
};
use netlink_sys::Socket;

use super::wire::{READ_BUFFER, connect, serialize};

pub(crate) struct Channel {
    protocol: isize,
    /// Only one that has no answers left in it is kept.
    socket: Option<Socket>,
    buffer: Vec<u8>,
}

impl Channel {
    pub(crate) fn new(protocol: isize) -> Self {
        Self {
            protocol,
            socket: None,
            buffer: Vec::with_capacity(READ_BUFFER),
        }
    }

    /// Asks for one object, and gives what `read` makes of it.
    pub(crate) fn get<M, T>(&mut self, request: M, read: impl Fn(M) -> Option<T>) -> io::Result<T>
    where
        M: NetlinkSerializable + NetlinkDeserializable,
    {
        let answer = self.collect(request, NLM_F_ACK, read)?.pop();
        answer.ok_or_else(|| io::Error::other("the kernel's answer is incomplete"))
    }

    /// Lists a table, and keeps what `read` makes of each entry.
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

    /// Whether a table has an entry. The cost does not depend on how many it has.
    pub(crate) fn has_any(&mut self, request: impl NetlinkSerializable) -> io::Result<bool> {
        Ok(self.find(request, |_| Some(()))?.is_some())
    }

    /// Lists a table up to the first entry of which `read` makes something. `read` gets each
    /// message without its netlink header.
    pub(crate) fn find<T>(
        &mut self,
        request: impl NetlinkSerializable,
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Option<T>> {
        let flow = self.exchange(request, NLM_F_DUMP, |bytes| {
            Ok(read(NetlinkBuffer::new(bytes).payload()).map_or(Continue(()), Break))
        })?;
        Ok(flow.break_value())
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
        let _always_complete: ControlFlow<()> = self.exchange(request, flags, |bytes| {
            let message = NetlinkMessage::deserialize(bytes).map_err(io::Error::other)?;
            if let NetlinkPayload::InnerMessage(answer) = message.payload {
                records.extend(read(answer));
            }
            Ok(Continue(()))
        })?;
        Ok(records)
    }

    fn exchange<T>(
        &mut self,
        request: impl NetlinkSerializable,
        flags: u16,
        mut answer: impl FnMut(&[u8]) -> io::Result<ControlFlow<T>>,
    ) -> io::Result<ControlFlow<T>> {
        let socket = self
            .socket
            .take()
            .map_or_else(|| connect(self.protocol), Ok)?;
        socket.send(&serialize(request, flags, 0), 0)?;
        loop {
            self.buffer.clear();
            match socket.recv(&mut self.buffer, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                received => received?,
            };
            let mut rest = self.buffer.as_slice();
            while !rest.is_empty() {
                let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                if matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    self.socket = Some(socket);
                    return outcome(message.payload()).map(Continue);
                }
                let length = message.length() as usize;
                if let Break(found) = answer(&rest[..length])? {
                    return Ok(Break(found));
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

/// Both messages that end an exchange begin with a negated error number.
fn outcome(payload: &[u8]) -> io::Result<()> {
    match parse_i32(payload.get(..4).unwrap_or_default()).map_err(io::Error::other)? {
        0.. => Ok(()),
        negated => Err(io::Error::from_raw_os_error(-negated)),
    }
}
