//! A transport key, in the forms that the back ends read.

use std::fmt;

use zeroize::Zeroizing;

use crate::aws_lc;

/// A ChaCha20-Poly1305 key. It is wiped on drop.
#[repr(C)]
pub struct Key {
    pub(crate) bytes: Zeroizing<[u8; 32]>,
    /// aws-lc-rs allocates its key, so it is built up front. aws-lc-rs wipes it on drop.
    pub(crate) aws_lc: aws_lc::Key,
}

impl Key {
    /// Allocates, so it belongs with the handshake and not on the packet path.
    pub fn new(bytes: &[u8; 32]) -> Key {
        Key {
            bytes: Zeroizing::new(*bytes),
            aws_lc: aws_lc::key(bytes),
        }
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.bytes
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}
