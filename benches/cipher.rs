//! Batch seal and open on each back end, against aws-lc-rs packet by packet.
//!
//! Packets lie in frames as they do in the engine, and stay in the cache. Both sides work in place.

mod support;

use std::time::Duration;

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use criterion::{Criterion, Throughput};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt, SeedableRng};
use tightwire_crypto::{Backend, Cipher, Job, Key, MAX_BATCH, TAG_LEN};

use crate::support::{RatioTable, Sample};

const FRAME_LEN: usize = 2048;

/// The driver's headroom and an Ethernet header.
const TEXT_START: usize = 256 + 14;

/// Seven, four and one of the IP packets of 40, 576 and 1420 bytes, padded to 16.
const IMIX: &[usize] = &[48, 48, 48, 48, 48, 48, 48, 576, 576, 576, 576, 1424];

/// Different batches in turn, so that the branch predictor cannot learn one order of lengths.
const LAYOUTS: usize = 64;

struct Case {
    name: &'static str,
    lengths: &'static [usize],
    packets: usize,
    keys: usize,
}

const CASES: [Case; 9] = [
    Case::full("48 B", &[48]),
    Case::full("128 B", &[128]),
    Case::full("576 B", &[576]),
    Case::full("IMIX", IMIX),
    Case::full("1424 B", &[1424]),
    Case {
        keys: MAX_BATCH,
        ..Case::full("48 B, 64 keys", &[48])
    },
    Case {
        keys: MAX_BATCH,
        ..Case::full("IMIX, 64 keys", IMIX)
    },
    Case {
        packets: 4,
        ..Case::full("IMIX, 4 packets", IMIX)
    },
    Case {
        packets: 1,
        ..Case::full("IMIX, 1 packet", IMIX)
    },
];

impl Case {
    const fn full(name: &'static str, lengths: &'static [usize]) -> Case {
        Case {
            name,
            lengths,
            packets: MAX_BATCH,
            keys: 1,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Seal,
    Open,
}

#[derive(Clone)]
#[repr(align(2048))]
struct Frame([u8; FRAME_LEN]);

impl Frame {
    fn message(&mut self, len: usize) -> &mut [u8] {
        &mut self.0[TEXT_START..][..len + TAG_LEN]
    }
}

/// One case on one implementation: a back end, or else the bare library.
struct Workload {
    cipher: Option<Cipher>,
    /// For each frame, which of `keys` it has.
    key_indices: Vec<usize>,
    keys: Vec<(Key, LessSafeKey)>,
    frames: Vec<Frame>,
    layouts: Vec<Vec<usize>>,
    packets: usize,
    turn: usize,
}

impl Workload {
    /// Equal cases get equal keys, texts and lengths.
    fn new(case: &Case, backend: Option<Backend>) -> Workload {
        let mut rng = StdRng::seed_from_u64(1);
        let keys = (0..case.keys).map(|_| {
            let bytes = rng.random();
            let key = UnboundKey::new(&CHACHA20_POLY1305, &bytes as &[u8; 32]).unwrap();
            (Key::new(&bytes), LessSafeKey::new(key))
        });
        let keys = keys.collect();
        let mut frames = vec![Frame([0; FRAME_LEN]); MAX_BATCH];
        frames
            .iter_mut()
            .for_each(|frame| rng.fill_bytes(&mut frame.0));
        let mut length = || *case.lengths.choose(&mut rng).unwrap();
        Workload {
            cipher: backend.map(|backend| Cipher::with_backend(backend).unwrap()),
            key_indices: (0..MAX_BATCH).map(|i| i % case.keys).collect(),
            keys,
            frames,
            layouts: (0..LAYOUTS)
                .map(|_| (0..MAX_BATCH).map(|_| length()).collect())
                .collect(),
            packets: case.packets,
            turn: 0,
        }
    }

    /// Times one operation on all frames. Opening needs sealed packets, and makes them off the clock.
    fn sample(&mut self, operation: Operation) -> Sample {
        self.turn += 1;
        if operation == Operation::Open {
            self.run(Operation::Seal);
        }
        Sample::of(MAX_BATCH, || self.run(operation))
    }

    fn run(&mut self, operation: Operation) {
        let lengths = &self.layouts[self.turn % LAYOUTS];
        let first_counter = (self.turn * MAX_BATCH) as u64;
        let mut packets = (self.frames.iter_mut().zip(lengths).zip(&self.key_indices))
            .zip(first_counter..)
            .map(|(((frame, &len), &key), counter)| (&self.keys[key], counter, frame.message(len)));
        let Some(cipher) = &mut self.cipher else {
            return packets
                .for_each(|(key, counter, message)| bare(operation, &key.1, counter, message));
        };
        for _ in 0..MAX_BATCH / self.packets {
            let batch = packets.by_ref().take(self.packets);
            let jobs = batch.map(|(key, counter, message)| Job::in_place(&key.0, counter, message));
            match operation {
                Operation::Seal => cipher.seal(jobs),
                Operation::Open => {
                    assert_eq!(cipher.open(jobs).count_ones() as usize, self.packets)
                }
            }
        }
    }
}

fn bare(operation: Operation, key: &LessSafeKey, counter: u64, message: &mut [u8]) {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_le_bytes());
    let nonce = Nonce::assume_unique_for_key(nonce);
    if operation == Operation::Open {
        key.open_in_place(nonce, Aad::empty(), message).unwrap();
    } else {
        let (text, room) = message.split_last_chunk_mut::<TAG_LEN>().unwrap();
        let tag = key.seal_in_place_separate_tag(nonce, Aad::empty(), text);
        room.copy_from_slice(tag.unwrap().as_ref());
    }
}

fn assert_same_output(case: &Case, backend: Backend, operation: Operation) {
    let [mut ours, mut theirs] = [Some(backend), None].map(|backend| Workload::new(case, backend));
    for _ in 0..LAYOUTS {
        ours.sample(operation);
        theirs.sample(operation);
        let same = ours
            .frames
            .iter()
            .zip(&theirs.frames)
            .all(|(a, b)| a.0 == b.0);
        assert!(same, "{backend} differs from aws-lc-rs on {}", case.name);
    }
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(300))
        .sample_size(20)
        .nresamples(10_000)
        .configure_from_args();
    let mut table = RatioTable::new("aws-lc-rs");
    let contenders = || Backend::available().map(Some).chain([None]);
    for (verb, operation) in [("seal", Operation::Seal), ("open", Operation::Open)] {
        let mut group = criterion.benchmark_group(verb);
        group.throughput(Throughput::Elements(MAX_BATCH as u64));
        for (backend, case) in
            contenders().flat_map(|backend| CASES.iter().map(move |case| (backend, case)))
        {
            let name = backend.map_or("aws-lc-rs", Backend::name);
            let mut workload = Workload::new(case, backend);
            // A filter on the command line selects the table's rows too.
            let mut is_selected = false;
            group.bench_function(format!("{name}/{}", case.name), |bencher| {
                is_selected = true;
                bencher.iter_custom(|turns| {
                    (0..turns).map(|_| workload.sample(operation).elapsed).sum()
                });
            });
            if let Some(backend) = backend.filter(|_| is_selected) {
                assert_same_output(case, backend, operation);
                let mut library = Workload::new(case, None);
                table.compare(
                    format!("{verb} {name} {}", case.name),
                    || library.sample(operation),
                    || workload.sample(operation),
                );
            }
        }
    }
    criterion.final_summary();
    println!("\n{table}");
}
