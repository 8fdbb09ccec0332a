//! Encodes and decodes ctnetlink's messages.

use std::net::SocketAddr;
use std::time::Duration;

use netlink_packet_core::Nla;
use netlink_packet_netfilter::conntrack::{
    self as wire, ConntrackAttribute as Attribute, ConntrackMessage, IPTuple, ProtoInfo,
    ProtoInfoTCP, ProtoTuple, Status, TCPFlags,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily as Family,
};
use tightwire_dataplane::TcpSide;
use tightwire_offload::conntrack::{Entry, Tcp, TcpState, Update};
use tightwire_packet::{Transport, Tuple};

use crate::netlink::nla_value;

// From `linux/netfilter/nfnetlink_conntrack.h`.
const CTA_HELP: u16 = 5;
const CTA_ID: u16 = 12;
const CTA_TUPLE_MASTER: u16 = 14;
const CTA_SEQ_ADJ_ORIG: u16 = 15;
const CTA_SEQ_ADJ_REPLY: u16 = 16;
const CTA_ZONE: u16 = 18;
const CTA_SYNPROXY: u16 = 24;
const EXTENSIONS: [u16; 6] = [
    CTA_HELP,
    CTA_TUPLE_MASTER,
    CTA_SEQ_ADJ_ORIG,
    CTA_SEQ_ADJ_REPLY,
    CTA_ZONE,
    CTA_SYNPROXY,
];

// From `linux/netfilter/nf_conntrack_tcp.h`.
const IP_CT_TCP_FLAG_WINDOW_SCALE: u8 = 0x01;
const IP_CT_TCP_FLAG_CLOSE_INIT: u8 = 0x04;
const IP_CT_TCP_FLAG_BE_LIBERAL: u8 = 0x08;
const IP_CT_TCP_FLAG_DATA_UNACKNOWLEDGED: u8 = 0x10;
const IP_CT_TCP_FLAG_MAXACK_SET: u8 = 0x20;

/// The kernel finds an entry by either of its two tuples.
pub(super) fn get(tuple: Tuple) -> NetfilterMessage {
    request(tuple, ConntrackMessage::Get(vec![tuple_attribute(tuple)]))
}

/// Without `NLM_F_CREATE`, this changes an entry and never makes one.
pub(super) fn update(original: Tuple, update: Update) -> NetfilterMessage {
    let mut tcp = Vec::from_iter(update.tcp_state.map(|it| ProtoInfoTCP::State(it.0 as u8)));
    if update.makes_liberal {
        // Conntrack's windows go stale, so it would refuse a true reset by the second flag, and
        // never clear the third, which shortens the time-out to five minutes.
        const MASK: u8 = IP_CT_TCP_FLAG_BE_LIBERAL
            | IP_CT_TCP_FLAG_MAXACK_SET
            | IP_CT_TCP_FLAG_DATA_UNACKNOWLEDGED;
        let flags = |side: usize| {
            // This flag lets a new SYN replace the entry of a closed connection at once.
            let close = |is_set: bool| u8::from(is_set) * IP_CT_TCP_FLAG_CLOSE_INIT;
            let has_closed = update.tcp_state.map(|it| it.1[side]);
            let flags = IP_CT_TCP_FLAG_BE_LIBERAL | close(has_closed == Some(true));
            TCPFlags::parse(&[flags, MASK | close(has_closed.is_some())]).expect("it has two bytes")
        };
        tcp.push(ProtoInfoTCP::OriginalFlags(flags(0)));
        tcp.push(ProtoInfoTCP::ReplyFlags(flags(1)));
    }
    let seconds = |time: Duration| time.as_secs().try_into().unwrap_or(u32::MAX);
    let attributes = [
        Some(tuple_attribute(original)),
        update.timeout.map(|it| Attribute::CtaTimeout(seconds(it))),
        (update.status).map(|it| Attribute::CtaStatus(Status::from_bits_retain(it))),
        (!tcp.is_empty()).then(|| Attribute::CtaProtoInfo(vec![ProtoInfo::TCP(tcp)])),
    ];
    let attributes = attributes.into_iter().flatten().collect();
    request(original, ConntrackMessage::New(attributes))
}

fn request(tuple: Tuple, message: ConntrackMessage) -> NetfilterMessage {
    let family = match tuple.source {
        SocketAddr::V4(_) => Family::IPv4,
        SocketAddr::V6(_) => Family::IPv6,
    };
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message)
}

fn tuple_attribute(tuple: Tuple) -> Attribute {
    Attribute::CtaTupleOrig(vec![
        wire::Tuple::Ip(vec![
            IPTuple::SourceAddress(tuple.source.ip()),
            IPTuple::DestinationAddress(tuple.destination.ip()),
        ]),
        wire::Tuple::Proto(vec![
            ProtoTuple::Protocol((tuple.transport as u8).into()),
            ProtoTuple::SourcePort(tuple.source.port()),
            ProtoTuple::DestinationPort(tuple.destination.port()),
        ]),
    ])
}

/// Reads a reply or an event. Returns `None` unless the entry is one of TCP or UDP.
pub(super) fn read_entry(message: NetfilterMessage) -> Option<Entry> {
    let NetfilterMessageInner::Conntrack(
        ConntrackMessage::New(attributes) | ConntrackMessage::Delete(attributes),
    ) = message.inner
    else {
        return None;
    };
    let (mut original, mut reply, mut tcp) = (None, None, None);
    let (mut id, mut status, mut mark, mut seconds, mut has_extension) = (0, 0, 0, 0, false);
    for attribute in attributes {
        match attribute {
            Attribute::CtaTupleOrig(parts) => original = read_tuple(parts, &mut has_extension),
            Attribute::CtaTupleReply(parts) => reply = read_tuple(parts, &mut has_extension),
            Attribute::CtaProtoInfo(parts) => tcp = parts.into_iter().find_map(read_tcp),
            Attribute::CtaStatus(bits) => status = bits.bits(),
            Attribute::CtaMark(value) => mark = value,
            Attribute::CtaTimeout(value) => seconds = value,
            other => match other.kind() & libc::NLA_TYPE_MASK as u16 {
                CTA_ID => id = u32::from_be_bytes(*nla_value(&other).first_chunk()?),
                kind => has_extension |= EXTENSIONS.contains(&kind),
            },
        }
    }
    Some(Entry {
        id,
        tuples: [original?, reply?],
        status,
        mark,
        timeout: Duration::from_secs(seconds.into()),
        has_extension,
        tcp,
    })
}

/// Sets `has_zone` if the tuple has one for its direction alone.
fn read_tuple(parts: Vec<wire::Tuple>, has_zone: &mut bool) -> Option<Tuple> {
    let (mut addresses, mut ports, mut transport) = ([None; 2], [None; 2], None);
    for part in parts {
        match part {
            wire::Tuple::Ip(fields) => fields.into_iter().for_each(|field| match field {
                IPTuple::SourceAddress(address) => addresses[0] = Some(address),
                IPTuple::DestinationAddress(address) => addresses[1] = Some(address),
                _ => {}
            }),
            wire::Tuple::Proto(fields) => fields.into_iter().for_each(|field| match field {
                ProtoTuple::Protocol(number) => transport = Transport::from_number(number.into()),
                ProtoTuple::SourcePort(port) => ports[0] = Some(port),
                ProtoTuple::DestinationPort(port) => ports[1] = Some(port),
                _ => {}
            }),
            _ => *has_zone = true,
        }
    }
    Some(Tuple {
        transport: transport?,
        source: SocketAddr::new(addresses[0]?, ports[0]?),
        destination: SocketAddr::new(addresses[1]?, ports[1]?),
    })
}

fn read_tcp(info: ProtoInfo) -> Option<Tcp> {
    let ProtoInfo::TCP(fields) = info else {
        return None;
    };
    let (mut state, mut scales, mut flags) = (TcpState::Opening, [0; 2], [0; 2]);
    for field in fields {
        match field {
            ProtoInfoTCP::State(number) => state = TcpState::from_number(number),
            ProtoInfoTCP::OriginalWindowScale(scale) => scales[0] = scale,
            ProtoInfoTCP::ReplyWindowScale(scale) => scales[1] = scale,
            ProtoInfoTCP::OriginalFlags(it) => flags[0] = it.flags,
            ProtoInfoTCP::ReplyFlags(it) => flags[1] = it.flags,
            _ => {}
        }
    }
    // Conntrack makes an entry liberal when it picks a connection up without having seen its SYNs.
    let has = |flag| flags.map(|it| it & flag != 0);
    let knows_scales = has(IP_CT_TCP_FLAG_WINDOW_SCALE) != [false; 2]
        || has(IP_CT_TCP_FLAG_BE_LIBERAL) == [false; 2];
    let side = |index: usize| TcpSide {
        scale: knows_scales.then_some(scales[index]),
        has_sent_fin: state != TcpState::Established && has(IP_CT_TCP_FLAG_CLOSE_INIT)[index],
    };
    Some(Tcp {
        state,
        sides: [side(0), side(1)],
    })
}
