//! Replays exchanges recorded with wireguard-go. The other tests connect this crate to itself, so
//! they would miss a mistake that both sides share.
//!
//! Our private key was 32 bytes of 1, wireguard-go's of 2, and the preshared key of 3.

use tightwire_crypto::{Cipher, Job, Key};

use crate::cookie::{CookieChecker, CookieGenerator};
use crate::data::{HEADER_LEN, Header};
use crate::keys::KeyExchange;
use crate::message::{CookieReply, Initiation, Response};
use crate::noise::{Identified, Initiator, Remote};
use crate::timestamp::Timestamp;
use crate::{Instant, Message, PresharedKey, PrivateKey};

const NOW: Instant = Instant::from_nanos(0);

fn bytes(hex: &str) -> Vec<u8> {
    let byte = |i| u8::from_str_radix(&hex[i..i + 2], 16).unwrap();
    (0..hex.len()).step_by(2).map(byte).collect()
}

fn message(hex: &str) -> Message {
    Message::parse(&bytes(hex)).unwrap().1
}

fn key(bytes: &[u8]) -> KeyExchange {
    KeyExchange::new(&PrivateKey::from_bytes(bytes.try_into().unwrap()))
}

fn parties() -> (KeyExchange, Remote) {
    let local = key(&[1; 32]);
    let preshared_key = Some(PresharedKey::from_bytes([3; 32]));
    let remote = Remote::new(&local, key(&[2; 32]).public_key, preshared_key);
    (local, remote)
}

/// Decrypts the timestamp in our initiation, with wireguard-go's private key.
fn timestamp_in(message: &Message) -> Timestamp {
    let (responder, initiation) = (key(&[2; 32]), Initiation::read(message));
    let sender = Identified::open(&responder, &initiation).unwrap();
    let remote = Remote::new(&responder, sender.public_key, None);
    sender.verify(&remote, &initiation).unwrap().1
}

fn opens(key: &[u8; 32], hex: &str) -> bool {
    let mut message = bytes(hex);
    let (key, counter) = (Key::new(key), Header::parse(&message).unwrap().counter);
    Cipher::new().open([Job::in_place(&key, counter, &mut message[HEADER_LEN..])]) == 1
}

#[test]
fn we_initiate_as_wireguard_go_expects() {
    const EPHEMERAL: &str = "\
        70d85d5945a412edd3f7f247e42f99bb73a867f09dcbb288a67b4501f05fde67";
    const INITIATION: &str = "\
        01000000630ec21d5c6d8fe8bcf67c0047375ef28b7392aa3869e075a0cc7a4c2c228b407c235d383dce71c5\
        bf027ac09613d85bc406a06c050acc38ffd3694ba5220d92f022b21f72a54c82b3ad97a1c12dcfffc4e475c6\
        3d80b8e19338a7f67d55a7f059f8d19e56a1abf2febd1742862be0fc5348b4fda796b15fcccc85e670215f08\
        00000000000000000000000000000000";
    const RESPONSE: &str = "\
        020000005d3346b0630ec21da97f35c8b8d00cb6552a99a6e711b7a98a4fc90f26be501e5c4446ce60275868\
        3d5b94a2616b12ce2d87799694026fcb299efe1220c613078e0ae559f7f03140000000000000000000000000\
        00000000";
    const OUR_DATA: &str = "\
        040000005d3346b0000000000000000085a7bc48984e85e28cf39f381712cd5df22fd4bbb9c292814909079d\
        ef99b49581b83ee020e140c9cb5036c688d87698";
    const THEIR_DATA: &str = "\
        04000000630ec21d0000000000000000b421cd8f6ef773b61fb7f62cbfb7a6addb99cf2f6aa76fe9ffe4d62c\
        ed5e1b97eb8d37b4c21ac87b2ed8f04ac70d9763";

    let (local, remote) = parties();
    let recorded = message(INITIATION);
    let timestamp = timestamp_in(&recorded);
    let ephemeral = key(&bytes(EPHEMERAL));
    let (initiator, initiation) =
        Initiator::start(&local, &remote, ephemeral, recorded.sender(), timestamp).unwrap();
    let mut ours = initiation.write();
    CookieGenerator::default().add_macs(NOW, &remote.public_key, &mut ours);
    assert_eq!(*ours, *recorded);

    let response = message(RESPONSE);
    assert!(CookieChecker::new(&local.public_key).has_valid_mac1(&response));
    let response = Response::read(&response);
    assert_eq!(response.receiver, initiation.sender);
    let keys = initiator.finish(&local, &remote, &response).unwrap();
    assert!(opens(&keys.send, OUR_DATA) && opens(&keys.receive, THEIR_DATA));
}

#[test]
fn we_respond_as_wireguard_go_expects() {
    const EPHEMERAL: &str = "\
        a0a90a02d2594fc2737474a858c996451fcfd288266ad24ecca66e7f404d794a";
    const INITIATION: &str = "\
        010000004e349e2621d8e2f32cab283834913237feab48b56a169ee36b0997c196210000165a3816360c8203\
        76ac485382f7e2558b7ab982cc8c317515e8ab8d4fa3901f6b2f5edd35b545374f771f1ff121087db59eca7c\
        5a358b853ee91a33efa3178b447f05bbf25af4e6cd7d9f6d187c4ee15389ce36b4a5d9f7223a84e9d754c24c\
        00000000000000000000000000000000";
    const RESPONSE: &str = "\
        02000000e97361ca4e349e2681adddfbb5c7ef12d0ff1c5d59e12cf41242c72488029e24feb13a0d06cc6b04\
        4b86ceb5b3b54c87a1359b6315492db3567649655ba7ed9aa92256d7b00fdf32000000000000000000000000\
        00000000";
    const OUR_DATA: &str = "\
        040000004e349e26000000000000000030b35ea059531a03a4c0ca6b81d67ef43004258fe9de628167d570f3\
        3ecbaf48f57ae8ef8a9019fd7d1662df1c61dbee";
    const THEIR_DATA: &str = "\
        04000000e97361ca01000000000000002fedc9a13c435c013a02907b92782d06af2b318091a76bdfb0b32742\
        4c18f7c187899b0a6a3ab0cc1bfaf2d1ebfafa03";

    let (local, remote) = parties();
    let initiation = Initiation::read(&message(INITIATION));
    let sender = Identified::open(&local, &initiation).unwrap();
    assert_eq!(sender.public_key, remote.public_key);
    let (responder, _) = sender.verify(&remote, &initiation).unwrap();

    let (recorded, ephemeral) = (message(RESPONSE), key(&bytes(EPHEMERAL)));
    let (keys, response) = responder
        .respond(&remote, &initiation, ephemeral, recorded.sender())
        .unwrap();
    let mut ours = response.write();
    CookieGenerator::default().add_macs(NOW, &remote.public_key, &mut ours);
    assert_eq!(*ours, *recorded);
    assert!(opens(&keys.send, OUR_DATA) && opens(&keys.receive, THEIR_DATA));
}

/// Plays wireguard-go's part in an exchange in which it took our cookie.
#[test]
fn we_use_a_cookie_as_wireguard_go_does() {
    const FIRST: &str = "\
        01000000d4fc85dac9b076aa8b04abd79f185fbb5a268e550051e5a87a0d3960a20793a7a6ec041ee1f38c4a\
        fd2284235ef4b7eedd61d55da6f32d4a897aa5710f057c468643127a15d7836de23307e74d27075db22c4a43\
        c4600bd72f33abdf7a0948c7c9e37e7ee9c520527d72859275f2fa75da7e522d9ce9123ffb2e6c97af9161f1\
        00000000000000000000000000000000";
    const REPLY: &str = "\
        03000000d4fc85da3409b9114b059d8c0204d05997ce0496c8876912b66309e1ccf21a201806b4d9b77e7eb5\
        10de8eecf596a86ca712c65a6a03657a9b69bcb3";
    const SECOND: &str = "\
        010000002c0769fd67615a5c5996695108365ea01e9070bafcfe61f327aaaa2051f9b4d540f7e4657137bd79\
        1ae6fc49593a810ee46d030d0d8d7635c14a5c5fbb8c78dd645c4f90da80121fc79248b6e1f7e810f8f818a2\
        f1ec3df962ee0ce49f35029bf6aa28b5af2dc4cfeec91c49c32211a0f87c8e5246ffe89076c702e5183e679d\
        8682b7467cd0d20e47a4a58f99c842d9";

    let replier = key(&[1; 32]).public_key;
    let mut generator = CookieGenerator::default();
    let send_like = |generator: &mut CookieGenerator, recorded: Message| {
        let mut ours = Initiation::read(&recorded).write();
        generator.add_macs(NOW, &replier, &mut ours);
        assert_eq!(*ours, *recorded);
    };
    send_like(&mut generator, message(FIRST));
    generator
        .store(NOW, &replier, &CookieReply::read(&message(REPLY)))
        .unwrap();
    send_like(&mut generator, message(SECOND));
}
