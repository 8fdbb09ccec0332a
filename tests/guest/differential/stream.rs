//! The seeded stream of inputs.

use tightwire_protocol::data;
use tightwire_tests::network::Family;
use tightwire_tests::{Tunnel, UdpPath};

use super::addresses::{GATEWAY, HOSTS, Net, Port, SECOND_ADDRESS, Spoke};
use super::framing::Framing;
use super::outer_packet::{OuterAnomaly, OuterPacket};
use super::packets::{self, Usual};
use super::random::Random;
use super::setups::Setup;

pub struct Input {
    pub arrival: Arrival,
    pub anomalies: Vec<&'static str>,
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

pub struct Stream<'a> {
    setup: &'a Setup,
    random: Random,
    paths: [UdpPath; 2],
}

impl<'a> Stream<'a> {
    pub fn new(setup: &'a Setup) -> Self {
        Self {
            setup,
            random: Random::new(setup.seed),
            paths: Spoke::BOTH.map(|spoke| spoke.first_path(setup.endpoint_port)),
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

impl Iterator for Stream<'_> {
    type Item = Input;

    fn next(&mut self) -> Option<Input> {
        let (family, spoke) = (
            self.random.pick(&Family::BOTH),
            self.random.pick(&Spoke::BOTH),
        );
        let arrival = match self.random.below(100) {
            0..42 => self.plain(Port::Lan, family, &[Net::Lan, Net::Lan, Net::BehindLan]),
            42..47 => self.plain(Port::Wan, family, &[Net::Wan, Net::Internet]),
            47..88 => self.anomalous_inner(spoke, family),
            _ => self.anomalous_outer(spoke, family),
        };
        let anomalies = self.random.take_anomalies();
        Some(Input { arrival, anomalies })
    }
}
