//! What a saved state restores, under the same file and under an edited one.

use std::time::Duration;

use tightwire_protocol::{PresharedKey, PrivateKey};

use super::*;

fn key(byte: u8) -> PublicKey {
    PublicKey::from_bytes([byte; 32])
}

fn peer(number: u8) -> config::Peer {
    config::Peer {
        name: None,
        public_key: key(number),
        preshared_key: Some(PresharedKey::from_bytes([number; 32])),
        endpoint: Some(config::Endpoint::Address(address(number))),
        allowed_ips: vec![format!("10.0.{number}.0/24").parse().unwrap()],
        persistent_keepalive: None,
    }
}

fn address(number: u8) -> SocketAddr {
    ([192, 0, 2, number], 51820).into()
}

pub fn file() -> config::Tunnel {
    config::Tunnel {
        private_key: Some(PrivateKey::from_bytes([8; 32])),
        peers: vec![peer(1), peer(2)],
        ..crate::blank_tunnel("wg0")
    }
}

/// The first peer has roamed, the second was removed, and a third was added.
fn state() -> State {
    let live = |(number, at)| PeerSnapshot {
        settings: peer(number),
        endpoint: Some(address(at)),
        latest_handshake: Duration::ZERO,
        rx_bytes: 0,
        tx_bytes: 0,
    };
    let live = Snapshot {
        private_key: file().private_key,
        listen_port: 40000,
        mark: None,
        peers: [(1, 101), (3, 3)].map(live).into(),
    };
    State::of(&file(), live, |peer| *peer == key(1))
}

fn added(number: u8) -> PeerChange {
    Settings::of(&peer(number)).into_change(key(number))
}

fn everything() -> Recovery {
    Recovery {
        change: Change {
            listen_port: Some(40000),
            mark: Some(0),
            peers: vec![added(3), PeerChange::removal(key(2))],
            ..Change::default()
        },
        endpoints: vec![(key(1), address(101), true), (key(3), address(3), false)],
    }
}

#[test]
fn under_the_same_file_everything_comes_back() {
    assert_eq!(state().recover(&file()), Some(everything()));
}

#[test]
fn version_1_is_read() {
    let state: State = json::parse(include_bytes!("version-1.json")).unwrap();
    assert_eq!(state.recover(&file()), Some(everything()));
}

#[test]
fn no_key_of_the_file_is_repeated() {
    let text = serde_json::to_string(&state()).unwrap();
    assert!(!text.contains(&*file().private_key.unwrap().to_base64()));
    assert_eq!(text.matches("preshared_key").count(), 1, "{text}");
}

#[test]
fn an_edit_of_the_file_wins() {
    let mut edited = file();
    edited.listen_port = Some(7);
    edited.peers.remove(0);
    edited.peers[0].allowed_ips = peer(3).allowed_ips;
    let reclaimed = PeerChange::new(key(2)).with_prefixes(&peer(3).allowed_ips);
    let recovery = Recovery {
        change: Change {
            peers: vec![added(3), reclaimed],
            ..Change::default()
        },
        endpoints: vec![(key(3), address(3), false)],
    };
    assert_eq!(state().recover(&edited), Some(recovery));
}

#[test]
fn a_tunnel_with_another_key_inherits_nothing() {
    let mut other = file();
    other.private_key = Some(PrivateKey::from_bytes([16; 32]));
    assert_eq!(state().recover(&other), None);
}

#[test]
fn a_clean_stop_keeps_the_endpoints_and_the_port_but_no_change() {
    let kept = state().without_changes(&file()).unwrap();
    let second = PeerChange::new(key(2)).with_prefixes(&peer(2).allowed_ips);
    let mut expected = everything();
    expected.change.peers = vec![second];
    assert_eq!(kept.recover(&file()), Some(expected));
}
