//! Fuzz target: every back end against the chacha20poly1305 crate.

use tightwire_fuzz::{fuzz, take};

use super::*;

/// The input is a key, and then for each packet its options, length and counter, and the pattern
/// of its text.
#[test]
fn batches() {
    let sample = |lengths: &[u16], options: fn(u8) -> u8| {
        let packet = |(&len, at): (&u16, u8)| {
            let [low, high] = len.to_le_bytes();
            [options(at), low, high, at, 0, 0, 0, 0, 0, 0, 0, at, 0xff]
        };
        let packets = lengths.iter().zip(0..).flat_map(packet);
        Vec::from_iter([7; 32].into_iter().chain(packets))
    };
    let samples = [
        sample(&[48; 9], |_| 0),
        sample(&[0, 1, 16, 63, 64, 65, 576, 1420], |at| at % 8),
        sample(&[17; MAX_BATCH], |at| at % 2),
    ];
    let mut ciphers = ciphers();
    fuzz(1000, &samples, |mut input| {
        let key: [u8; 32] = take(&mut input);
        let keys = [0, 1, 2, 3].map(|it| key.map(|byte| byte ^ it));
        let mut packets = Vec::new();
        while !input.is_empty() && packets.len() < MAX_BATCH {
            let [options] = take(&mut input);
            let len = usize::from(u16::from_le_bytes(take(&mut input))) % 2100;
            let counter = u64::from_le_bytes(take(&mut input));
            let pattern: [u8; 2] = take(&mut input);
            let (key, in_place) = (usize::from(options >> 1 & 3), options & 1 != 0);
            let plain = pattern.into_iter().cycle().take(len).collect();
            let mut packet = Packet::new(&keys, key, counter, in_place, plain);
            packet.is_forged = options >= 0xc0;
            let byte = counter as usize % packet.sealed.len();
            packet.sealed[byte] ^= u8::from(packet.is_forged) << (options >> 3 & 7);
            packets.push(packet);
        }
        let keys = keys.iter().map(Key::new).collect();
        let trial = Trial { keys, packets };
        trial.check(&mut ciphers, Vec::into_boxed_slice);
        trial.packets.iter().all(|packet| !packet.is_forged)
    });
}
