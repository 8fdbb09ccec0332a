//! Input that no peer would send.

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};
use tightwire_protocol::data::Header;

use crate::sim::*;

#[test]
fn a_wrong_length_or_a_reserved_byte_is_malformed() {
    let mut sim = Sim::new();
    let mut count = 0;
    for (kind, right_len) in [(1, 148), (2, 92), (3, 64)] {
        let mut message = vec![0; 65_535];
        message[0] = kind;
        for len in (0..200).chain([65_535]).filter(|&len| len != right_len) {
            sim.inject(B, addr(A), &message[..len]);
            count += 1;
        }
        for reserved in 1..4 {
            let mut message = message[..right_len].to_vec();
            message[reserved] = 1;
            sim.inject(B, addr(A), &message);
            count += 1;
        }
    }
    assert_eq!(sim.counter(B, "handshake_malformed"), count);
    assert!(sim.wire.is_empty());
}

#[test]
fn garbage_is_counted_and_gets_no_answer() {
    let mut sim = Sim::new();
    sim.send(A);
    sim.run_until(1_000);
    let mut samples: Vec<_> = sim.wire.drain(..).map(|sent| sent.bytes).collect();
    let live_index = &samples[1][4..8];
    samples.push([&[3, 0, 0, 0], live_index, &[0; 56]].concat());

    let mut rng = StdRng::seed_from_u64(3);
    let mut handshakes = 0;
    for _ in 0..20_000 {
        let mut message = samples[rng.random_range(0..samples.len())].clone();
        match rng.random_range(0..4) {
            0 => message.resize(rng.random_range(0..3_000), 0),
            1 => rng.fill_bytes(&mut message[4..]),
            2 => message[0] = rng.random_range(0..6),
            _ => {
                let byte = rng.random_range(0..message.len());
                message[byte] ^= 1 << rng.random_range(0..8);
            }
        }
        if matches!(message.len(), 92 | 148) && rng.random_bool(0.2) {
            repair_mac1(&mut message, public_key(B));
        }
        handshakes += u64::from(Header::parse(&message).is_none());
        sim.inject(B, address("198.51.100.1:9"), &message);
    }

    let drops = sim.nodes[B].tunnel.counters().drops();
    assert_eq!(drops.map(|(_, count)| count).sum::<u64>(), handshakes);
    assert!(sim.wire.is_empty());
    assert_eq!(sim.endpoint(B).remote(), addr(A));
    sim.send(A);
    sim.run_until(2_000);
    assert_eq!(sim.nodes[B].delivered, [0, 1]);
}
