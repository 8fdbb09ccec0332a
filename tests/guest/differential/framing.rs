//! Variations of a packet's Ethernet framing.

use tightwire_tests::network::Family;

use super::addresses::{GATEWAY, Port, ROUTERS};
use super::wire::{self, ethertype, set_word, word};

#[derive(Clone, Copy)]
pub struct Framing(fn(&mut Vec<u8>));

impl Framing {
    pub const USUAL: Self = Self(|_| ());
    pub const ANOMALOUS: &[(&str, Self)] = &[
        (
            "Ethernet padding",
            Self(|frame| frame.resize(frame.len().max(60), 0)),
        ),
        ("trailer", Self(|frame| frame.extend([0xee; 5]))),
        (
            "long trailer",
            Self(|frame| frame.resize(frame.len().max(1514), 0xee)),
        ),
        ("foreign MAC", Self(|frame| frame[5] = 0x77)),
        ("broadcast MAC", Self(|frame| frame[..6].fill(0xff))),
        (
            "multicast MAC",
            Self(|frame| frame[..6].copy_from_slice(&[0x33, 0x33, 0, 0, 0, 1])),
        ),
        ("priority tag", Self(|frame| tag(frame, 0x8100, 0xa000))),
        ("foreign VLAN", Self(|frame| tag(frame, 0x8100, 30))),
        ("service VLAN", Self(|frame| tag(frame, 0x88a8, 30))),
        ("other family's ethertype", Self(swap_ethertype)),
        ("ARP's ethertype", Self(|frame| set_word(frame, 12, 0x0806))),
        (
            "MPLS's ethertype",
            Self(|frame| set_word(frame, 12, 0x8847)),
        ),
        (
            "length for an ethertype",
            Self(|frame| set_word(frame, 12, 46)),
        ),
    ];

    /// Builds a frame from the port's first router to the gateway.
    pub fn frame(self, port: Port, family: Family, packet: &[u8]) -> Vec<u8> {
        let (to, from) = (port.mac(GATEWAY), port.mac(ROUTERS[0]));
        let mut frame = wire::frame(to, from, ethertype(family), packet);
        self.0(&mut frame);
        frame
    }
}

fn tag(frame: &mut Vec<u8>, kind: u16, control: u16) {
    frame.splice(12..12, wire::words(&[kind, control]));
}

fn swap_ethertype(frame: &mut Vec<u8>) {
    let other = word(frame, 12) ^ ethertype(Family::V4) ^ ethertype(Family::V6);
    frame.splice(12..14, other.to_be_bytes());
}
