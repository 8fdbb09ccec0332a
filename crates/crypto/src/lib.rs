//! Batch ChaCha20-Poly1305. Internal to Tightwire: no stable API.
//!
//! Libraries work on one packet at a time, so short packets leave their vector lanes empty. A
//! [`Cipher`] takes up to [`MAX_BATCH`] [`Job`]s at once and fills the lanes across packets.
//!
//! ```
//! use tightwire_crypto::{Cipher, Job, Key, TAG_LEN};
//!
//! let key = Key::new(&[7; 32]);
//! let mut cipher = Cipher::new();
//! let mut message = [0; 5 + TAG_LEN];
//! cipher.seal([Job::copying(&key, 0, b"hello", &mut message)]);
//! assert_eq!(cipher.open([Job::in_place(&key, 0, &mut message)]), 0b1);
//! assert_eq!(&message[..5], b"hello");
//! ```

#[cfg_attr(miri, path = "no_aws_lc.rs")]
mod aws_lc;
mod backend;
mod cipher;
mod job;
mod key;
mod prefetch;
#[cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    path = "no_simd.rs"
)]
mod simd;
#[cfg(test)]
mod tests;

pub use backend::Backend;
pub use cipher::Cipher;
pub use job::Job;
pub use key::Key;
pub use prefetch::prefetch;

/// Bytes in a Poly1305 tag.
pub const TAG_LEN: usize = 16;

/// The most jobs that one call takes: one for each bit in the result of [`Cipher::open`].
pub const MAX_BATCH: usize = 64;
