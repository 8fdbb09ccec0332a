//! The seeded stream of inputs.

use tightwire_protocol::data;
use tightwire_tests::network::Family;
use tightwire_tests::{Tunnel, UdpPath};

use super::dice::Dice;
use super::envelope::{Envelope, Quirk};
use super::framing::Framing;
use super::packets::{self, Usual};
use super::plan::{GATEWAY, HOSTS, Net, Port, SECOND_ADDRESS, Spoke};
use super::setups::Setup;

pub struct Input {
    pub arrival: Arrival,
    pub oddities: Vec<&'static str>,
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
        envelope: Envelope,
    },
}

pub struct Stream<'a> {
    setup: &'a Setup,
    dice: Dice,
    ways: [UdpPath; 2],
}

impl<'a> Stream<'a> {
    pub fn new(setup: &'a Setup) -> Self {
        Self {
            setup,
            dice: Dice::new(setup.seed),
            ways: Spoke::BOTH.map(|spoke| spoke.first_path(setup.dialled_port)),
        }
    }

    fn plain(&mut self, port: Port, family: Family, sources: &[Net]) -> Arrival {
        let usual = Usual {
            sources,
            destinations: self.setup.from_ports_to,
        };
        let packet = packets::varied(&mut self.dice, family, &usual);
        let framing = self.dice.odd(10, Framing::ODD).unwrap_or(Framing::USUAL);
        let frame = framing.frame(port, family, &packet);
        Arrival::Plain { port, frame }
    }

    fn odd_inside(&mut self, spoke: Spoke, family: Family) -> Arrival {
        let mut sources = vec![spoke.site()];
        if self.setup.is_full_tunnel && spoke == Spoke::A {
            sources.push(Net::Internet);
        }
        let usual = Usual {
            sources: &sources,
            destinations: self.setup.from_peers_to,
        };
        let mut plaintext = packets::varied(&mut self.dice, family, &usual);
        let length = plaintext.len();
        let paddings = [
            ("no padding", (length, 0)),
            ("much padding", (length + 100, 0)),
            ("padding of ones", (length + 7, 0xff)),
        ];
        let usual = (data::padded_len(length, Tunnel::MTU), 0);
        let (length, filler) = self.dice.odd(10, &paddings).unwrap_or(usual);
        plaintext.resize(length, filler);
        Arrival::Sealed {
            spoke,
            plaintext,
            envelope: self.envelope(spoke),
        }
    }

    fn odd_outside(&mut self, spoke: Spoke, family: Family) -> Arrival {
        let mut envelope = self.envelope(spoke);
        match self.dice.odd(25, Framing::ODD) {
            Some(framing) => envelope.framing = framing,
            None => envelope.quirk = self.dice.odd(100, Quirk::ALL),
        }
        Arrival::Sealed {
            spoke,
            plaintext: packets::plain(&mut self.dice, family, spoke.site(), Net::Lan),
            envelope,
        }
    }

    fn envelope(&mut self, spoke: Spoke) -> Envelope {
        let dice = &mut self.dice;
        let path = &mut self.ways[spoke as usize];
        if let Some(family) = dice.odd(2, &Family::BOTH.map(|family| ("roams", family))) {
            let from = Net::Endpoints.host(family, dice.pick(&HOSTS));
            let to = Net::Wan.host(family, dice.pick(&[GATEWAY, SECOND_ADDRESS]));
            path.from = (from, dice.word().max(1)).into();
            path.to = (to, self.setup.dialled_port).into();
        }
        Envelope {
            tos: dice.pick(&[0, 0, 0xb8]) | dice.below(4) as u8,
            id: dice.word(),
            ..Envelope::usual(*path)
        }
    }
}

impl Iterator for Stream<'_> {
    type Item = Input;

    fn next(&mut self) -> Option<Input> {
        let (family, spoke) = (self.dice.pick(&Family::BOTH), self.dice.pick(&Spoke::BOTH));
        let arrival = match self.dice.below(100) {
            0..42 => self.plain(Port::Lan, family, &[Net::Lan, Net::Lan, Net::BehindLan]),
            42..47 => self.plain(Port::Wan, family, &[Net::Wan, Net::Internet]),
            47..88 => self.odd_inside(spoke, family),
            _ => self.odd_outside(spoke, family),
        };
        let oddities = self.dice.take_oddities();
        Some(Input { arrival, oddities })
    }
}
