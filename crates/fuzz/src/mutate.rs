//! Mutates samples for the seeded fuzzer. Some mutations suit binary formats, and some suit text.

use std::ops::Range;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

/// Boundary values of integers and prefix lengths, and delimiters of tokens and lines.
const WORDS: &str = "|0|1|-1|32|33|128|129|255|256|65535|65536|4294967296|18446744073709551615|\
    0x|off|true|\"|'|\\|#|=|,|:|/|[|]|{|}| |\n|\r|\0|\x1b|é|\u{feff}|\u{202e}";

pub fn one_of(samples: &[&[u8]], rng: &mut StdRng) -> Vec<u8> {
    let mut bytes = samples.choose(rng).expect("a target has samples").to_vec();
    for _ in 0..rng.random_range(1..=3) {
        let donor = samples[rng.random_range(0..samples.len())];
        mutate(&mut bytes, donor, rng);
    }
    bytes
}

fn mutate(bytes: &mut Vec<u8>, donor: &[u8], rng: &mut StdRng) {
    let unit = *Unit::ALL.choose(rng).unwrap();
    let place = unit.within(bytes, rng);
    let borrowed = &donor[unit.within(donor, rng)];
    let at = rng.random_range(0..bytes.len().max(1));
    match (rng.random_range(0..10), bytes.get_mut(at)) {
        (0, Some(byte)) => *byte ^= 1 << rng.random_range(0..8),
        (1, Some(byte)) => *byte = rng.random::<u8>() >> rng.random_range(0..8),
        (2, Some(byte)) => *byte = byte.wrapping_add_signed(rng.random_range(-8..=8)),
        (3, _) => bytes[place].fill(if rng.random() { 0 } else { 0xff }),
        (4, _) => bytes.truncate(place.end),
        (5, _) => drop(bytes.drain(place)),
        (6, _) => drop(bytes.splice(place, borrowed.iter().copied())),
        (7, _) => drop(bytes.splice(place.end..place.end, borrowed.iter().copied())),
        _ => {
            let words = Vec::from_iter(WORDS.split('|'));
            bytes.splice(place, words.choose(rng).unwrap().bytes());
        }
    }
}

#[derive(Clone, Copy)]
enum Unit {
    Bytes,
    Word,
    Line,
}

impl Unit {
    const ALL: [Unit; 3] = [Unit::Bytes, Unit::Word, Unit::Line];

    fn within(self, bytes: &[u8], rng: &mut StdRng) -> Range<usize> {
        let at = rng.random_range(0..=bytes.len());
        let around = |is_inside: fn(&&u8) -> bool| {
            let before = bytes[..at].iter().rev().take_while(is_inside).count();
            at - before..at + bytes[at..].iter().take_while(is_inside).count()
        };
        match self {
            Unit::Bytes => at..bytes.len().min(at + rng.random_range(0..=4)),
            Unit::Word => around(|byte| byte.is_ascii_alphanumeric() || **byte == b'_'),
            Unit::Line => {
                let line = around(|byte| **byte != b'\n');
                line.start..bytes.len().min(line.end + 1)
            }
        }
    }
}
