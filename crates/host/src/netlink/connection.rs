//! The request loop that the sockets of all netlink protocols share.

use std::io;
use std::ops::ControlFlow::{self, Break, Continue};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
    parse_i32,
};
use netlink_sys::{Socket, SocketAddr};

/// The kernel fills at most 32 KiB per read.
const READ_BUFFER: usize = 64 * 1024;

/// The errors for this many requests fit the default receive buffer.
pub(super) const MAX_BATCH: usize = 64;

pub(super) struct Connection {
    pub socket: Socket,
    buffer: Vec<u8>,
    sequence: u32,
    /// The reply to the last request has been read to its end.
    pub is_idle: bool,
    /// The table changed during the last dump.
    pub was_interrupted: bool,
}

impl Connection {
    /// Connects to the kernel, so that no other process can send to the socket.
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self {
            socket,
            buffer: Vec::with_capacity(READ_BUFFER),
            sequence: 0,
            is_idle: true,
            was_interrupted: false,
        })
    }

    /// Sends a request, and passes each message of the reply to `on_reply` until that breaks.
    pub fn exchange<T>(
        &mut self,
        request: impl NetlinkSerializable,
        flags: u16,
        mut on_reply: impl FnMut(&[u8]) -> io::Result<ControlFlow<T>>,
    ) -> io::Result<ControlFlow<T>> {
        self.sequence = self.sequence.wrapping_add(1);
        (self.is_idle, self.was_interrupted) = (false, false);
        (self.socket).send(&serialize(request, flags, self.sequence), 0)?;
        loop {
            self.receive(0)?;
            for message in messages(&self.buffer) {
                let (message, bytes) = message?;
                if message.sequence_number() != self.sequence {
                    continue;
                }
                self.was_interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
                if matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    self.is_idle = true;
                    return outcome(message.payload()).map(Continue);
                }
                if let Break(found) = on_reply(bytes)? {
                    return Ok(Break(found));
                }
            }
        }
    }

    /// Sends up to [`MAX_BATCH`] changes in one call. Linux tries them all, in order. Returns the
    /// position and the error of each that has failed.
    pub fn change_all(
        &mut self,
        requests: impl ExactSizeIterator<Item = impl NetlinkSerializable>,
        flags: u16,
    ) -> io::Result<Vec<(usize, io::Error)>> {
        let (count, first) = (requests.len(), self.sequence.wrapping_add(1));
        assert!((1..=MAX_BATCH).contains(&count));
        let mut batch = Vec::new();
        for (request, number) in requests.zip(1..) {
            self.sequence = self.sequence.wrapping_add(1);
            // Linux reports each failure in any case, so only the last request needs an answer.
            let ack = if number == count { NLM_F_ACK } else { 0 };
            batch.extend(serialize(request, flags | ack, self.sequence));
        }
        self.is_idle = false;
        self.socket.send(&batch, 0)?;
        let mut failures = Vec::new();
        while !self.is_idle {
            self.receive(0)?;
            for message in messages(&self.buffer) {
                let (message, _) = message?;
                let position = message.sequence_number().wrapping_sub(first) as usize;
                if position < count && message.message_type() == NLMSG_ERROR {
                    failures.extend(outcome(message.payload()).err().map(|it| (position, it)));
                    self.is_idle = position == count - 1;
                }
            }
        }
        Ok(failures)
    }

    /// Receives one datagram, with these `MSG_*` flags.
    pub fn receive(&mut self, flags: i32) -> io::Result<&[u8]> {
        self.buffer.clear();
        while let Err(error) = self.socket.recv(&mut self.buffer, flags) {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(&self.buffer)
    }
}

/// Splits a datagram into its messages. Each comes with its bytes.
fn messages(mut rest: &[u8]) -> impl Iterator<Item = io::Result<(NetlinkBuffer<&[u8]>, &[u8])>> {
    std::iter::from_fn(move || {
        let all = Some(std::mem::take(&mut rest)).filter(|it| !it.is_empty())?;
        Some(
            NetlinkBuffer::new_checked(all)
                .map_err(io::Error::other)
                .map(|message| {
                    let bytes = &all[..message.length() as usize];
                    rest = (all.get(bytes.len().next_multiple_of(4)..)).unwrap_or_default();
                    (message, bytes)
                }),
        )
    })
}

/// Both `NLMSG_DONE` and `NLMSG_ERROR` begin with a negated error number.
fn outcome(payload: &[u8]) -> io::Result<()> {
    match parse_i32(payload.get(..4).unwrap_or_default()).map_err(io::Error::other)? {
        0.. => Ok(()),
        negated => Err(io::Error::from_raw_os_error(-negated)),
    }
}

/// Returns `None` for netlink's own control messages.
pub(super) fn decode<M: NetlinkDeserializable>(bytes: &[u8]) -> io::Result<Option<M>> {
    let message = NetlinkMessage::deserialize(bytes).map_err(io::Error::other)?;
    match message.payload {
        NetlinkPayload::InnerMessage(message) => Ok(Some(message)),
        _ => Ok(None),
    }
}

/// Encodes a request with these `NLM_F_*` flags.
pub(crate) fn serialize(request: impl NetlinkSerializable, flags: u16, sequence: u32) -> Vec<u8> {
    let payload = NetlinkPayload::InnerMessage(request);
    let mut message = NetlinkMessage::new(NetlinkHeader::default(), payload);
    message.header.flags = flags | NLM_F_REQUEST;
    message.header.sequence_number = sequence;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}
