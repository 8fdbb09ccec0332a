//! The portable back end: aws-lc-rs, one packet at a time.

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};

use crate::{Job, TAG_LEN};

pub(crate) type Key = LessSafeKey;

pub(crate) fn key(bytes: &[u8; 32]) -> Key {
    Key::new(UnboundKey::new(&CHACHA20_POLY1305, bytes).expect("any 32 bytes are a key"))
}

fn nonce(counter: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}

pub(crate) fn seal(job: &mut Job<'_>) {
    let (key, nonce) = (&job.key.aws_lc, nonce(job.counter));
    let (text, tag) = job
        .destination
        .split_last_chunk_mut::<TAG_LEN>()
        .expect("the destination has room for a tag");
    match job.source {
        Some(source) => key.seal_out_of_place_scatter(nonce, Aad::empty(), source, text, &[], tag),
        None => key.seal_in_place_scatter(nonce, Aad::empty(), text, &[], tag),
    }
    .expect("the destination is one tag longer than the source");
}

pub(crate) fn open(job: &mut Job<'_>) -> bool {
    let (key, nonce) = (&job.key.aws_lc, nonce(job.counter));
    match job.source {
        Some(source) => source
            .split_last_chunk::<TAG_LEN>()
            .is_some_and(|(text, tag)| {
                key.open_separate_gather(nonce, Aad::empty(), text, tag, job.destination)
                    .is_ok()
            }),
        None => key
            .open_in_place(nonce, Aad::empty(), job.destination)
            .is_ok(),
    }
}
