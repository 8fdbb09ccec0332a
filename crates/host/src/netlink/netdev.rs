//! Queries the generic netlink family `netdev` for a driver's XDP features and its queues' IRQs.
//!
//! Linux reports the features since 6.3, and the IRQs since 6.8 for the drivers that register them.

#[cfg(test)]
mod fuzz;

use std::collections::HashMap;
use std::io;

use netlink_packet_core::{
    DecodeError, DefaultNla, Emitable, NetlinkDeserializable, NetlinkHeader, NetlinkSerializable,
    parse_u16, parse_u32, parse_u64,
};
use netlink_sys::protocols::NETLINK_GENERIC;

use super::{Channel, find_nla};

// From `linux/netdev.h`.
const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_A_DEV_XDP_ZC_MAX_SEGS: u16 = 4;
const NETDEV_CMD_QUEUE_GET: u8 = 10;
const NETDEV_A_QUEUE_ID: u16 = 1;
const NETDEV_A_QUEUE_IFINDEX: u16 = 2;
const NETDEV_A_QUEUE_NAPI_ID: u16 = 4;
const NETDEV_CMD_NAPI_GET: u8 = 11;
const NETDEV_A_NAPI_IFINDEX: u16 = 1;
const NETDEV_A_NAPI_ID: u16 = 2;
const NETDEV_A_NAPI_IRQ: u16 = 3;
const NETDEV_XDP_ACT_BASIC: u64 = 1 << 0;
const NETDEV_XDP_ACT_REDIRECT: u64 = 1 << 1;
const NETDEV_XDP_ACT_XSK_ZEROCOPY: u64 = 1 << 3;
const NETDEV_XDP_ACT_RX_SG: u64 = 1 << 5;

/// The XDP features that a driver announces. `None` means that the kernel cannot tell.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Features {
    /// The driver runs XDP programs itself, and can redirect.
    pub native: Option<bool>,
    pub zero_copy: Option<bool>,
    /// The driver passes frames of several fragments to the program.
    pub multi_buffer: Option<bool>,
    /// The most fragments of a packet in zero-copy mode, or zero if the driver does not report it.
    pub zero_copy_fragments: u32,
}

impl Features {
    pub const UNKNOWN: Self = Self {
        native: None,
        zero_copy: None,
        multi_buffer: None,
        zero_copy_fragments: 0,
    };

    /// `flags` has bits of `enum netdev_xdp_act`.
    pub fn new(flags: Option<u64>, zero_copy_fragments: u32) -> Self {
        let has = |wanted| flags.map(|flags| flags & wanted == wanted);
        Self {
            native: has(NETDEV_XDP_ACT_BASIC | NETDEV_XDP_ACT_REDIRECT),
            zero_copy: has(NETDEV_XDP_ACT_XSK_ZEROCOPY),
            multi_buffer: has(NETDEV_XDP_ACT_RX_SG),
            zero_copy_fragments,
        }
    }
}

/// The size of `struct genlmsghdr`: the command, the family's version, and padding.
const GENL_HDRLEN: usize = 4;

/// Unlike libbpf's query, this needs no loaded program, and so no privileges.
pub fn xdp_features(device: u32) -> Features {
    let mut channel = Channel::new(NETLINK_GENERIC);
    let reply = family_id(&mut channel).and_then(|family| {
        let request = Message::new(
            family,
            NETDEV_CMD_DEV_GET,
            NETDEV_A_DEV_IFINDEX,
            &device.to_ne_bytes(),
        );
        channel.get(request, |it| {
            let flags = parse_u64(it.attribute(NETDEV_A_DEV_XDP_FEATURES)?).ok()?;
            let fragments = it.number(NETDEV_A_DEV_XDP_ZC_MAX_SEGS).unwrap_or(0);
            Some(Features::new(Some(flags), fragments))
        })
    });
    reply.unwrap_or(Features::UNKNOWN)
}

/// Returns pairs of queue number and IRQ: the receive queues first, then the transmit queues.
pub fn queue_interrupts(device: u32) -> io::Result<Vec<(u32, u32)>> {
    let mut channel = Channel::new(NETLINK_GENERIC);
    let family = family_id(&mut channel)?;
    let mut pairs = |command, filter, [first, second]: [u16; 2]| {
        let request = Message::new(family, command, filter, &device.to_ne_bytes());
        channel.dump(request, |it| it.number(first).zip(it.number(second)))
    };
    let queues = pairs(
        NETDEV_CMD_QUEUE_GET,
        NETDEV_A_QUEUE_IFINDEX,
        [NETDEV_A_QUEUE_ID, NETDEV_A_QUEUE_NAPI_ID],
    )?;
    let irqs: HashMap<_, _> = HashMap::from_iter(pairs(
        NETDEV_CMD_NAPI_GET,
        NETDEV_A_NAPI_IFINDEX,
        [NETDEV_A_NAPI_ID, NETDEV_A_NAPI_IRQ],
    )?);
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
    channel.get(request, |reply| {
        parse_u16(reply.attribute(libc::CTRL_ATTR_FAMILY_ID as u16)?).ok()
    })
}

/// A message of any generic netlink family.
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
        payload.resize(GENL_HDRLEN + attribute.buffer_len(), 0);
        attribute.emit(&mut payload[GENL_HDRLEN..]);
        Self { family, payload }
    }

    fn attribute(&self, kind: u16) -> Option<&[u8]> {
        find_nla(self.payload.get(GENL_HDRLEN..)?, kind)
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
