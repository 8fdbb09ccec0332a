//! Fuzz targets: datagrams, and keys as text.

use std::net::SocketAddr;
use std::time::Duration;

use tightwire_fuzz::{fuzz, take};

use crate::data::{self, Header};
use crate::primitives::{MAC_LEN, hash, mac};
use crate::{Action, Endpoint, Instant, PeerConfig, PeerId, PrivateKey, PublicKey, Tunnel};

fn private_key(side: u8) -> PrivateKey {
    PrivateKey::from_bytes([side + 1; 32])
}

fn address(side: u8) -> SocketAddr {
    ([192, 0, 2, side], 51820).into()
}

/// A tunnel that has sent an initiation, and that initiation, which is the same on every call.
fn initiator(side: u8, other: PublicKey) -> (Tunnel, Vec<u8>) {
    let (now, mut tunnel) = (
        Instant::default(),
        Tunnel::new(private_key(side), [side; 32]),
    );
    tunnel.set_wall_clock(now, Duration::from_secs(1_700_000_000));
    let peer = PeerConfig {
        public_key: other,
        preshared_key: None,
        endpoint: Some(address(1 - side)),
        persistent_keepalive: None,
    };
    tunnel.add_peer(now, PeerId(0), peer).unwrap();
    tunnel.initiate(now, PeerId(0));
    let initiation = sent(&mut tunnel).unwrap();
    (tunnel, initiation)
}

fn sent(tunnel: &mut Tunnel) -> Option<Vec<u8>> {
    let message = |action| match action {
        Action::Send { message, .. } => Some(message.to_vec()),
        _ => None,
    };
    (std::iter::from_fn(|| tunnel.poll_action()).filter_map(message)).last()
}

fn deliver(tunnel: &mut Tunnel, message: &[u8]) {
    let from = Endpoint::new(address(9), None);
    tunnel.handle_datagram(Instant::default(), from, message);
    while tunnel.process_handshakes(Instant::default(), 1) {}
}

fn drops(tunnel: &Tunnel) -> u64 {
    tunnel.counters().drops().map(|(_, count)| count).sum()
}

/// The input's first byte says whether to fix mac1, which needs only our public key.
#[test]
fn messages() {
    let keys = [0, 1].map(|side| private_key(side).public_key());
    let ((mut ours, our_initiation), (mut theirs, initiation)) =
        (initiator(0, keys[1]), initiator(1, keys[0]));
    deliver(&mut theirs, &our_initiation);
    let response = sent(&mut theirs).unwrap();
    let forged_cookie = [&[3, 0, 0, 0], &our_initiation[4..8], &[7; 56]].concat();
    let keepalive = [&[4, 0, 0, 0], &response[4..8], &[7; 24]].concat();
    let samples = [&initiation, &response, &forged_cookie, &keepalive];
    let samples = samples.map(|message| [&[1], &message[..]].concat());
    let mac1_key = hash(&[b"mac1----", keys[0].as_bytes()]);

    fuzz(5000, &samples, |mut input| {
        let [fixes_mac1] = take(&mut input);
        if let Some(header) = Header::parse(input) {
            assert!(data::is_data(input) && input.starts_with(&header.to_bytes()));
            return true;
        }
        let mut message = input.to_vec();
        if fixes_mac1 != 0 && matches!(message.len(), 92 | 148) {
            let (covered, macs) = message.split_at_mut(input.len() - 2 * MAC_LEN);
            macs[..MAC_LEN].copy_from_slice(&mac(&mac1_key, &[covered]));
        }
        // Noise covers neither the sender's index nor the MACs.
        let is_like = |sample: &[u8]| {
            let covered = 8..sample.len() - 2 * MAC_LEN;
            (message.len(), message.first_chunk::<4>()) == (sample.len(), sample.first_chunk())
                && message[covered.clone()] == sample[covered]
        };
        let before = drops(&ours);
        deliver(&mut ours, &message);
        if drops(&ours) == before {
            assert!(is_like(&initiation) || is_like(&response));
            ours = initiator(0, keys[1]).0;
            return true;
        }
        assert_eq!(drops(&ours), before + 1);
        assert!(ours.poll_action().is_none(), "garbage has had an effect");
        matches!(message.len(), 64 | 92 | 148)
    });
}

#[test]
fn keys() {
    let samples = [0, 1].map(|side| private_key(side).public_key().to_base64());
    fuzz(20_000, &samples, |input| {
        let text = String::from_utf8_lossy(input);
        let key = text.parse::<PrivateKey>();
        key.map(|key| assert_eq!(*key.to_base64(), text)).is_ok()
    });
}
