//! Requests, dumps and events on a route netlink socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NetlinkBuffer, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use tightwire_sys::{Context, Error, sockopt};

use super::wire::{READ_BUFFER, connect, serialize};

/// A table that changes during this many dumps in a row is taken as it came: the change that
/// disturbed it also sends an event.
const DUMP_ATTEMPTS: usize = 4;

/// Holds some 70,000 events: those of a busy BGP router while we dump its routes.
const EVENT_BUFFER: i32 = 32 << 20;

/// What the kernel announces.
pub(crate) enum Event {
    /// With its `NLM_F_*` flags.
    Message(RouteNetlinkMessage, u16),
    /// The nexthop object with this id has come, changed or gone.
    NextHop(u32),
    Unreadable,
}

/// A route netlink socket in the namespace of the thread that opened it.
pub struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Netlink {
    pub fn open() -> Result<Self, Error> {
        Ok(Self {
            socket: connect(NETLINK_ROUTE).to("open a netlink socket")?,
            sequence: 0,
            buffer: Vec::with_capacity(READ_BUFFER),
        })
    }

    /// Sends `message` with the given `NLM_F_*` flags, and returns the answer, if any.
    pub fn request(
        &mut self,
        message: RouteNetlinkMessage,
        flags: u16,
    ) -> io::Result<Option<RouteNetlinkMessage>> {
        tightwire_sandbox::threads::watchdog::note_progress();
        let mut answer = None;
        self.exchange(message, flags | NLM_F_ACK, |message| answer = Some(message))?;
        Ok(answer)
    }

    /// Deleting what is not there succeeds, so that a clean-up may run twice.
    pub(super) fn delete(&mut self, message: RouteNetlinkMessage) -> io::Result<()> {
        const GONE: [i32; 4] = [libc::ENOENT, libc::ESRCH, libc::ENODEV, libc::EADDRNOTAVAIL];
        match self.request(message, 0) {
            Err(error) if !GONE.contains(&error.raw_os_error().unwrap_or(0)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Lists a whole table. `read` turns each message into a record, which is much smaller.
    pub(super) fn dump<T>(
        &mut self,
        message: RouteNetlinkMessage,
        read: impl Fn(RouteNetlinkMessage) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut records = Vec::new();
        for _ in 0..DUMP_ATTEMPTS {
            records.clear();
            let collect = |message| records.extend(read(message));
            if self.exchange(message.clone(), NLM_F_DUMP, collect)? {
                break;
            }
        }
        Ok(records)
    }

    /// Lists a table once, in which the kernel itself picks by the fields of `filter`.
    pub(super) fn dump_filtered(
        &mut self,
        filter: RouteNetlinkMessage,
        answer: impl FnMut(RouteNetlinkMessage),
    ) -> io::Result<()> {
        self.socket.set_netlink_get_strict_chk(true)?;
        let outcome = self.exchange(filter, NLM_F_DUMP, answer);
        self.socket.set_netlink_get_strict_chk(false)?;
        outcome.map(drop)
    }

    /// Joins `RTNLGRP_*` groups. Such a socket serves `event` alone.
    pub(crate) fn subscribe(&self, groups: &[u32]) -> io::Result<()> {
        sockopt::set_buffers(&self.socket, EVENT_BUFFER)?;
        groups
            .iter()
            .try_for_each(|&group| self.socket.add_membership(group))
    }

    /// The next event, without waiting. `ENOBUFS` means that some were lost.
    pub(crate) fn event(&mut self) -> io::Result<Event> {
        self.receive(libc::MSG_DONTWAIT)?;
        if let Some(id) = next_hop_id(&self.buffer) {
            return Ok(Event::NextHop(id));
        }
        Ok(
            match NetlinkMessage::deserialize(&self.buffer).map(NetlinkMessage::into_parts) {
                Ok((header, NetlinkPayload::InnerMessage(event))) => {
                    Event::Message(event, header.flags)
                }
                _ => Event::Unreadable,
            },
        )
    }

    /// To be called before a dump that makes up for lost events. Those that wait are older than the
    /// lost ones, and until they are gone the kernel drops new ones without a word.
    pub(crate) fn discard_events(&mut self) {
        let is_lost = |error: io::Error| error.raw_os_error() == Some(libc::ENOBUFS);
        while self.receive(libc::MSG_DONTWAIT).err().is_none_or(is_lost) {}
    }

    /// Returns whether the answers are consistent: no change has interrupted them.
    fn exchange(
        &mut self,
        message: RouteNetlinkMessage,
        flags: u16,
        mut answer: impl FnMut(RouteNetlinkMessage),
    ) -> io::Result<bool> {
        self.sequence = self.sequence.wrapping_add(1);
        self.socket
            .send(&serialize(message, flags, self.sequence), 0)?;

        let mut consistent = true;
        loop {
            for message in self.read()? {
                if message.header.sequence_number != self.sequence {
                    continue;
                }
                consistent &= message.header.flags & NLM_F_DUMP_INTR == 0;
                match message.payload {
                    NetlinkPayload::InnerMessage(inner) => answer(inner),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(consistent),
                    _ => {}
                }
            }
        }
    }

    fn receive(&mut self, flags: i32) -> io::Result<()> {
        self.buffer.clear();
        while let Err(error) = self.socket.recv(&mut self.buffer, flags) {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(())
    }

    fn read(&mut self) -> io::Result<Vec<NetlinkMessage<RouteNetlinkMessage>>> {
        self.receive(0)?;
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

/// netlink-packet-route lacks these messages. Their first attribute is `NHA_ID`.
fn next_hop_id(event: &[u8]) -> Option<u32> {
    const NEW_AND_DELETED: [u16; 2] = [104, 105];
    /// Behind `struct nhmsg` and the attribute's own header.
    const ID: usize = 8 + 4;
    let event = NetlinkBuffer::new_checked(event).ok()?;
    let id = event.payload().get(ID..)?.first_chunk()?;
    (NEW_AND_DELETED.contains(&event.message_type())).then(|| u32::from_ne_bytes(*id))
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
