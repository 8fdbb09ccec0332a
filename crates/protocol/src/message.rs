//! The layouts of the three handshake messages. Integers are little-endian.

use std::fmt;
use std::ops::Deref;

use crate::PublicKey;
use crate::primitives::{MAC_LEN, Mac};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Initiation = 1,
    Response = 2,
    CookieReply = 3,
}

impl Kind {
    /// `None` unless the type, the reserved bytes and the length all fit.
    fn of(bytes: &[u8]) -> Option<Kind> {
        match (bytes.first_chunk()?, bytes.len()) {
            ([1, 0, 0, 0], Initiation::LEN) => Some(Kind::Initiation),
            ([2, 0, 0, 0], Response::LEN) => Some(Kind::Response),
            ([3, 0, 0, 0], CookieReply::LEN) => Some(Kind::CookieReply),
            _ => None,
        }
    }
}

/// An initiation, a response or a cookie reply, as it travels in a UDP datagram.
#[derive(Clone)]
pub struct Message {
    bytes: [u8; Initiation::LEN],
    len: u8,
}

impl Message {
    fn new(kind: Kind, fields: &[&[u8]]) -> Message {
        let mut message = Message {
            bytes: [0; Initiation::LEN],
            len: 0,
        };
        message.push(&(kind as u32).to_le_bytes());
        fields.iter().for_each(|field| message.push(field));
        message
    }

    /// Copies a well-formed message.
    pub(crate) fn parse(bytes: &[u8]) -> Option<(Kind, Message)> {
        let kind = Kind::of(bytes)?;
        Some((kind, Message::new(kind, &[&bytes[4..]])))
    }

    pub(crate) fn push(&mut self, field: &[u8]) {
        self.bytes[usize::from(self.len)..][..field.len()].copy_from_slice(field);
        self.len += field.len() as u8;
    }

    /// The field at `offset`. Offsets are constants and the buffer has the size of the longest
    /// message, so no input makes this panic.
    fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|i| self.bytes[offset + i])
    }

    fn index(&self, offset: usize) -> u32 {
        u32::from_le_bytes(self.field(offset))
    }

    /// The sender's index, in an initiation or a response.
    pub(crate) fn sender(&self) -> u32 {
        self.index(4)
    }

    /// The bytes that mac1 covers, and mac1, in an initiation or a response.
    pub(crate) fn mac1(&self) -> (&[u8], Mac) {
        self.split_at_mac(self.len() - 2 * MAC_LEN)
    }

    /// The bytes that mac2 covers, and mac2, in an initiation or a response.
    pub(crate) fn mac2(&self) -> (&[u8], Mac) {
        self.split_at_mac(self.len() - MAC_LEN)
    }

    fn split_at_mac(&self, offset: usize) -> (&[u8], Mac) {
        (&self.bytes[..offset], self.field(offset))
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message(type {}, {} bytes)", self.bytes[0], self.len)
    }
}

/// Type 1, without its MACs.
pub(crate) struct Initiation {
    pub(crate) sender: u32,
    pub(crate) ephemeral: PublicKey,
    pub(crate) encrypted_static: [u8; 48],
    pub(crate) encrypted_timestamp: [u8; 28],
}

impl Initiation {
    pub(crate) const LEN: usize = 148;

    pub(crate) fn read(message: &Message) -> Initiation {
        Initiation {
            sender: message.sender(),
            ephemeral: PublicKey::from_bytes(message.field(8)),
            encrypted_static: message.field(40),
            encrypted_timestamp: message.field(88),
        }
    }

    pub(crate) fn write(&self) -> Message {
        let fields: [&[u8]; _] = [
            &self.sender.to_le_bytes(),
            self.ephemeral.as_bytes(),
            &self.encrypted_static,
            &self.encrypted_timestamp,
        ];
        Message::new(Kind::Initiation, &fields)
    }
}

/// Type 2, without its MACs.
pub(crate) struct Response {
    pub(crate) sender: u32,
    pub(crate) receiver: u32,
    pub(crate) ephemeral: PublicKey,
    pub(crate) encrypted_nothing: [u8; 16],
}

impl Response {
    pub(crate) const LEN: usize = 92;

    pub(crate) fn read(message: &Message) -> Response {
        Response {
            sender: message.sender(),
            receiver: message.index(8),
            ephemeral: PublicKey::from_bytes(message.field(12)),
            encrypted_nothing: message.field(44),
        }
    }

    pub(crate) fn write(&self) -> Message {
        let fields: [&[u8]; _] = [
            &self.sender.to_le_bytes(),
            &self.receiver.to_le_bytes(),
            self.ephemeral.as_bytes(),
            &self.encrypted_nothing,
        ];
        Message::new(Kind::Response, &fields)
    }
}

/// Type 3.
pub(crate) struct CookieReply {
    pub(crate) receiver: u32,
    pub(crate) nonce: [u8; 24],
    pub(crate) encrypted_cookie: [u8; 32],
}

impl CookieReply {
    pub(crate) const LEN: usize = 64;

    pub(crate) fn read(message: &Message) -> CookieReply {
        CookieReply {
            receiver: message.index(4),
            nonce: message.field(8),
            encrypted_cookie: message.field(32),
        }
    }

    pub(crate) fn write(&self) -> Message {
        let fields: [&[u8]; _] = [
            &self.receiver.to_le_bytes(),
            &self.nonce,
            &self.encrypted_cookie,
        ];
        Message::new(Kind::CookieReply, &fields)
    }
}
