//! Asks the generic netlink family `netdev` about a driver's XDP, and its queues' interrupts.
//!
//! It knows the first since Linux 6.3, and the second since 6.8, for the drivers that tell it.

#[cfg(test)]
mod fuzz;

use std::collections::HashMap;
use std::io;

use netlink_packet_core::{
    DecodeError, DefaultNla, Emitable, NLA_HEADER_SIZE, NetlinkDeserializable, NetlinkHeader,
    NetlinkSerializable, NlasIterator, parse_u16, parse_u32, parse_u64,
};
use netlink_sys::protocols::NETLINK_GENERIC;

use super::Channel;

// From `linux/netdev.h`.
const GET_DEVICE: u8 = 1;
const DEVICE_INDEX: u16 = 1;
const DEVICE_XDP_FEATURES: u16 = 3;
const DEVICE_ZERO_COPY_PIECES: u16 = 4;
const GET_QUEUES: u8 = 10;
const QUEUE_NUMBER: u16 = 1;
const QUEUE_DEVICE: u16 = 2;
const QUEUE_NAPI: u16 = 4;
const GET_NAPIS: u8 = 11;
const NAPI_DEVICE: u16 = 1;
const NAPI_ID: u16 = 2;
const NAPI_IRQ: u16 = 3;
/// `enum netdev_xdp_act` of `linux/netdev.h`.
const XDP_ACT_BASIC: u64 = 1 << 0;
const XDP_ACT_REDIRECT: u64 = 1 << 1;
const XDP_ACT_XSK_ZEROCOPY: u64 = 1 << 3;
const XDP_ACT_RX_SG: u64 = 1 << 5;

/// What a driver announces. `None` where the kernel cannot say.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Features {
    /// It runs XDP programs itself, and can redirect.
    pub native: Option<bool>,
    pub zero_copy: Option<bool>,
    /// It shows the program frames that come in pieces.
    pub multi_buffer: Option<bool>,
    /// The most pieces that a packet may have in zero-copy mode. Zero if it does not say.
    pub zero_copy_pieces: u32,
}

impl Features {
    pub const UNKNOWN: Self = Self {
        native: None,
        zero_copy: None,
        multi_buffer: None,
        zero_copy_pieces: 0,
    };

    /// `flags` is of `enum netdev_xdp_act`.
    pub fn new(flags: Option<u64>, zero_copy_pieces: u32) -> Self {
        let has = |wanted| flags.map(|flags| flags & wanted == wanted);
        Self {
            native: has(XDP_ACT_BASIC | XDP_ACT_REDIRECT),
            zero_copy: has(XDP_ACT_XSK_ZEROCOPY),
            multi_buffer: has(XDP_ACT_RX_SG),
            zero_copy_pieces,
        }
    }
}

/// `struct genlmsghdr`: the command, the family's version, and padding.
const HEADER_LEN: usize = 4;

/// Unlike [`Code::features`](tightwire_io::xdp::Code::features), it needs no program, and so no privileges.
pub fn xdp_features(device: u32) -> Features {
    let mut channel = Channel::new(NETLINK_GENERIC);
    let answer = family_id(&mut channel).and_then(|family| {
        let request = Message::new(family, GET_DEVICE, DEVICE_INDEX, &device.to_ne_bytes());
        channel.get(request, |it| {
            let flags = parse_u64(it.attribute(DEVICE_XDP_FEATURES)?).ok()?;
            let pieces = it.number(DEVICE_ZERO_COPY_PIECES).unwrap_or(0);
            Some(Features::new(Some(flags), pieces))
        })
    });
    answer.unwrap_or(Features::UNKNOWN)
}

/// Each receive queue's number and then each transmit queue's, with its IRQ.
pub fn queue_interrupts(device: u32) -> io::Result<Vec<(u32, u32)>> {
    let mut channel = Channel::new(NETLINK_GENERIC);
    let family = family_id(&mut channel)?;
    let mut pairs = |command, filter, [first, second]: [u16; 2]| {
        let request = Message::new(family, command, filter, &device.to_ne_bytes());
        channel.dump(request, |it| it.number(first).zip(it.number(second)))
    };
    let queues = pairs(GET_QUEUES, QUEUE_DEVICE, [QUEUE_NUMBER, QUEUE_NAPI])?;
    let irqs: HashMap<_, _> =
        HashMap::from_iter(pairs(GET_NAPIS, NAPI_DEVICE, [NAPI_ID, NAPI_IRQ])?);
    let with_irq = |(queue, napi)| Some((queue, *irqs.get(&napi)?));
    Ok(queues.into_iter().filter_map(with_irq).collect())
}

fn family_id(channel: &mut Channel) -> io::Result<u16> {
    let request = Message::new(
        libc::GENL_ID_CTRL as u16,
        libc::CTRL_CMD_GETFAMILY as u8,
        libc::CTRL_ATTR_FAMILY_NAME as u16,
        b"netdev\0",
    );
    channel.get(request, |answer| {
        parse_u16(answer.attribute(libc::CTRL_ATTR_FAMILY_ID as u16)?).ok()
    })
}

/// Of any generic family.
struct Message {
    family: u16,
    /// The header, and then the attributes.
    payload: Vec<u8>,
}

impl Message {
    /// A request with one attribute.
    fn new(family: u16, command: u8, kind: u16, value: &[u8]) -> Self {
        let attribute = DefaultNla::new(kind, value.to_vec());
        let mut payload = vec![command, 1];
        payload.resize(HEADER_LEN + attribute.buffer_len(), 0);
        attribute.emit(&mut payload[HEADER_LEN..]);
        Self { family, payload }
    }

    fn attribute(&self, kind: u16) -> Option<&[u8]> {
        let mut attributes = NlasIterator::new(self.payload.get(HEADER_LEN..)?).flatten();
        let found = attributes.find(|it| it.kind() == kind)?;
        let length = found.length().into();
        found.into_inner().get(NLA_HEADER_SIZE..length)
    }

    fn number(&self, kind: u16) -> Option<u32> {
        parse_u32(self.attribute(kind)?).ok()
    }
}

impl NetlinkSerializable for Message {
    fn message_type(&self) -> u16 {
        self.family
    }

    fn buffer_len(&self) -> usize {
        self.payload.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.payload);
    }
}

impl NetlinkDeserializable for Message {
    type Error = DecodeError;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        Ok(Self {
            family: header.message_type,
            payload: payload.to_vec(),
        })
    }
}
