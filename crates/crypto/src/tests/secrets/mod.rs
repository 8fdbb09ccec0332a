//! No branch and no address depends on a key or a text. `cargo xtask constant-time` runs these
//! tests, and for aarch64 `cargo xtask neon constant-time`.

#![allow(unsafe_code)]

mod memcheck;
#[cfg_attr(target_arch = "aarch64", path = "steps_aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "steps_x86_64.rs")]
mod steps;
mod trace;

use std::hint::black_box;

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};

use crate::{Cipher, Job, Key, MAX_BATCH, TAG_LEN};

/// A batch whose secrets can change while its shape and its addresses stay.
struct Work {
    keys: Vec<Key>,
    packets: Vec<Packet>,
}

struct Packet {
    plain: Vec<u8>,
    sealed: Vec<u8>,
}

impl Work {
    fn new(keys: usize, lengths: impl IntoIterator<Item = usize>) -> Work {
        let packet = |len| Packet {
            plain: vec![0; len],
            sealed: vec![0; len + TAG_LEN],
        };
        Work {
            keys: (0..keys).map(|_| Key::new(&[0; 32])).collect(),
            packets: lengths.into_iter().take(MAX_BATCH).map(packet).collect(),
        }
    }

    /// Keys and texts come from `fill`.
    fn set_secrets(&mut self, mut fill: impl FnMut(&mut [u8])) {
        for index in 0..self.keys.len() {
            let mut bytes = [0; 32];
            fill(&mut bytes);
            // The old key is freed first, so that aws-lc-rs reuses its address.
            self.keys.remove(index);
            self.keys.insert(index, Key::new(&bytes));
        }
        for Packet { plain, sealed } in &mut self.packets {
            fill(plain);
            sealed[..plain.len()].copy_from_slice(plain);
        }
    }

    /// A bit for each packet.
    fn all(&self) -> u64 {
        u64::MAX >> (MAX_BATCH - self.packets.len())
    }

    /// Corrupts a random byte of every third tag. Returns a bit for each intact packet.
    fn forge(&mut self, rng: &mut StdRng) -> u64 {
        let mut authentic = self.all();
        for (index, packet) in self.packets.iter_mut().enumerate().skip(2).step_by(3) {
            packet.sealed[packet.plain.len() + rng.random_range(0..TAG_LEN)] ^= 1;
            authentic ^= 1 << index;
        }
        authentic
    }

    fn seal(&mut self, cipher: &mut Cipher) {
        cipher.seal(
            self.jobs(|key, counter, it| Job::copying(key, counter, &it.plain, &mut it.sealed)),
        );
    }

    fn open(&mut self, cipher: &mut Cipher) -> u64 {
        cipher.open(
            self.jobs(|key, counter, it| Job::copying(key, counter, &it.sealed, &mut it.plain)),
        )
    }

    /// Makes every second job in place, and the rest with `copying`.
    fn jobs<'a>(
        &'a mut self,
        copying: impl Fn(&'a Key, u64, &'a mut Packet) -> Job<'a>,
    ) -> impl Iterator<Item = Job<'a>> {
        let keys = &self.keys;
        let packets = self.packets.iter_mut().enumerate();
        packets.map(
            move |(index, packet)| match (&keys[index % keys.len()], index as u64) {
                (key, counter) if index % 2 == 0 => Job::in_place(key, counter, &mut packet.sealed),
                (key, counter) => copying(key, counter, packet),
            },
        )
    }
}

type Leak = fn(&Work);

/// Deliberate leaks, which prove that each check can detect one.
const LEAKS: [(&str, Leak); 2] = [("branch", leak_by_branch), ("address", leak_by_address)];

/// Reads from the ciphertext, so that a check must track the secret through the cipher.
fn secret_byte(work: &Work) -> u8 {
    work.packets[0].sealed[0]
}

#[inline(never)]
fn leak_by_branch(work: &Work) {
    for step in 0..secret_byte(work) {
        black_box(step);
    }
}

#[inline(never)]
fn leak_by_address(work: &Work) {
    black_box(black_box(&[0_u8; 256])[usize::from(secret_byte(work))]);
}

fn random(seed: u64) -> impl FnMut(&mut [u8]) {
    let mut rng = StdRng::seed_from_u64(seed);
    move |bytes| rng.fill_bytes(bytes)
}
