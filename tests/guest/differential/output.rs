//! A gateway's output, without the fields that are random.

use std::collections::HashMap;
use std::ops::Range;

use super::addresses::{Net, Port, Spoke, is_gateway};
use super::rules;
use super::wire::{self, ETHERNET_LEN, Header, UDP, UDP_LEN, word};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Output {
    pub port: Port,
    pub ethernet: Vec<u8>,
    pub outer: Option<Outer>,
    /// The rest of the frame, or a message's plaintext with its padding.
    pub packet: Vec<u8>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Outer {
    /// The IP header of each fragment.
    pub ip_headers: Vec<Vec<u8>>,
    /// The ports and the length.
    pub udp: [u16; 3],
    pub checksum: Checksum,
    /// `None` if no peer could open the message, which is then the packet.
    pub spoke: Option<Spoke>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Checksum {
    Absent,
    Right,
    Wrong,
}

/// Turns frames into outputs, and joins the fragments of a message.
#[derive(Default)]
pub struct Reader {
    /// Partial datagrams by IP ID, since two peers' messages may leave at once.
    unfinished: HashMap<Vec<u8>, Fragments>,
}

#[derive(Default)]
struct Fragments {
    ip_headers: Vec<Vec<u8>>,
    datagram: Vec<u8>,
}

impl Reader {
    /// Returns `None` until the last fragment. Data messages stay encrypted.
    pub fn read(&mut self, port: Port, frame: &[u8]) -> Option<Output> {
        let (ethernet, packet) = frame.split_at(ETHERNET_LEN);
        let mut output = Output {
            port,
            ethernet: ethernet.into(),
            outer: None,
            packet: packet.into(),
        };
        let Some(outer) = wire::parse(packet).filter(|ip| is_for_peer(&ip.header)) else {
            return Some(output);
        };
        let mut ip_header = packet[..outer.header_len].to_vec();
        let id = packet[id_field(&outer.header)].to_vec();
        let mut fragments = (outer.header.fragment)
            .and_then(|_| self.unfinished.remove(&id))
            .unwrap_or_default();
        clear_id(&mut ip_header, &outer.header);
        fragments.ip_headers.push(ip_header);
        fragments.datagram.extend(outer.payload);
        if outer.header.fragment.is_some_and(|fragment| fragment.more) {
            self.unfinished.insert(id, fragments);
            return None;
        }
        let Fragments {
            ip_headers,
            datagram,
        } = fragments;
        let checksum = match (word(&datagram, 6), outer.header.checksum(&datagram)) {
            (0, _) => Checksum::Absent,
            (_, 0) => Checksum::Right,
            _ => Checksum::Wrong,
        };
        output.packet = datagram[UDP_LEN..].into();
        output.outer = Some(Outer {
            ip_headers,
            udp: [0, 2, 4].map(|at| word(&datagram, at)),
            checksum,
            spoke: None,
        });
        Some(output)
    }
}

fn is_for_peer(header: &Header) -> bool {
    header.protocol == UDP && Net::Endpoints.contains(header.destination)
}

/// Linux picks a random ID and flow label for the packets that it originates.
pub fn clear_random_fields(packet: &mut [u8]) {
    let ip = wire::parse(packet);
    let own = ip.filter(|ip| is_gateway(ip.header.source) || is_from_port_forward(ip).is_some());
    if let Some(header) = own.map(|ip| ip.header) {
        clear_id(packet, &header);
        if header.source.is_ipv6() {
            packet[1] &= 0xf0;
            packet[2..4].fill(0);
        }
    }
}

/// NAT rewrites the source of an ICMP error about a forwarded packet to the packet's destination.
fn is_from_port_forward(ip: &wire::Parsed) -> Option<()> {
    let quoted = wire::parse(ip.payload.get(8..)?)?;
    let port = word(quoted.payload.get(..4)?, 2);
    let is_error = ip.header.protocol == wire::icmp_of(ip.header.family())
        && ip.header.source == quoted.header.destination;
    (is_error && rules::is_forwarded(ip.header.source, port)).then_some(())
}

fn clear_id(packet: &mut [u8], header: &Header) {
    wire::edit_header(packet, |bytes| bytes[id_field(header)].fill(0));
}

fn id_field(header: &Header) -> Range<usize> {
    match (header.source.is_ipv4(), header.fragment) {
        (true, _) => 4..6,
        (false, Some(_)) => 44..48,
        (false, None) => 0..0,
    }
}
