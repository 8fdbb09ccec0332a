//! Packets that must be dropped, each under its own counter and without effect.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Range;

use tightwire_tests::network::{Family, Host};
use tightwire_tests::rig::{DATA, Network, Setup, message_type, wait_for_status};
use tightwire_tests::traffic::{Pipe, Tap, UdpFrame};
use tightwire_tests::{Gateway, PeerStatus, Status};

const GENUINE: &[u8] = b"a genuine packet of some length";
const RECEIVER: Range<usize> = 4..8;
const COUNTER: Range<usize> = 8..16;

/// A working tunnel, and a tap on its WAN.
struct Fixture {
    gateway: Gateway,
    network: Network,
    wan: Tap,
}

impl Fixture {
    fn all() -> impl Iterator<Item = Self> {
        Setup::PATHS_AND_FAMILIES.into_iter().map(|setup| {
            let (network, gateway) = setup.connect();
            Self {
                wan: network.wan_tap(),
                gateway,
                network,
            }
        })
    }

    /// A data message that the gateway has just accepted.
    fn capture(&self) -> UdpFrame {
        self.wan.drain().unwrap();
        self.network.inbound(Family::V4).carry(GENUINE).unwrap();
        let ours = self.network.near.outside(self.network.setup.outer).address;
        let is_it = |frame: &UdpFrame| {
            let is_data =
                message_type(frame) == Some(DATA) && frame.payload.len() > GENUINE.len() + 32;
            frame.destination.ip() == ours && is_data
        };
        self.wan.find(is_it).unwrap()
    }

    /// Injects `frames` from a port that the peer does not have, to show that they cause no roaming.
    fn assert_injected_are_dropped(&self, cause: &str, frames: Vec<UdpFrame>) {
        self.assert_dropped(cause, frames.len() as u64, || {
            for mut frame in frames {
                frame.source.set_port(4444);
                self.wan.inject(&frame).unwrap();
            }
        });
    }

    /// `send` moves the counter `cause` by `count` and no other, and delivers nothing.
    fn assert_dropped(&self, cause: &str, count: u64, send: impl FnOnce()) {
        let lan = Tap::open(&self.network.near.host_link).unwrap();
        let before = self.gateway.status().unwrap();
        send();
        let dropped = wait_for_status(&self.gateway, "the drops to be counted", |status| {
            status.drops_since(&before).values().sum::<u64>() >= count
        });
        let endpoints = |status: &Status| status.peers.iter().map(|peer| peer.endpoint).collect();
        let (now, earlier): (Vec<_>, Vec<_>) = (endpoints(&dropped), endpoints(&before));
        assert_eq!(now, earlier);

        // The session still works, and whatever was let through would be ahead of this packet.
        self.network
            .inbound(Family::V4)
            .carry(b"afterwards")
            .unwrap();
        assert_eq!(lan.find(|_| true).unwrap().payload, b"afterwards");
        let after = self.gateway.status().unwrap();
        assert_eq!(after.drops_since(&before), BTreeMap::from([(cause, count)]));
        assert_eq!(after.handshakes.completed, 1);
    }
}

fn changed(original: &UdpFrame, change: impl FnOnce(&mut Vec<u8>)) -> UdpFrame {
    let mut frame = original.clone();
    change(&mut frame.payload);
    frame
}

/// Sets a counter so far ahead that the replay window, if it moved, would refuse the real peer.
fn with_unused_counter(frame: &UdpFrame) -> UdpFrame {
    changed(frame, |message| {
        message[COUNTER].copy_from_slice(&1_000_000u64.to_le_bytes())
    })
}

#[test]
fn replayed_packets_are_dropped() {
    for fixture in Fixture::all() {
        let (older, newest) = (fixture.capture(), fixture.capture());
        fixture.assert_injected_are_dropped("replay", vec![newest.clone(), older, newest]);
    }
}

#[test]
fn forged_packets_are_dropped() {
    for fixture in Fixture::all() {
        let moved = with_unused_counter(&fixture.capture());
        let last = moved.payload.len() - 1;
        let forgeries = vec![
            changed(&moved, |message| message[COUNTER.end] ^= 1),
            changed(&moved, |message| message[last] ^= 0x80),
            changed(&moved, |message| message.truncate(last)),
            // This forgery has the length of a keepalive.
            changed(&moved, |message| message.truncate(32)),
            moved,
        ];
        fixture.assert_injected_are_dropped("bad_tag", forgeries);
    }
}

#[test]
fn truncated_packets_are_dropped() {
    for fixture in Fixture::all() {
        let whole = with_unused_counter(&fixture.capture());
        let truncated = (4..32).map(|length| changed(&whole, |message| message.truncate(length)));
        fixture.assert_injected_are_dropped("truncated", truncated.collect());
    }
}

#[test]
fn packets_for_an_unknown_session_are_dropped() {
    for fixture in Fixture::all() {
        let known = fixture.capture();
        let unknown = RECEIVER.map(|byte| changed(&known, |message| message[byte] ^= 0x40));
        fixture.assert_injected_are_dropped("unknown_index", unknown.collect());
    }
}

/// Adds the address `source` to the far host, and sends from it.
fn assert_source_is_refused(fixture: &Fixture, family: Family, source: IpAddr) {
    let network = &fixture.network;
    network.far.host_link.add_address(source.into()).unwrap();
    let spoofer = Host {
        namespace: network.far.host.clone(),
        address: source,
    };
    let pipe = Pipe::open(&spoofer, &network.near.host(family)).unwrap();
    let before = fixture.gateway.status().unwrap().peers[0].source_not_allowed;
    fixture.assert_dropped("source_not_allowed", 2, || {
        pipe.send(b"spoofed").unwrap();
        pipe.send(b"spoofed again").unwrap();
    });

    // The sender is blamed, and not a peer that may own the address.
    let status = fixture.gateway.status().unwrap();
    let refusals = |peer: &PeerStatus| (peer.source_not_allowed, peer.last_refused_source);
    let (sender, others) = status.peers.split_first().unwrap();
    assert_eq!(refusals(sender), (before + 2, Some(source)));
    assert!(others.iter().all(|peer| refusals(peer) == (0, None)));
    let shown = fixture
        .gateway
        .command(&["show", &status.name])
        .unwrap()
        .stdout;
    let parts = [
        format!(" {},", before + 2),
        source.to_string(),
        "`allowed_ips`".into(),
    ];
    let says_all = |line: &str| parts.iter().all(|part| line.contains(part));
    assert!(shown.lines().any(says_all), "{shown}");
}

#[test]
fn packets_from_a_source_of_no_peer_are_dropped() {
    for fixture in Fixture::all() {
        for family in Family::BOTH {
            let source = fixture.network.far.wan_address(family, 30).addr();
            assert_source_is_refused(&fixture, family, source);
        }
    }
}

/// The sender's own prefix covers the address too, but the longest match decides.
#[test]
fn packets_from_a_source_of_another_peer_are_dropped() {
    for setup in Setup::BOTH_PATHS {
        let mut network = setup.network();
        network.add_peer(2, Family::V4);
        let nested = Family::BOTH.map(|family| network.far.lan_address(family, 20).addr());
        network.ours.peers[1]
            .allowed_ips
            .extend(nested.map(ipnet::IpNet::from));

        let gateway = network.start();
        network.warm_up(&gateway);
        let fixture = Fixture {
            wan: network.wan_tap(),
            gateway,
            network,
        };
        for (family, source) in Family::BOTH.into_iter().zip(nested) {
            assert_source_is_refused(&fixture, family, source);
        }
    }
}
