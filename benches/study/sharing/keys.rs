//! Compares a batch that borrows its keys with one that clones or copies a key for each packet.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tightwire_benches::{Progress, Quartiles};
use tightwire_crypto::{Cipher, Job, Key, MAX_BATCH};
use zeroize::Zeroizing;

use super::{ROUNDS, TRIAL_TIME, ZEROED_MESSAGES};
use crate::report::{Axis, Basis, Study};

const METHODS: [&str; 4] = [
    "Referred to",
    "Reference counted",
    "Bytes copied",
    "Key copied",
];
const PEERS: [(usize, &str); 2] = [(1, "1"), (10_000, "10,000")];
/// The length of the random sequence of peers, which is a whole number of batches.
const PACKETS: usize = 1 << 16;

struct Peer {
    bytes: [u8; 32],
    key: Arc<Key>,
}

pub fn run(study: &mut Study) -> Result<()> {
    let title = "Keys in a batch of 64, at 48 B";
    let mut table =
        Basis::InMemory.table("sharing-keys", title, Axis::Names("Peers"), "ns a packet");
    let mut progress = Progress::new("Keys", PEERS.len() * ROUNDS);
    for (count, label) in PEERS {
        let peer = |bytes| Peer {
            bytes,
            key: Arc::new(Key::new(&bytes)),
        };
        let peers: Vec<_> = (0..count).map(|_| peer(rand::random())).collect();
        let packets: Vec<_> = (0..PACKETS)
            .map(|_| &peers[rand::random_range(..count)])
            .collect();
        let round = |_| {
            progress.step(format_args!("peers: {label}"));
            [
                measure(&packets, |peer| &*peer.key, |key| key),
                measure(&packets, |peer| Arc::clone(&peer.key), |key| key),
                measure(
                    &packets,
                    |peer| (Zeroizing::new(peer.bytes), &*peer.key),
                    |it| it.1,
                ),
                measure(&packets, |peer| Key::new(&peer.bytes), |key| key),
            ]
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        for (index, method) in METHODS.into_iter().enumerate() {
            let times = Quartiles::of(rounds.iter().map(|round| round[index]));
            table.add(method, format!("peers: {label}"), times);
        }
    }
    drop(progress);
    table.note(
        "One thread. \"Bytes copied\" copies and wipes 32 bytes, which is the least that a copy \
         can cost. \"Key copied\" makes a key that the cipher can use, which allocates.",
    );
    study.publish(&table)
}

/// The nanoseconds per packet when a batch holds the result of `take` for each packet.
fn measure<'a, T>(
    packets: &[&'a Peer],
    take: impl Fn(&'a Peer) -> T,
    key: impl Fn(&T) -> &Key,
) -> f64 {
    let (mut cipher, mut messages) = (Cipher::new(), ZEROED_MESSAGES);
    let (mut held, mut sealed, start) = (Vec::with_capacity(MAX_BATCH), 0, Instant::now());
    for batch in packets
        .chunks(MAX_BATCH)
        .cycle()
        .take_while(|_| start.elapsed() < TRIAL_TIME)
    {
        held.extend(batch.iter().map(|peer| take(peer)));
        let jobs = black_box(&held).iter().zip(&mut messages).zip(sealed..);
        cipher.seal(jobs.map(|((held, text), counter)| Job::in_place(key(held), counter, text)));
        held.clear();
        sealed += MAX_BATCH as u64;
    }
    start.elapsed().as_nanos() as f64 / sealed as f64
}
