//! Seeded TCP and UDP flows that last long enough to be offloaded.
//!
//! A flow's ends react to what kernel WireGuard has delivered. So a server answers to the
//! translated addresses, and nobody acknowledges a segment that a rule has dropped.

use std::net::SocketAddr;

use tightwire_tests::Tunnel;
use tightwire_tests::network::Family;

use super::addresses::{GATEWAY, HOSTS, Net, Port, Spoke};
use super::connection::{Connection, Segment};
use super::output::Output;
use super::packets::PORTS;
use super::random::Random;
use super::wire::{self, DESTINATION_OPTIONS, Header, TCP, UDP, set_word};

/// Each flow has a source port of its own, counted from here, so that NAT never draws one.
pub const FIRST_PORT: u16 = 20_000;
/// The TTL and the DSCP that some packets of each flow have, for rules to select.
pub const LOW_TTL: u8 = 5;
pub const EXPEDITED: u8 = 46;
/// Marks the packets of a connection that has taken over an open conntrack entry.
pub const INHERITED_ENTRY: &str = "inherited entry";
const CONCURRENT_FLOWS: usize = 4;
/// A flow gives up after this many packets in a row have not arrived. An offload needs fewer.
const MAX_LOSSES: usize = 8;

/// The networks of a client and of its server.
const ENDS: [(Net, Net); 10] = [
    (Net::SiteA, Net::Lan),
    (Net::SiteA, Net::Internet),
    (Net::SiteA, Net::SiteB),
    (Net::SiteB, Net::Lan),
    (Net::SiteB, Net::BehindLan),
    (Net::SiteB, Net::Internet),
    (Net::Lan, Net::SiteA),
    (Net::Lan, Net::SiteB),
    (Net::BehindLan, Net::SiteA),
    (Net::Internet, Net::Wan),
];

/// Where a host's packets reach the gateway.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Port(Port),
    Peer(Spoke),
}

#[derive(Clone, Copy, PartialEq)]
enum Anomaly {
    LastHop,
    Options,
    Fragments,
    NoChecksum,
    BadChecksum,
    From(Place),
}

const ANOMALIES: &[(&str, Anomaly)] = &[
    ("TTL 1", Anomaly::LastHop),
    ("options", Anomaly::Options),
    ("fragments", Anomaly::Fragments),
    ("no checksum", Anomaly::NoChecksum),
    ("bad checksum", Anomaly::BadChecksum),
    (
        "known tuple on the LAN",
        Anomaly::From(Place::Port(Port::Lan)),
    ),
    (
        "known tuple on the WAN",
        Anomaly::From(Place::Port(Port::Wan)),
    ),
    ("known tuple from A", Anomaly::From(Place::Peer(Spoke::A))),
    ("known tuple from B", Anomaly::From(Place::Peer(Spoke::B))),
];

pub struct FlowPacket {
    pub place: Place,
    pub family: Family,
    pub bytes: Vec<u8>,
    pub is_invalid_segment: bool,
}

#[derive(Default)]
pub struct Flows {
    flows: Vec<Flow>,
    started: u16,
    /// The fragments that are still to be sent, last first.
    fragments: Vec<FlowPacket>,
    /// The flow whose packet was sent last, with its sender and its TCP segment.
    in_flight: Option<(usize, usize, Option<Segment>)>,
}

struct Flow {
    /// The client and the server.
    ends: [End; 2],
    transport: Transport,
    packets_left: usize,
    losses: usize,
    /// An earlier connection with the same tuple has left its conntrack entry open.
    inherits_entry: bool,
}

enum Transport {
    Tcp(Connection),
    Udp { is_two_way: bool, has_arrived: bool },
}

/// A host, and the flow's addresses as that host sees them.
#[derive(Clone, Copy)]
struct End {
    place: Place,
    own: SocketAddr,
    other: SocketAddr,
}

impl Flows {
    /// Abandons all flows.
    pub fn clear(&mut self) {
        self.flows.clear();
    }

    pub fn next_packet(&mut self, random: &mut Random) -> FlowPacket {
        if let Some(fragment) = self.fragments.pop() {
            return fragment;
        }
        self.flows.retain_mut(|flow| flow.goes_on(random));
        while self.flows.len() < CONCURRENT_FLOWS {
            self.flows
                .push(Flow::new(random, FIRST_PORT + self.started));
            self.started += 1;
        }
        let index = random.below(self.flows.len());
        let flow = &mut self.flows[index];
        let (sender, segment, header, transport) = flow.send(random);
        if flow.inherits_entry {
            random.note(INHERITED_ENTRY);
        }
        let is_invalid_segment = segment.is_some_and(|it| it.is_invalid);
        let anomaly = random.anomaly(if is_invalid_segment { 0 } else { 6 }, ANOMALIES);
        let place = match anomaly {
            Some(Anomaly::From(place)) => place,
            _ => flow.ends[sender].place,
        };
        let is_acceptable = !is_invalid_segment
            && place == flow.ends[sender].place
            && !matches!(anomaly, Some(Anomaly::BadChecksum | Anomaly::NoChecksum));
        self.in_flight = is_acceptable.then_some((index, sender, segment));
        let family = header.family();
        let packets = packets(header, transport, anomaly).into_iter().rev();
        self.fragments.extend(packets.map(|bytes| FlowPacket {
            place,
            family,
            bytes,
            is_invalid_segment,
        }));
        self.fragments.pop().expect("there is a packet")
    }

    /// Takes kernel WireGuard's outputs for the last input.
    pub fn observe(&mut self, outputs: &[Output]) {
        if self.is_between_fragments() {
            return;
        }
        if let Some((index, sender, segment)) = self.in_flight.take() {
            self.flows[index].receive(sender, segment, outputs);
        }
    }

    pub fn is_between_fragments(&self) -> bool {
        !self.fragments.is_empty()
    }
}

impl Flow {
    fn new(random: &mut Random, port: u16) -> Self {
        let (family, (from, to)) = (random.pick(&Family::BOTH), random.pick(&ENDS));
        let client = (from.host(family, random.pick(&HOSTS)), port).into();
        let (host, port) = match to {
            // The rules may have port forwards for these two cases.
            Net::Wan => (GATEWAY, PORTS[3]),
            Net::Lan | Net::SiteB if random.percent(25) => (HOSTS[1], PORTS[3]),
            _ => (random.pick(&HOSTS), random.pick(&PORTS)),
        };
        let server = (to.host(family, host), port).into();
        let end = |net, own, other| End {
            place: place_of(net),
            own,
            other,
        };
        let transport = match random.below(4) {
            0 | 1 => Transport::Tcp(Connection::new(random)),
            kind => Transport::Udp {
                is_two_way: kind == 2,
                has_arrived: false,
            },
        };
        Self {
            ends: [end(from, client, server), end(to, server, client)],
            transport,
            packets_left: lifetime(random),
            losses: 0,
            inherits_entry: false,
        }
    }

    /// Closes a connection whose time is up. Some connections then open again with the same tuple.
    fn goes_on(&mut self, random: &mut Random) -> bool {
        match &mut self.transport {
            _ if self.losses >= MAX_LOSSES => false,
            Transport::Tcp(connection) if self.packets_left == 0 => {
                connection.close(random);
                if connection.is_closed() && random.percent(30) && !connection.leaves_reset_entry()
                {
                    self.inherits_entry = connection.falls_silent();
                    (*connection, self.packets_left) = (Connection::new(random), lifetime(random));
                }
                !connection.is_closed()
            }
            _ => self.packets_left > 0,
        }
    }

    /// Returns the sender, its TCP segment, the IP header and what follows that header.
    fn send(&mut self, random: &mut Random) -> (usize, Option<Segment>, Header, Vec<u8>) {
        let is_ending = self.packets_left == 0;
        self.packets_left = self.packets_left.saturating_sub(1);
        // The longest payloads make packets on either side of the tunnel's MTU.
        let length = match random.below(10) {
            0 => Tunnel::MTU - 80 + random.below(60),
            1 | 2 => random.below(1300),
            _ => random.below(200),
        };
        let (sender, segment) = match &mut self.transport {
            Transport::Tcp(connection) => {
                let segment = connection.next_segment(random, length, is_ending);
                (segment.sender, Some(segment))
            }
            Transport::Udp {
                is_two_way: true,
                has_arrived: true,
            } => (random.below(2), None),
            Transport::Udp { .. } => (0, None),
        };
        let End { own, other, .. } = self.ends[sender];
        let mut header = Header::new(own.ip(), other.ip(), self.protocol());
        (header.id, header.dont_fragment) = (random.word(), random.percent(70));
        header.ttl = if random.percent(8) { LOW_TTL } else { 64 };
        header.tos = random.pick(&[0, 0, 0, 0, 0, EXPEDITED << 2]) | random.below(4) as u8;
        let mut bytes = match segment {
            Some(segment) => segment.to_bytes(random, own.port(), other.port()),
            None => header.udp(own.port(), other.port(), &random.bytes(length)),
        };
        header.set_checksum(&mut bytes);
        (sender, segment, header, bytes)
    }

    fn receive(&mut self, sender: usize, segment: Option<Segment>, outputs: &[Output]) {
        // A rule that rejects the packet answers with an ICMP error or a reset.
        let mut receivers = outputs
            .iter()
            .filter_map(|it| receiver(it, self.protocol()));
        let receiver = receivers.find(|end| end.own != self.ends[sender].own);
        let Some(receiver) = receiver else {
            self.losses += 1;
            return;
        };
        self.losses = 0;
        if sender == 0 {
            self.ends[1] = receiver;
        }
        match &mut self.transport {
            Transport::Tcp(connection) => connection.deliver(segment.expect("TCP has segments")),
            Transport::Udp { has_arrived, .. } => *has_arrived = true,
        }
    }

    fn protocol(&self) -> u8 {
        match self.transport {
            Transport::Tcp(_) => TCP,
            Transport::Udp { .. } => UDP,
        }
    }
}

/// The number of a flow's packets.
fn lifetime(random: &mut Random) -> usize {
    40 + random.below(80)
}

fn place_of(net: Net) -> Place {
    match net {
        Net::SiteA => Place::Peer(Spoke::A),
        Net::SiteB => Place::Peer(Spoke::B),
        Net::Lan | Net::BehindLan => Place::Port(Port::Lan),
        _ => Place::Port(Port::Wan),
    }
}

/// Returns one packet, or its fragments.
fn packets(mut header: Header, mut bytes: Vec<u8>, anomaly: Option<Anomaly>) -> Vec<Vec<u8>> {
    let field = header.checksum_field().expect("TCP and UDP have checksums");
    match (anomaly, header.family()) {
        (Some(Anomaly::LastHop), _) => header.ttl = 1,
        (Some(Anomaly::Options), Family::V4) => header.options = &[1, 1, 1, 0],
        (Some(Anomaly::Options), Family::V6) => {
            header.options = &[DESTINATION_OPTIONS, 0, 1, 4, 0, 0, 0, 0]
        }
        (Some(Anomaly::Fragments), _) if bytes.len() > 64 => {
            header.dont_fragment = false;
            return header.fragments(&bytes, (bytes.len() / 2).next_multiple_of(8));
        }
        (Some(Anomaly::NoChecksum), _) => set_word(&mut bytes, field, 0),
        (Some(Anomaly::BadChecksum), _) => bytes[field] ^= 1,
        _ => {}
    }
    vec![header.packet(&bytes)]
}

/// The host that gets this output, if the output starts a segment or datagram of this protocol.
fn receiver(output: &Output, protocol: u8) -> Option<End> {
    let ip = wire::parse(&output.packet)?;
    let [other, own] = ip.ends()?;
    (ip.transport()?.0.protocol == protocol).then(|| End {
        place: match output.outer.as_ref().and_then(|outer| outer.spoke) {
            Some(spoke) => Place::Peer(spoke),
            None => Place::Port(output.port),
        },
        own,
        other,
    })
}
