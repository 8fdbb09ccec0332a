//! Compares batch seal and open on each back end with aws-lc-rs, which works packet by packet.
//!
//! Packets lie in frames as they do in the data plane, and stay in the cache. Both sides work in
//! place. In a row's name, `x16` means batches of 16 packets.

use std::time::Duration;

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use criterion::{Criterion, Throughput};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt, SeedableRng};
use tightwire_benches::{RatioTable, Sample};
use tightwire_crypto::{Backend, Cipher, Job, Key, MAX_BATCH, TAG_LEN};

/// A jumbo packet takes several consecutive frames.
const FRAME_LEN: usize = 2048;

/// The packet follows the driver's headroom and an Ethernet header.
const TEXT_START: usize = 256 + 14;

/// IP packets of 40, 576 and 1420 bytes in the ratio 7:4:1, padded to multiples of 16.
const IMIX: &[usize] = &[48, 48, 48, 48, 48, 48, 48, 576, 576, 576, 576, 1424];

/// This many different batches alternate, so that the branch predictor cannot learn one order of
/// lengths.
const LAYOUTS: usize = 64;

const LENGTHS: [(&str, &[usize]); 6] = [
    ("48 B", &[48]),
    ("128 B", &[128]),
    ("576 B", &[576]),
    ("IMIX", IMIX),
    ("1424 B", &[1424]),
    ("8928 B", &[8928]),
];

/// Batches of five and nine packets leave the most SIMD lanes of Poly1305 idle.
const BATCH_SIZES: [usize; 6] = [MAX_BATCH, 16, 9, 5, 3, 1];

/// Mostly ACKs, and now and then a jumbo packet that is the only long one in its batch.
const RARE_JUMBO: [usize; 16] = {
    let mut lengths = [48; 16];
    lengths[0] = 8928;
    lengths
};

struct Case {
    name: String,
    lengths: &'static [usize],
    packets: usize,
    keys: usize,
}

fn cases() -> Vec<Case> {
    let case = |(name, lengths): (&str, &'static [usize]), packets, keys| Case {
        name: match keys {
            1 => format!("{name} x{packets}"),
            _ => format!("{name} x{packets}, {keys} keys"),
        },
        lengths,
        packets,
        keys,
    };
    let grid = BATCH_SIZES
        .into_iter()
        .flat_map(|packets| LENGTHS.map(|lengths| case(lengths, packets, 1)));
    grid.chain([
        case(("48 B", &[48]), MAX_BATCH, MAX_BATCH),
        case(("IMIX", IMIX), MAX_BATCH, MAX_BATCH),
        case(("rare jumbo", &RARE_JUMBO), 16, 1),
    ])
    .collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Seal,
    Open,
}

/// One case on one implementation: a back end, or else the bare library.
struct Workload {
    cipher: Option<Cipher>,
    /// Each frame's index in `keys`.
    key_indices: Vec<usize>,
    keys: Vec<(Key, LessSafeKey)>,
    memory: Vec<u8>,
    frame_len: usize,
    layouts: Vec<Vec<usize>>,
    packets: usize,
    iteration: usize,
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
        let longest = case.lengths.iter().max().unwrap();
        let frame_len = (TEXT_START + longest + TAG_LEN).next_multiple_of(FRAME_LEN);
        // The frames make up a whole number of batches.
        let frame_count = MAX_BATCH / case.packets * case.packets;
        let mut length = || *case.lengths.choose(&mut rng).unwrap();
        let layouts = (0..LAYOUTS)
            .map(|_| (0..frame_count).map(|_| length()).collect())
            .collect();
        let mut workload = Workload {
            cipher: backend.map(|backend| Cipher::with_backend(backend).unwrap()),
            key_indices: (0..frame_count).map(|i| i % case.keys).collect(),
            keys,
            memory: vec![0; frame_count * frame_len + FRAME_LEN],
            frame_len,
            layouts,
            packets: case.packets,
            iteration: 0,
        };
        rng.fill_bytes(aligned(&mut workload.memory));
        workload
    }

    fn frame_count(&self) -> usize {
        self.key_indices.len()
    }

    /// Times one operation on all frames. To open packets, it first seals them, which is not timed.
    fn sample(&mut self, operation: Operation) -> Sample {
        self.iteration += 1;
        if operation == Operation::Open {
            self.run(Operation::Seal);
        }
        Sample::of(self.frame_count(), || self.run(operation))
    }

    fn run(&mut self, operation: Operation) {
        let lengths = &self.layouts[self.iteration % LAYOUTS];
        let first_counter = (self.iteration * MAX_BATCH) as u64;
        let frames = aligned(&mut self.memory).chunks_exact_mut(self.frame_len);
        let mut packets = (frames.zip(lengths).zip(&self.key_indices))
            .zip(first_counter..)
            .map(|(((frame, &len), &key), counter)| {
                let message = &mut frame[TEXT_START..][..len + TAG_LEN];
                (&self.keys[key], counter, message)
            });
        let Some(cipher) = &mut self.cipher else {
            return packets.for_each(|(key, counter, message)| {
                run_library(operation, &key.1, counter, message)
            });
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

/// The aligned frames in `memory`, which is one frame longer than they are.
fn aligned(memory: &mut [u8]) -> &mut [u8] {
    let (start, len) = (memory.as_ptr().align_offset(FRAME_LEN), memory.len());
    &mut memory[start..][..len - FRAME_LEN]
}

fn run_library(operation: Operation, key: &LessSafeKey, counter: u64, message: &mut [u8]) {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_le_bytes());
    let nonce = Nonce::assume_unique_for_key(nonce);
    if operation == Operation::Open {
        key.open_in_place(nonce, Aad::empty(), message).unwrap();
    } else {
        let (text, tag_space) = message.split_last_chunk_mut::<TAG_LEN>().unwrap();
        let tag = key.seal_in_place_separate_tag(nonce, Aad::empty(), text);
        tag_space.copy_from_slice(tag.unwrap().as_ref());
    }
}

fn assert_same_output(case: &Case, backend: Backend, operation: Operation) {
    let [mut ours, mut theirs] = [Some(backend), None].map(|backend| Workload::new(case, backend));
    for _ in 0..LAYOUTS {
        ours.sample(operation);
        theirs.sample(operation);
        let same = aligned(&mut ours.memory) == aligned(&mut theirs.memory);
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
    let cases = cases();
    // The portable back end is the library itself, so it has rows only where there is no other.
    let backends = Backend::available()
        .filter(|&backend| backend != Backend::Portable || backend == Backend::best());
    let contenders: Vec<_> = backends.map(Some).chain([None]).collect();
    for (verb, operation) in [("seal", Operation::Seal), ("open", Operation::Open)] {
        let mut group = criterion.benchmark_group(verb);
        for (backend, case) in contenders
            .iter()
            .flat_map(|&backend| cases.iter().map(move |case| (backend, case)))
        {
            let name = backend.map_or("aws-lc-rs", Backend::name);
            let mut workload = Workload::new(case, backend);
            group.throughput(Throughput::Elements(workload.frame_count() as u64));
            // A filter on the command line selects the table's rows too.
            let mut is_selected = false;
            group.bench_function(format!("{name}/{}", case.name), |bencher| {
                is_selected = true;
                bencher.iter_custom(|iterations| {
                    (0..iterations)
                        .map(|_| workload.sample(operation).elapsed)
                        .sum()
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
