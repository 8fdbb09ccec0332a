//! Random IP packets. Each field has its own chance of an anomaly, so anomalies also combine.

use std::net::IpAddr;

use tightwire_tests::network::Family;

use super::addresses::{BROADCAST, GATEWAY, HOSTS, LEARNT_MTU, LISTEN_PORT, Net, SECOND_ADDRESS};
use super::random::Random;
use super::wire::{
    self, DESTINATION_OPTIONS, Fragment, HOP_BY_HOP, Header, ROUTING, TCP, UDP, change_length,
    set_word, word,
};

/// The ports that rules may select.
pub const PORTS: [u16; 4] = [53, 443, 5001, 40001];
/// The MTUs of the tunnel, the links and the routes, and the size whose padding reaches the first.
const EDGES: [usize; 8] = [1280, 1300, 1350, 1400, 1408, 1420, 1420, 1500];

#[derive(Clone, Copy)]
enum Address {
    In(Net),
    At(Net, u8),
    Fixed(&'static str, &'static str),
}
use Address::{At, Fixed, In};

/// Each of these addresses is tried as a source and as a destination.
const ANOMALOUS_ADDRESSES: &[(&str, Address)] = &[
    ("LAN", In(Net::Lan)),
    ("WAN", In(Net::Wan)),
    ("behind the LAN", In(Net::BehindLan)),
    ("multipath", In(Net::BehindBoth)),
    ("Internet", In(Net::Internet)),
    ("site A", In(Net::SiteA)),
    ("site B", In(Net::SiteB)),
    ("no endpoint", In(Net::NoEndpoint)),
    ("no peer", In(Net::NoPeer)),
    ("tunnel's network", In(Net::Tunnel)),
    ("unreachable", In(Net::Unreachable)),
    ("prohibited", In(Net::Prohibited)),
    ("blackhole", In(Net::Blackhole)),
    ("thrown", In(Net::Thrown)),
    ("own on the LAN", At(Net::Lan, GATEWAY)),
    ("own on the WAN", At(Net::Wan, SECOND_ADDRESS)),
    ("own in the tunnel", At(Net::Tunnel, GATEWAY)),
    ("LAN's broadcast", At(Net::Lan, BROADCAST)),
    ("tunnel's broadcast", At(Net::Tunnel, BROADCAST)),
    ("site's broadcast", At(Net::SiteA, BROADCAST)),
    ("LAN's zero", At(Net::Lan, 0)),
    ("unspecified", Fixed("0.0.0.0", "::")),
    ("near zero", Fixed("0.1.2.3", "::198.18.1.10")),
    ("loopback", Fixed("127.0.0.1", "::1")),
    ("link-local", Fixed("169.254.0.10", "fe80::a")),
    ("all hosts", Fixed("224.0.0.1", "ff02::1")),
    ("multicast", Fixed("233.252.0.1", "ff0e::db8:0:1")),
    ("reserved", Fixed("240.0.0.1", "fec0::a")),
    (
        "broadcast or mapped",
        Fixed("255.255.255.255", "::ffff:198.18.1.10"),
    ),
];

const IPV4_OPTIONS: &[(&str, &[u8])] = &[
    ("no-op options", &[1, 1, 1, 0]),
    ("record route", &[7, 11, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
    // An option with room left would record the time of day.
    ("full timestamp option", &[68, 8, 9, 0, 0, 0, 0, 1]),
    ("router alert", &[148, 4, 0, 0]),
    ("source route", &[131, 7, 4, 198, 18, 1, 10, 0]),
    ("unknown option", &[30, 4, 0, 0]),
    ("overlong option", &[7, 40, 4, 0]),
    ("longest options", &[1; 40]),
];

const EXTENSION_HEADERS: &[(&str, &[u8])] = &[
    ("hop-by-hop padding", &[HOP_BY_HOP, 0, 1, 4, 0, 0, 0, 0]),
    ("router alert", &[HOP_BY_HOP, 0, 5, 2, 0, 1, 1, 0]),
    ("option to skip", &[HOP_BY_HOP, 0, 0x1e, 4, 0, 0, 0, 0]),
    ("option to report", &[HOP_BY_HOP, 0, 0x9e, 4, 0, 0, 0, 0]),
    ("jumbo option", &[HOP_BY_HOP, 0, 0xc2, 4, 0, 1, 0, 0]),
    (
        "destination options",
        &[DESTINATION_OPTIONS, 0, 1, 4, 0, 0, 0, 0],
    ),
    (
        "overlong extension",
        &[DESTINATION_OPTIONS, 255, 1, 4, 0, 0, 0, 0],
    ),
    ("routing header", &[ROUTING, 0, 253, 1, 0, 0, 0, 0]),
];

const FRAGMENTS: &[(&str, (u16, bool))] = &[
    ("first fragment", (0, true)),
    ("middle fragment", (1232, true)),
    ("last fragment", (1232, false)),
    ("only fragment", (0, false)),
    ("fragment beyond 64 KiB", (65528, false)),
];

type Damage = fn(&mut Vec<u8>);

const DAMAGE: &[(&str, Damage)] = &[
    ("version 5", |packet| {
        wire::edit_header(packet, |header| header[0] = header[0] & 15 | 0x50);
    }),
    ("other version", |packet| {
        wire::edit_header(packet, |header| header[0] ^= 0x20);
    }),
    ("short header length", |packet| {
        wire::edit_header(packet, |header| header[0] = header[0] & 0xf0 | 4);
    }),
    ("long header length", |packet| {
        wire::edit_header(packet, |header| header[0] |= 15);
    }),
    ("bad header checksum", |packet| packet[10] ^= 0x10),
    ("reserved flag", |packet| {
        if packet[0] >> 4 == 4 {
            wire::edit_header(packet, |header| header[6] |= 0x80);
        }
    }),
    ("length 0", |packet| change_length(packet, |_| 0)),
    ("length 19", |packet| change_length(packet, |_| 19)),
    ("length too low", |packet| {
        change_length(packet, |length| length.saturating_sub(3))
    }),
    ("length too high", |packet| {
        change_length(packet, |length| length + 1)
    }),
    ("length far too high", |packet| {
        change_length(packet, |_| u16::MAX)
    }),
    ("cut in the header", |packet| packet.truncate(19)),
    ("cut to nothing", Vec::clear),
];

/// The networks between which a packet goes unless its addresses are anomalous.
pub struct Usual<'a> {
    pub sources: &'a [Net],
    pub destinations: &'a [Net],
}

pub fn varied(random: &mut Random, family: Family, usual: &Usual) -> Vec<u8> {
    let source = address(random, family, 10, usual.sources);
    let destination = address(random, family, 22, usual.destinations);
    let icmp = wire::icmp_of(family);
    let mut protocol = random.pick(&[UDP, UDP, TCP, TCP, icmp]);
    if random.percent(10) {
        let any = random.word() as u8;
        protocol = random.pick(&[0, 1, 2, 4, 41, 47, 50, 51, 58, 59, 89, 132, 136, 255, any]);
    }
    let mut header = Header::new(source, destination, protocol);
    header.id = random.word();
    header.dont_fragment = random.percent(50);
    if random.percent(50) {
        let any = random.word() as u8;
        header.tos = random.pick(&[0, 0x10, 0xb8, any]) | random.below(4) as u8;
    }
    let ttls = [("TTL 0", 0), ("TTL 1", 1), ("TTL 2", 2), ("TTL 255", 255)];
    header.ttl = random.anomaly(12, &ttls).unwrap_or(64);
    let options = match family {
        Family::V4 => IPV4_OPTIONS,
        Family::V6 => EXTENSION_HEADERS,
    };
    header.options = random.anomaly(8, options).unwrap_or_default();
    let fragment = random.anomaly(8, FRAGMENTS);
    header.fragment = fragment.map(|(offset, more)| Fragment { offset, more });

    let length = match random.below(20) {
        0 => header.len() + random.below(21),
        1..=6 => random.pick(&EDGES) + random.below(3) - 1,
        7..=9 => random.below(1500),
        _ => header.len() + 20 + random.below(200),
    };
    let segment = segment(random, &header, length.saturating_sub(header.len()));
    let mut packet = header.packet(&segment);
    if let Some(damage) = random.anomaly(7, DAMAGE) {
        damage(&mut packet);
    }
    packet
}

/// A datagram without anomalies.
pub fn plain(random: &mut Random, family: Family, from: Net, to: Net) -> Vec<u8> {
    let mut header = Header::new(from.host(family, HOSTS[0]), to.host(family, HOSTS[0]), UDP);
    header.tos = random.below(4) as u8;
    let length = 32 + random.below(200);
    header.packet(&header.udp(PORTS[3], PORTS[3], &random.bytes(length)))
}

fn address(random: &mut Random, family: Family, anomaly_chance: u32, usual: &[Net]) -> IpAddr {
    let usual = In(random.pick(usual));
    match (
        random
            .anomaly(anomaly_chance, ANOMALOUS_ADDRESSES)
            .unwrap_or(usual),
        family,
    ) {
        (In(net), _) => net.host(family, random.pick(&HOSTS)),
        (At(net, host), _) => net.host(family, host),
        (Fixed(text, _), Family::V4) | (Fixed(_, text), Family::V6) => text.parse().unwrap(),
    }
}

fn segment(random: &mut Random, header: &Header, length: usize) -> Vec<u8> {
    let (from, mut to) = (random.pick(&PORTS), random.pick(&PORTS));
    if random.percent(3) {
        to = LISTEN_PORT;
    }
    let start = match header.protocol {
        UDP => wire::words(&[from, to, length as u16]),
        TCP => {
            let (syn, ack, reset) = (0x02, 0x10, 0x04);
            let flags = 0x6000 | random.pick(&[syn, syn | ack, ack, ack, reset]);
            wire::words(&[from, to, 0, 1, 0, 2, flags, 1000, 0, 0, 0x0204, 1460])
        }
        protocol if protocol == wire::icmp_of(header.family()) => icmp_start(random, header),
        _ => Vec::new(),
    };
    let mut segment = [start, random.bytes(length)].concat();
    segment.truncate(length);
    header.set_checksum(&mut segment);
    if let Some(at) = header.checksum_field().filter(|at| at + 2 <= length) {
        let checksums = [
            ("bad checksum", word(&segment, at) ^ 0x0100),
            ("no checksum", 0),
            ("partial checksum", header.pseudo_header_sum(length)),
        ];
        if let Some(checksum) = random.anomaly(6, &checksums) {
            set_word(&mut segment, at, checksum);
        }
    }
    segment
}

/// Starts an echo message, or an error about a packet in the opposite direction.
fn icmp_start(random: &mut Random, header: &Header) -> Vec<u8> {
    let (echoes, errors) = match header.family() {
        Family::V4 => (
            [0x0800, 0],
            [0x0301, 0x0303, 0x0304, 0x0b00, 0x0c00, 0x2a00],
        ),
        Family::V6 => (
            [0x8000, 0x8100],
            [0x0103, 0x0104, 0x0200, 0x0300, 0x0400, 0x6400],
        ),
    };
    let Some(kind) = random.anomaly(40, &errors.map(|kind| ("ICMP error", kind))) else {
        return wire::words(&[random.pick(&echoes), 0]);
    };
    let quoted = Header::new(header.destination, header.source, UDP);
    let quoted = quoted.packet(&quoted.udp(PORTS[0], PORTS[1], &[]));
    [wire::words(&[kind, 0, 0, LEARNT_MTU as u16]), quoted].concat()
}
