//! The seeded stream of inputs.

use std::collections::HashSet;
use std::net::SocketAddr;

use tightwire_protocol::data;
use tightwire_tests::network::Family;
use tightwire_tests::{Tunnel, UdpPath};

use super::addresses::{GATEWAY, HOSTS, Net, Port, SECOND_ADDRESS, Spoke};
use super::flows::{FlowPacket, Flows, Place};
use super::framing::Framing;
use super::outer_packet::{OuterAnomaly, OuterPacket};
use super::packets::{self, Usual};
use super::random::Random;
use super::setups::Setup;
use super::wire::{self, ETHERNET_LEN};

pub struct Input {
    pub arrival: Arrival,
    pub anomalies: Vec<&'static str>,
    /// The input is a flow's TCP segment that is far outside the window or has impossible flags.
    pub is_invalid_segment: bool,
}

#[derive(Clone)]
pub enum Arrival {
    Plain {
        port: Port,
        frame: Vec<u8>,
    },
    Sealed {
        spoke: Spoke,
        plaintext: Vec<u8>,
        outer: OuterPacket,
    },
}

impl Arrival {
    /// What follows the Ethernet header, or the plaintext.
    pub fn packet(&self) -> &[u8] {
        match self {
            Self::Plain { frame, .. } => &frame[ETHERNET_LEN..],
            Self::Sealed { plaintext, .. } => plaintext,
        }
    }
}

pub struct Stream<'a> {
    setup: &'a Setup,
    random: Random,
    paths: [UdpPath; 2],
    pub flows: Flows,
    /// The source and destination of each unrelated input so far.
    tuples: HashSet<[SocketAddr; 2]>,
}

impl<'a> Stream<'a> {
    pub fn new(setup: &'a Setup) -> Self {
        Self {
            setup,
            random: Random::new(setup.seed),
            paths: Spoke::BOTH.map(|spoke| spoke.first_path(setup.endpoint_port)),
            flows: Flows::default(),
            tuples: HashSet::new(),
        }
    }

    pub fn next_input(&mut self) -> Input {
        let is_of_flow = self.flows.is_between_fragments()
            || (self.setup.flow_percent > 0 && self.random.percent(self.setup.flow_percent));
        let packet = is_of_flow.then(|| self.flows.next_packet(&mut self.random));
        Input {
            is_invalid_segment: packet.as_ref().is_some_and(|it| it.is_invalid_segment),
            arrival: match packet {
                Some(packet) => self.of_flow(packet),
                None => self.unrelated(),
            },
            anomalies: self.random.take_anomalies(),
        }
    }

    fn of_flow(&mut self, mut packet: FlowPacket) -> Arrival {
        match packet.place {
            Place::Port(port) => {
                let frame = Framing::USUAL.frame(port, packet.family, &packet.bytes);
                Arrival::Plain { port, frame }
            }
            Place::Peer(spoke) => {
                let length = data::padded_len(packet.bytes.len(), Tunnel::MTU);
                packet.bytes.resize(length, 0);
                Arrival::Sealed {
                    spoke,
                    plaintext: packet.bytes,
                    outer: self.outer(spoke),
                }
            }
        }
    }

    /// A packet that answers a masqueraded one without NAT's address would start a flow that clashes
    /// with the first, and NAT would draw its port at random. So under rules, no input answers another.
    fn unrelated(&mut self) -> Arrival {
        loop {
            let arrival = self.any();
            let ends = wire::parse(arrival.packet()).and_then(|ip| ip.ends());
            let Some([from, to]) = ends.filter(|_| self.setup.has_rules()) else {
                return arrival;
            };
            if !self.tuples.contains(&[to, from]) {
                self.tuples.insert([from, to]);
                return arrival;
            }
            self.random.take_anomalies();
        }
    }

    fn any(&mut self) -> Arrival {
        let (family, spoke) = (
            self.random.pick(&Family::BOTH),
            self.random.pick(&Spoke::BOTH),
        );
        match self.random.below(100) {
            0..42 => self.plain(Port::Lan, family, &[Net::Lan, Net::Lan, Net::BehindLan]),
            42..47 => self.plain(Port::Wan, family, &[Net::Wan, Net::Internet]),
            47..88 => self.anomalous_inner(spoke, family),
            _ => self.anomalous_outer(spoke, family),
        }
    }

    fn plain(&mut self, port: Port, family: Family, sources: &[Net]) -> Arrival {
        let usual = Usual {
            sources,
            destinations: self.setup.from_ports_to,
        };
        let packet = packets::varied(&mut self.random, family, &usual);
        let framing = self
            .random
            .anomaly(10, Framing::ANOMALOUS)
            .unwrap_or(Framing::USUAL);
        let frame = framing.frame(port, family, &packet);
        Arrival::Plain { port, frame }
    }

    fn anomalous_inner(&mut self, spoke: Spoke, family: Family) -> Arrival {
        let mut sources = vec![spoke.site()];
        if self.setup.is_full_tunnel && spoke == Spoke::A {
            sources.push(Net::Internet);
        }
        let usual = Usual {
            sources: &sources,
            destinations: self.setup.from_peers_to,
        };
        let mut plaintext = packets::varied(&mut self.random, family, &usual);
        let length = plaintext.len();
        let paddings = [
            ("no padding", (length, 0)),
            ("much padding", (length + 100, 0)),
            ("padding of ones", (length + 7, 0xff)),
        ];
        let usual = (data::padded_len(length, Tunnel::MTU), 0);
        let (length, filler) = self.random.anomaly(10, &paddings).unwrap_or(usual);
        plaintext.resize(length, filler);
        Arrival::Sealed {
            spoke,
            plaintext,
            outer: self.outer(spoke),
        }
    }

    fn anomalous_outer(&mut self, spoke: Spoke, family: Family) -> Arrival {
        let mut outer = self.outer(spoke);
        match self.random.anomaly(25, Framing::ANOMALOUS) {
            Some(framing) => outer.framing = framing,
            None => outer.anomaly = self.random.anomaly(100, OuterAnomaly::ALL),
        }
        // A marker in an offloaded outer flow would overtake this message, and be answered on the LAN.
        if self.setup.has_rules() && outer.anomaly == Some(OuterAnomaly::LanSource) {
            self.random.take_anomalies();
            outer.anomaly = None;
        }
        Arrival::Sealed {
            spoke,
            plaintext: packets::plain(&mut self.random, family, spoke.site(), Net::Lan),
            outer,
        }
    }

    fn outer(&mut self, spoke: Spoke) -> OuterPacket {
        let random = &mut self.random;
        let path = &mut self.paths[spoke as usize];
        if let Some(family) = random.anomaly(2, &Family::BOTH.map(|family| ("roams", family))) {
            let from = Net::Endpoints.host(family, random.pick(&HOSTS));
            let to = Net::Wan.host(family, random.pick(&[GATEWAY, SECOND_ADDRESS]));
            path.from = (from, random.word().max(1)).into();
            path.to = (to, self.setup.endpoint_port).into();
        }
        OuterPacket {
            tos: random.pick(&[0, 0, 0xb8]) | random.below(4) as u8,
            id: random.word(),
            ..OuterPacket::usual(*path)
        }
    }
}
