//! The functions that the WireGuard paper calls HASH, MAC, KDF, AEAD and XAEAD.

use blake2::digest::consts::U16;
use blake2::{Blake2s256, Blake2sMac, Digest};
use chacha20poly1305::aead::Nonce;
use chacha20poly1305::{AeadInOut, KeyInit};
use hmac::{Mac as _, SimpleHmac};
use tightwire_crypto::TAG_LEN;
use zeroize::Zeroizing;

pub(crate) const MAC_LEN: usize = 16;

pub(crate) type Mac = [u8; MAC_LEN];
pub(crate) type Secret = Zeroizing<[u8; 32]>;

/// BLAKE2s of the concatenated parts.
pub(crate) fn hash(parts: &[&[u8]]) -> [u8; 32] {
    let hasher = parts.iter().fold(Blake2s256::new(), Digest::chain_update);
    hasher.finalize().into()
}

/// Keyed BLAKE2s of the concatenated parts.
pub(crate) fn mac(key: &[u8], parts: &[&[u8]]) -> Mac {
    let mut mac = Blake2sMac::<U16>::new_from_slice(key).expect("MAC keys have 16 or 32 bytes");
    parts.iter().for_each(|part| mac.update(part));
    mac.finalize().into_bytes().into()
}

fn hmac(key: &[u8; 32], parts: &[&[u8]]) -> Secret {
    let mut hmac = SimpleHmac::<Blake2s256>::new_from_slice(key).expect("HMAC takes any key");
    parts.iter().for_each(|part| hmac.update(part));
    Zeroizing::new(hmac.finalize().into_bytes().into())
}

/// HKDF over HMAC-BLAKE2s, with `N` outputs.
pub(crate) fn kdf<const N: usize>(chaining_key: &[u8; 32], input: &[u8]) -> [Secret; N] {
    let extracted = hmac(chaining_key, &[input]);
    let mut outputs: [Secret; N] = std::array::from_fn(|_| Secret::default());
    for i in 0..N {
        let previous = outputs[..i].last().map_or(&[][..], |output| &output[..]);
        outputs[i] = hmac(&extracted, &[previous, &[i as u8 + 1]]);
    }
    outputs
}

/// Returns the ciphertext of `text`, followed by its tag.
pub(crate) fn seal<A: AeadInOut, const TEXT: usize, const SEALED: usize>(
    cipher: &A,
    nonce: &Nonce<A>,
    associated: &[u8],
    text: &[u8; TEXT],
) -> [u8; SEALED] {
    const { assert!(SEALED == TEXT + TAG_LEN) };
    let mut sealed = [0; SEALED];
    let (body, tag) = sealed.split_at_mut(TEXT);
    body.copy_from_slice(text);
    let computed = cipher
        .encrypt_inout_detached(nonce, associated, body.into())
        .expect("a handshake field is far below the cipher's length limit");
    tag.copy_from_slice(&computed);
    sealed
}

/// The inverse of [`seal`], if the tag is right.
pub(crate) fn open<A: AeadInOut, const TEXT: usize, const SEALED: usize>(
    cipher: &A,
    nonce: &Nonce<A>,
    associated: &[u8],
    sealed: &[u8; SEALED],
) -> Option<[u8; TEXT]> {
    const { assert!(SEALED == TEXT + TAG_LEN) };
    let (body, tag) = sealed.split_first_chunk::<TEXT>()?;
    let mut text = *body;
    cipher
        .decrypt_inout_detached(
            nonce,
            associated,
            (&mut text[..]).into(),
            tag.try_into().ok()?,
        )
        .ok()?;
    Some(text)
}
