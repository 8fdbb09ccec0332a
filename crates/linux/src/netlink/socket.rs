//! Requests, dumps and events on a route netlink socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage,
    NetlinkPayload,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

/// The kernel fills at most 32 KiB per read.
const READ_BUFFER: usize = 64 * 1024;
/// A table that changes during this many dumps in a row is taken as it came: the change that
/// disturbed it also sends an event.
const DUMP_ATTEMPTS: usize = 4;

/// A route netlink socket in the namespace of the thread that opened it.
pub struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

/// What one request brought.
#[derive(Default)]
struct Reply {
    messages: Vec<RouteNetlinkMessage>,
    interrupted: bool,
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self {
            socket,
            sequence: 0,
            buffer: Vec::with_capacity(READ_BUFFER),
        })
    }

    /// Sends `message` with the given `NLM_F_*` flags, and returns the answers, if any.
    pub fn request(
        &mut self,
        message: RouteNetlinkMessage,
        flags: u16,
    ) -> io::Result<Vec<RouteNetlinkMessage>> {
        Ok(self.exchange(message, flags | NLM_F_ACK)?.messages)
    }

    /// Lists a whole table.
    pub fn dump(&mut self, message: RouteNetlinkMessage) -> io::Result<Vec<RouteNetlinkMessage>> {
        let mut reply = Reply::default();
        for _ in 0..DUMP_ATTEMPTS {
            reply = self.exchange(message.clone(), NLM_F_DUMP)?;
            if !reply.interrupted {
                break;
            }
        }
        Ok(reply.messages)
    }

    /// Joins `RTNLGRP_*` groups. Such a socket serves `events` alone.
    pub(crate) fn subscribe(&self, groups: &[u32]) -> io::Result<()> {
        groups
            .iter()
            .try_for_each(|&group| self.socket.add_membership(group))
    }

    /// The events of one read, without waiting. `ENOBUFS` means that some were lost.
    pub(crate) fn events(&mut self) -> io::Result<Vec<RouteNetlinkMessage>> {
        let messages = self.read(libc::MSG_DONTWAIT)?.into_iter();
        Ok(messages
            .filter_map(|message| match message.payload {
                NetlinkPayload::InnerMessage(inner) => Some(inner),
                _ => None,
            })
            .collect())
    }

    fn exchange(&mut self, message: RouteNetlinkMessage, flags: u16) -> io::Result<Reply> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut request = NetlinkMessage::from(message);
        request.header.flags = flags | NLM_F_REQUEST;
        request.header.sequence_number = self.sequence;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;

        let mut reply = Reply::default();
        loop {
            for message in self.read(0)? {
                if message.header.sequence_number != self.sequence {
                    continue;
                }
                reply.interrupted |= message.header.flags & NLM_F_DUMP_INTR != 0;
                match message.payload {
                    NetlinkPayload::InnerMessage(inner) => reply.messages.push(inner),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(reply),
                    _ => {}
                }
            }
        }
    }

    fn read(&mut self, flags: i32) -> io::Result<Vec<NetlinkMessage<RouteNetlinkMessage>>> {
        self.buffer.clear();
        while let Err(error) = self.socket.recv(&mut self.buffer, flags) {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        let mut messages = Vec::new();
        let mut rest = self.buffer.as_slice();
        while let Ok(header) = NetlinkBuffer::new_checked(rest) {
            let length = header.length() as usize;
            match NetlinkMessage::deserialize(&rest[..length]) {
                Ok(message) => messages.push(message),
                Err(error) => tracing::warn!("cannot read a netlink message: {error}"),
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(messages)
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
