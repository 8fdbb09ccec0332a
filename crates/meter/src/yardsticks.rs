//! The baselines that the engine's times are compared with.

use std::hint::black_box;
use std::time::Instant;

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use tightwire_crypto::{Cipher, Job, Key, TAG_LEN};
use tightwire_dataplane::BATCH;
use tightwire_dataplane::geometry::RX_RING;
use tightwire_protocol::data::padded_len;

use crate::Direction;
use crate::network::MTU;

/// Padded payloads with room for their tags, close together and with nothing around them.
pub struct Payloads {
    messages: Vec<Vec<u8>>,
    library_key: LessSafeKey,
    key: Key,
    cipher: Cipher,
}

impl Payloads {
    pub fn new(lengths: &[usize]) -> Self {
        let message = |&len: &usize| vec![1; padded_len(len, MTU) + TAG_LEN];
        let key = UnboundKey::new(&CHACHA20_POLY1305, &[7; 32]).expect("any 32 bytes are a key");
        Self {
            messages: lengths.iter().cycle().take(RX_RING).map(message).collect(),
            library_key: LessSafeKey::new(key),
            key: Key::new(&[7; 32]),
            cipher: Cipher::new(),
        }
    }

    /// Nanoseconds a packet for aws-lc-rs, sealing one by one and doing nothing else.
    pub fn bare_seal(&mut self) -> f64 {
        let mut pass = || {
            for (message, counter) in self.messages.iter_mut().zip(0u64..) {
                let mut nonce = [0; 12];
                nonce[4..].copy_from_slice(&counter.to_le_bytes());
                let (nonce, len) = (Nonce::assume_unique_for_key(nonce), message.len() - TAG_LEN);
                let (text, room) = message.split_at_mut(len);
                let tag = (self.library_key).seal_in_place_separate_tag(nonce, Aad::empty(), text);
                room.copy_from_slice(tag.expect("the text is short enough").as_ref());
            }
        };
        pass();
        time(pass)
    }

    /// Nanoseconds a packet for our cipher, in full batches. Preparing the ciphertext is not timed.
    pub fn batch_cipher(&mut self, direction: Direction) -> f64 {
        let mut pass = |direction| {
            for batch in self.messages.chunks_mut(BATCH) {
                let jobs = batch.iter_mut().zip(0..);
                let jobs = jobs.map(|(it, counter)| Job::in_place(&self.key, counter, it));
                match direction {
                    Direction::Encrypt => self.cipher.seal(jobs),
                    Direction::Decrypt => assert_eq!(self.cipher.open(jobs), u64::MAX),
                }
            }
        };
        pass(Direction::Encrypt);
        time(|| pass(direction))
    }
}

fn time(pass: impl FnOnce()) -> f64 {
    let start = Instant::now();
    pass();
    start.elapsed().as_nanos() as f64 / RX_RING as f64
}

/// The CPU's clock rate in GHz, from a chain of steps that take one cycle each. A guest has no other way to know.
pub fn clock_rate() -> f64 {
    const PAIRS: u32 = 1 << 20;
    let rate = |_| {
        let (start, term) = (Instant::now(), black_box(0x9e37_79b9_u64));
        black_box((0..PAIRS).fold(term, |it, _| it.rotate_left(5).wrapping_add(term)));
        f64::from(2 * PAIRS) / start.elapsed().as_nanos() as f64
    };
    crate::median((0..11).map(rate).collect())
}
